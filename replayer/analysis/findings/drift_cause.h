#pragma once

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/weights_in_step.h"

namespace steptape {

// Two ranks whose digests of one set of parameters differ.
struct RankPair {
  uint32_t usual, odd;
  uint64_t set;
  const AskForWeights& weights_of;
};

// Among the steps that both have.
struct DriftSteps {
  int64_t first;
  std::optional<int64_t> last_agreed;
  int64_t last;
};

// Finds the first parameter and step in which they differ, and why. Nothing if those that differ are not meant to be
// copies.
std::optional<Diagnosis> ExplainDrift(const RankPair& ranks, const DriftSteps& steps);

}  // namespace steptape
