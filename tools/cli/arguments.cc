#include "tools/cli/arguments.h"

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {

TraceOptions OptionsOf(const TraceArguments& arguments) {
  return {.rank = arguments.rank, .attempt = arguments.attempt};
}

Result<Trace> OpenTrace(const TraceArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(arguments.path, OptionsOf(arguments)));
  if (!arguments.rank && trace.ranks().size() > 1) {
    Warn(fmt::format("this is rank {} of {}. Choose another with --rank", trace.rank(),
                     Counted(trace.ranks().size(), "rank")));
  }
  if (!trace.gaps().empty()) {
    Warn(fmt::format("the trace is damaged in {}, first {}", Counted(trace.gaps().size(), "place"),
                     trace.gaps().front().Describe()));
  }
  return trace;
}

}  // namespace steptape::cli
