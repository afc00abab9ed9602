#pragma once

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/trace/trace.h"

namespace steptape {

// The finding for an attempt that an exception ended: its message, its op and line, and what the summaries show of its
// cause.
Diagnosis DiagnoseException(Trace& trace, const Attempt& attempt);

// Like "IndexError: index out of range in self", with only the first line of the message.
std::string DescribeException(const Ending& ending);

}  // namespace steptape
