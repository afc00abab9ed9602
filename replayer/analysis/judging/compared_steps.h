#pragma once

#include <vector>

#include "replayer/analysis/judging/kept_layers.h"
#include "replayer/trace/trace.h"

// Chooses the steps in which two runs are compared.
namespace steptape {

// Those of `wanted` that have a recipe.
std::vector<int64_t> RerunnableAmong(Trace& trace, const std::vector<int64_t>& wanted);

struct StepsToProfile {
  static constexpr size_t kMost = 256;

  LoadedSteps a, b;
  bool trains = false;        // So each run gives one step, after which their weights differ too.
  bool is_cut_short = false;  // A run has more than kMost.
};
// Among the wanted steps that kept layers. Of runs that train it takes the first that both have, or else each one's
// first.
Result<StepsToProfile> ChooseStepsToProfile(Trace& a, const std::vector<int64_t>& wanted_of_a, Trace& b,
                                            const std::vector<int64_t>& wanted_of_b);

// Whether each run's model got a tensor that the other's did not get, in any dtype.
bool BatchesDiffer(const LoadedSteps& a, const LoadedSteps& b);

}  // namespace steptape
