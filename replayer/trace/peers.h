#pragma once

#include <map>

#include "replayer/trace/trace.h"

namespace steptape {

// The other ranks of one rank's run. They share its open files and its programs, and are opened when first needed.
class Peers {
 public:
  explicit Peers(const Trace& home) : home_(home.AsOneRank()) {}

  Result<std::shared_ptr<Trace>> Open(uint32_t rank);
  // The step that a rank ran together with `own`, which is of the home rank. Fails with kNotRecorded, and says why.
  Result<std::shared_ptr<const Step>> StepBeside(const Step& own, uint32_t rank);
  Trace& home() { return home_; }

 private:
  // Bounds the memory for their indexes. Beyond it a rank is opened anew each time.
  static constexpr size_t kMostIndexedSteps = 2 << 20;

  Trace home_;
  std::map<uint32_t, Result<std::shared_ptr<Trace>>> open_;
  size_t indexed_steps_ = 0;
};

// A tensor of the run, in a trace that reads whole tensors. One without a placement must be the same on all `ranks`
// that have it: otherwise no one tensor has that name, which is kInvalidArgument.
Result<OwnedTensor> FindInRun(Trace& whole, std::span<const uint32_t> ranks, int64_t step, std::string_view name,
                              std::optional<uint32_t> call);

}  // namespace steptape
