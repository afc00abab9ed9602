#pragma once

#include <string>
#include <vector>

#include "replayer/trace/trace.h"

namespace steptape {

struct Extraction {
  // In the file. Earlier ones than were asked for lead up to them from a snapshot.
  std::vector<int64_t> steps;
  uint64_t bytes = 0;
  std::string why_not_rerunnable;      // Empty if the file alone reruns its steps.
  std::vector<std::string> discloses;  // What someone who gets the file learns, as phrases.
};

// Writes these steps as a packed trace. What the first began with becomes its initial state, with the values that a
// rerun needs. Where those are neither kept nor given by the trace's ValueSource, the steps from the last snapshot on
// go in too. It never overwrites a file. The text of source lines goes in only `with_source`.
Result<Extraction> Extract(Trace& trace, const StepSet& steps, const std::string& output, bool with_source = false);

}  // namespace steptape
