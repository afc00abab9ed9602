#pragma once

#include "replayer/analysis/diff/diff.h"
#include "replayer/ranks/pool.h"

namespace steptape {

// Finds the first tensor whose copies on several ranks should have the same bits, and do not. Of the options it takes
// `a`, the steps, the patterns and the progress. In the divergence, `b` is on an outlier and `a` on another rank.
//
// Copies are what a placement broadcasts. Parameters and optimizer state without a placement count too, if most ranks
// agree on them at first, and so does whatever `include` names.
Result<DiffReport> DiffRanks(const std::string& path, const DiffOptions& options,
                             const std::optional<Cluster>& cluster = {});

}  // namespace steptape
