#pragma once

#include <optional>

#include "replayer/analysis/diff/diff.h"

namespace steptape {

// Compares one rank of each, or their wholes, up to `last_step`, and gives the step in which they diverge. With
// `of_stages`, what only one of them has may be on another rank of the other.
Result<std::optional<int64_t>> DiffOneRank(Trace& a, Trace& b, const DiffOptions& options, int64_t last_step,
                                           bool of_stages, DiffReport& report);

}  // namespace steptape
