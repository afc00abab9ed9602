#pragma once

#include <chrono>

#include "replayer/trace/rank_survey.h"

namespace steptape {

// What one running recorder did about a request.
struct SnapshotAnswer {
  uint32_t rank = 0;
  Attempt attempt;              // What its journal says.
  std::optional<int64_t> step;  // The last that it had written, which is now pinned. Empty if it did not answer.
};

// Asks the running recorders of a trace to fire a trigger, through a file that their writer threads look at. So it
// works on a run that hangs, and from any machine that shares the directory. Fails if none is running.
Result<std::vector<SnapshotAnswer>> RequestSnapshot(const std::string& path, const TraceOptions& options,
                                                    std::chrono::milliseconds timeout);

}  // namespace steptape
