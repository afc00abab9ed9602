#pragma once

#include "replayer/trace/attempt.h"
#include "replayer/trace/trace_files.h"

namespace steptape {

// What a rank's lock, ledger and journal say, without a look at its steps.
struct RankStatus {
  uint32_t rank = 0;
  Attempt attempt;  // The latest: its number, its state, and what comes from its journal.
  std::vector<Pin> pins;
};
// The trace must have this rank.
RankStatus ReadRankStatus(const TraceFiles& files, uint32_t rank);

}  // namespace steptape
