#include "schema/model.h"

#include <array>

namespace steptape {

std::string_view Name(EventKind kind) {
  constexpr std::array<std::string_view, 8> kNames = {"scalar",     "tensor",   "histogram", "image",
                                                      "checkpoint", "overflow", "trigger",   "loss"};
  return kNames.at(static_cast<size_t>(kind));
}

Summary SummarizeScalar(double value) { return Summarize(ViewOf(&value, {})); }

}  // namespace steptape
