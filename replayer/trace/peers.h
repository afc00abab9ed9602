#pragma once

#include <map>

#include "replayer/trace/trace.h"

namespace steptape {

// The other ranks of one rank's run. They share its open files and its programs, and are opened when first needed.
class Peers {
 public:
  explicit Peers(const Trace& home, size_t most_indexed_steps = 1 << 20)
      : home_(home.AsOneRank()), most_indexed_steps_(most_indexed_steps) {}

  Result<std::shared_ptr<Trace>> Open(uint32_t rank);
  // The step that a rank ran together with `own`, which is of the home rank. Fails with kNotRecorded, and says why.
  Result<std::shared_ptr<const Step>> StepBeside(const Step& own, uint32_t rank) {
    return StepOf(own, rank, own.number);
  }
  // Another step of the attempt that ran beside `own`.
  Result<std::shared_ptr<const Step>> StepOf(const Step& own, uint32_t rank, int64_t number);
  Trace& home() { return home_; }

 private:
  struct Window {
    std::shared_ptr<Trace> trace;
    StepRange steps;
  };
  Result<std::shared_ptr<Trace>> OpenNear(uint32_t rank, int64_t step);

  Trace home_;
  // Bounds the memory for their indexes. Beyond it, only the steps near those that are asked for stay indexed.
  size_t most_indexed_steps_;
  std::map<uint32_t, Result<std::shared_ptr<Trace>>> open_;
  std::map<uint32_t, Window> windows_;
  size_t indexed_steps_ = 0;
};

// A tensor of the run, in a trace that reads whole tensors. One without a placement must be the same on all `ranks`
// that have it: otherwise no one tensor has that name, which is kInvalidArgument.
Result<OwnedTensor> FindInRun(Trace& whole, std::span<const uint32_t> ranks, int64_t number, std::string_view name,
                              std::optional<uint32_t> call);

}  // namespace steptape
