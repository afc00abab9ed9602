#pragma once

#include <map>
#include <optional>
#include <string>

#include "replayer/trace/trace.h"

namespace steptape {

// Fingerprints of some tensors that a run is about to begin with, by name. A part's is keyed as if it stood alone.
struct StartingPoint {
  std::map<std::string, uint64_t> weights;
  std::map<std::string, uint64_t> optimizer_state;
};

struct RecordedState {
  uint32_t attempt = 0;
  int64_t step = 0;
};

// The step that ended with these weights, or nothing. Of several it takes one that has the optimizer's state too, and
// then the latest. Weights that an attempt began with at step 0 belong to a fresh start, and match no step.
std::optional<RecordedState> FindStepWithState(Trace& trace, const StartingPoint& state);

}  // namespace steptape
