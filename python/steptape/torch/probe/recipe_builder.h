#pragma once

#include <map>

#include "arguments.h"
#include "entries.h"
#include "known_memory.h"

namespace steptape::probe {

// An op between its beginning and its end.
struct PendingCall {
  enum class Fate {
    kIgnored,  // It is not in the recipe. What it writes is loaded if something reads it.
    kExecuted,
    kFromOutside,  // Its results are loaded, as a batch is.
    kBridged,      // Likewise, but because it cannot be executed.
  };
  Fate fate = Fate::kIgnored;
  const char* why_bridged = "";
  uint64_t composite = 0;  // See KnownMemory.
  std::optional<Draw> draw;
  std::vector<recipe::Operand> arguments;
  std::vector<std::pair<size_t, const c10::TensorImpl*>> resizable;  // The `out` arguments, by their operand.

  bool loads_outputs() const { return fate == Fate::kFromOutside || fate == Fate::kBridged; }
};

// A compiled graph between its beginning and its end.
struct PendingGraph {
  Producer description;
  std::vector<recipe::Operand> arguments;
  std::vector<std::pair<Producer, size_t>> ops;                  // Each op's entry, with the number of its outputs.
  std::vector<std::tuple<Producer, int32_t, uint32_t>> aliases;  // A module's output, and its buffer's op and slot.
};

// Where in its step an op runs.
enum class Stretch {
  kForward,
  kBackward,   // Inside a node of torch's own, with none of the user's code between its ops.
  kOptimizer,  // Its ops have no entries.
  kBetween,    // After the update, where the loop reads its next batch. Only ops on the step's own tensors count.
};

// Writes the recipe of one step after another. It belongs to a tape, and is used under that tape's lock.
class RecipeBuilder {
 public:
  RecipeBuilder(const Host& host, const StepSettings& settings, Names& names, Writers& writers, Entries& entries)
      : host_(host),
        recorder_(settings.recorder),
        names_(names),
        writers_(writers),
        entries_(entries),
        memory_(host, settings.summarizers) {}

  void BeginWith(std::span<const Member> members, const StateRequest& request);
  // Keeps those that are still as the step began.
  void KeepUntouched(std::span<const Member> members);
  // The optimizer has finished. From here on a change to its parameters is noticed.
  void SealParameters(std::span<const Member> members);

  // Decides the op's fate. Memory that has changed without an op loses its writers.
  void Plan(const OpTraits& traits, Values arguments, Stretch stretch, PendingCall& call);
  // Loads what it reads and the recipe lacks.
  void Prepare(const OpTraits& traits, Values arguments, PendingCall& call);
  // Its results may turn out to be unreadable.
  static void Reconsider(std::span<const Output> outputs, PendingCall& call);
  // `op` is its entry, if it has one. `updated` are the arguments that it wrote and that are no outputs.
  void Finish(const OpTraits& traits, Values results, std::span<const Output> outputs,
              std::span<const at::Tensor> updated, const Producer* op, Stretch stretch, PendingCall& call);
  // For what cannot be executed. The entry must have been recorded with `keep`.
  void Bridge(const char* type, const char* why, std::span<const Output> outputs, const Producer* entry);
  // For an entry that shows memory and is no op: an input, a module's output, a gradient, a held tensor.
  void Confirm(const Entry& entry, const Producer& recorded, std::span<const Output> outputs);
  // If the recipe does not account for it, the next step stores the parameter, and this one nothing.
  void ConfirmLaterWrite(Name& parameter, const Producer& recorded, const Output& output);

  // For one of Inductor's graphs, which is one instruction. The second keeps the results that other code sees, since
  // executing the graph op by op gives other bits.
  PendingGraph BeginGraph(const GraphCall& call, Items<GraphValue> arguments);
  void EndGraph(const PendingGraph& graph, const GraphEnd& end);

  // In place of Finish. The op may have written to part of these.
  void Raised(const OpTraits& traits, std::span<const Output> written, const PendingCall& call);
  // A collective will write to these.
  void Forget(std::span<const at::Tensor> tensors);
  // Whether something that is no op has written to it. It then loses its writers.
  bool HasChanged(const c10::TensorImpl& tensor, bool check_unread = true);
  void Distrust() { memory_.Distrust(); }
  // Records the recipe, and is then ready for another step.
  steptape_status Submit(const char* settings);
  void Clear();

 private:
  // The second is for those that come often.
  uint32_t Text(std::string_view text);
  uint32_t SharedText(std::string_view text);
  uint32_t ViewNumber(const c10::TensorImpl& tensor);
  void Begin(recipe::Action action, uint32_t subject) { instructions_.push_back({subject, action}); }
  void Add(recipe::Tag tag, int64_t number) { operands_.push_back({number, tag}); }
  void AddTensor(recipe::Action action, uint32_t view, const Producer& entry, uint32_t slot);
  void Encode(const c10::IValue& value, bool is_dtype, std::vector<recipe::Operand>& operands);
  void AddModeIfChanged();
  void AddSeedIfChanged(Draw& draw);
  void Load(c10::TensorImpl& tensor);
  Producer KeepValues(Output& output);
  void RecordAsItBegan(const Member& member, int32_t kind, bool keep = true);
  bool ConcernsTheStep(const OpTraits& traits, Values arguments);

  const Host& host_;
  steptape_recorder* recorder_;
  Names& names_;
  Writers& writers_;
  Entries& entries_;
  KnownMemory memory_;
  std::string texts_;
  uint32_t text_count_ = 0;
  std::map<std::string, uint32_t, std::less<>> shared_texts_;
  ska::flat_hash_map<const OpTraits*, uint32_t> op_texts_;
  std::vector<std::pair<c10::Device, uint32_t>> devices_;
  std::vector<recipe::Instruction> instructions_;
  std::vector<recipe::Operand> operands_;
  std::optional<std::array<int64_t, 3>> mode_;
  std::map<std::string, Bytes> generator_states_;  // By device, as a rerun will have them.
  size_t loads_ = 0;
  size_t graphs_ = 0;
  int64_t calls_left_between_ = 0;
};

}  // namespace steptape::probe
