#pragma once

#include <functional>

#include "tools/synth/scenario.h"

namespace steptape::synth {

// Writes a new trace. A tensor's values depend on the seed, its name, the step and the events on it, and on nothing
// else.
Status Synthesize(const Scenario& scenario, const std::string& path,
                  const std::function<void(uint64_t steps_done, uint64_t steps)>& progress);

}  // namespace steptape::synth
