#include "schema/model.h"

#include <array>

#include "schema/limits.h"

namespace steptape {

std::string_view Name(EventKind kind) {
  constexpr std::array<std::string_view, 13> kNames = {
      "scalar", "tensor",     "histogram", "image",  "checkpoint", "overflow", "trigger",
      "loss",   "state_kept", "thinned",   "memory", "held_graph", "loader"};
  return kNames.at(static_cast<size_t>(kind));
}

Event LossEvent(std::string_view what, uint64_t count, std::string_view cause) {
  return {.kind = EventKind::kLoss,
          .name = std::string(what),
          .count = count,
          .detail = std::string(cause.substr(0, kMaxNameBytes))};
}

Summary SummarizeScalar(double value) { return Summarize(ViewOf(&value, {})); }

std::vector<std::string> ScalarNames(const std::vector<Event>& events) {
  std::vector<std::string> names;
  for (const Event& event : events) {
    if (event.kind == EventKind::kScalar) names.push_back(event.name);
  }
  return names;
}

void AppendScalarRows(const std::vector<Event>& events, std::vector<TensorRow>& rows) {
  for (const Event& event : events) {
    if (event.kind != EventKind::kScalar) continue;
    rows.push_back({.summary = SummarizeScalar(event.value), .dtype = DType::kFloat64, .change = {}});
  }
}

}  // namespace steptape
