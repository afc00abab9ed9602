#pragma once

#include "tools/convert/import/step_plan.h"

namespace steptape::convert {

// Records the planned steps of one rank, in order. It holds one op's tensors in memory at a time.
//
// A dump has each op's inputs as files of their own. One that equals a tensor which is recorded already becomes an edge
// to that, so the dataflow is there even without a graph. Any other is recorded, as OP/input-N.
class StepWriter {
 public:
  StepWriter(Recorder& recorder, ImportJob& job) : recorder_(recorder), job_(job) {}

  // The parameters as the first step's forward ops read them. Their own files are from the end of the step.
  void WriteInitialState(const StepPlan& first);
  void Write(int64_t number, const StepPlan& plan);

 private:
  // Equal for tensors of the same dtype, shape and contents. Empty for one that could not be read.
  using Identity = std::optional<uint64_t>;

  struct Loaded {
    Array array;
    std::optional<Summary> stated = {};

    Identity Identify() const;
  };
  // A tensor of the step, and where to read it again.
  struct Known {
    Identity identity;
    const Planned* planned = nullptr;
    uint32_t slot = 0;
  };

  Loaded Load(const DumpedTensor& tensor, const std::vector<int64_t>* host_shape);
  Loaded LoadOutput(const Planned& op, uint32_t slot);
  void Record(OpRecord record, const std::vector<Loaded>& tensors);
  void Remember(const std::string& tensor, const Known& known);

  void WriteHeld(const Planned& held);
  void WriteMissingHeld(const StepPlan& plan);
  void WriteBatch(const Planned& batch);
  void WriteOp(const Planned& op);
  std::vector<std::string> WriteInputs(const Planned& op);
  std::string WriteInput(const Planned& op, uint32_t slot, const Catalog::Edge* edge);
  void WriteGradient(const Planned& update, const std::vector<std::string>& inputs);
  std::string NameOf(const Catalog::Edge& edge) const;
  bool Holds(const std::string& tensor, uint64_t identity) const;

  Recorder& recorder_;
  ImportJob& job_;
  int64_t last_number_ = kInitialStep;
  std::map<std::string, std::pair<Kind, std::string>> held_so_far_;  // With the graph that dumped each.
  StringMap<Known> known_;
  StringMap<uint32_t> output_counts_;
  std::unordered_map<uint64_t, std::string> by_identity_;  // The latest of each.
  StringMap<uint64_t> began_with_, ended_with_;            // The held tensors.
};

}  // namespace steptape::convert
