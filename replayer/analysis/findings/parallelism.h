#pragma once

#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// How a step's work is shared between ranks, as its placements and collectives show.
struct Parallelism {
  bool splits_model = false;       // The forward pass exchanges tensors, as with tensor or pipeline parallelism.
  bool reduces_gradients = false;  // A collective adds up gradients.
  std::string data_ranks = {};     // Those that average their gradients, and so should each have a batch of their own.
};
Parallelism ParallelismOf(const StepView& view);

// Tells batches apart. It is 0 if the inputs are so small or plain that two batches may well have the same.
uint64_t BatchDigest(std::span<const Entry* const> inputs, const StepView& view);

}  // namespace steptape
