#pragma once

#include "replayer/rerun/worker.h"
#include "replayer/trace/trace.h"
#include "tools/cli/verbs.h"

namespace steptape::cli {

// For a worker that shows its progress on a terminal.
WorkerOptions WorkerFor(const std::string& path, const std::vector<std::string>& checkpoints);

TraceOptions OptionsOf(const TraceArguments& arguments, const RecomputeArguments& values = {});

// " --rank 1 --attempt 0", as far as they were given, for a command to suggest.
std::string Selection(const TraceArguments& arguments);

// Opens one rank. Warns of damage, and if it had to choose among ranks.
Result<Trace> OpenTrace(const TraceArguments& arguments, const RecomputeArguments& values = {});

}  // namespace steptape::cli
