#include "schema/model.h"

#include <algorithm>
#include <array>

namespace steptape {

std::string_view Name(EventKind kind) {
  constexpr std::array<std::string_view, 8> kNames = {"scalar",     "tensor",   "histogram", "image",
                                                      "checkpoint", "overflow", "trigger",   "loss"};
  return kNames.at(static_cast<size_t>(kind));
}

void SegmentIndex::NoteScalars(const std::vector<Event>& logged) {
  for (const Event& event : logged) {
    if (event.kind != EventKind::kScalar) continue;
    const auto at = std::ranges::lower_bound(scalar_names, event.name);
    if (at == scalar_names.end() || *at != event.name) scalar_names.insert(at, event.name);
  }
}

Summary SummarizeScalar(double value) { return Summarize(ViewOf(&value, {})); }

}  // namespace steptape
