#include "replayer/events/logged.h"

#include <map>

namespace steptape {

std::vector<LoggedEvent> LoggedEventsOf(const Step& step) {
  // Scalars and tensors of one name are calls of it, each kind in the order of its events.
  std::map<std::pair<std::string_view, bool>, size_t> next_call;
  std::vector<LoggedEvent> logged;
  for (const Event& event : step.events) {
    if (event.kind == EventKind::kCheckpoint) logged.push_back({&event, {}});
    if (!IsLogged(event.kind)) continue;
    const bool scalar = event.kind == EventKind::kScalar;
    const std::span<const Entry* const> calls = step.layout->Calls(event.name);
    const auto fits = [&](const Entry& call) {
      return call.node->kind == Kind::kLogged && call.node->outputs == 1 &&
             (call.first_row >= step.layout->stored_rows()) == scalar;
    };
    size_t& next = next_call[{event.name, scalar}];
    while (next < calls.size() && !fits(*calls[next])) ++next;
    logged.push_back({&event, next < calls.size() ? std::optional(Tensor(step, *calls[next++], 0)) : std::nullopt});
  }
  return logged;
}

}  // namespace steptape
