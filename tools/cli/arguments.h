#pragma once

#include "replayer/trace/trace.h"
#include "tools/cli/verbs.h"

namespace steptape::cli {

TraceOptions OptionsOf(const TraceArguments& arguments);

// Opens one rank. Warns of damage, and if it had to choose among ranks.
Result<Trace> OpenTrace(const TraceArguments& arguments);

}  // namespace steptape::cli
