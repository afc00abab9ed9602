#pragma once

#include <optional>
#include <vector>

#include "replayer/trace/step.h"

namespace steptape {

// A summary or a checkpoint of a step.
struct LoggedEvent {
  const Event* event;
  std::optional<Tensor> tensor;  // Of a summary, unless the step has lost it.
};
// In the order in which they were recorded.
std::vector<LoggedEvent> LoggedEventsOf(const Step& step);

}  // namespace steptape
