#pragma once

#include <functional>

#include "replayer/analysis/findings/parallelism.h"
#include "replayer/trace/trace.h"

// What one rank tells the others about its parameters in one step, once their digests differ.
namespace steptape {

struct WeightFacts {
  Place place;
  uint64_t set = 0;  // As in its RankSeries.
  uint64_t value = 0;
  bool is_constant = false;
  uint64_t shared_gradient = 0;   // The last one before anything was done to it in place, or 0.
  uint64_t applied_gradient = 0;  // As its optimizer got it, or 0.
  double rate = 0;
};

struct WeightsInStep {
  std::vector<WeightFacts> weights;  // Empty if the rank lacks the step.
  uint64_t batch = 0;
  bool splits_model = false;
  bool reduces_gradients = false;
  bool update_skipped = false;
  bool has_shards = false;  // Other parameters have a placement that cuts them.
};
// With `initial`, it is the state with which the step's attempt began.
WeightsInStep ReadWeights(Trace& trace, int64_t step, bool initial);
using AskForWeights = std::function<WeightsInStep(uint32_t rank, int64_t step, bool initial)>;

// For each of the view's parameters, a number for the ranks that may hold copies of it. It is 0 for a frozen parameter
// and for a shard, and odd for one without a placement, which ranks with the same model may or may not share.
std::vector<uint64_t> ReplicaSetsOf(const StepView& view);
constexpr bool IsPresumed(uint64_t replica_set) { return replica_set % 2 == 1; }

}  // namespace steptape
