#include "replayer/analysis/why/why.h"

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/describe.h"
#include "tools/cli/terminal.h"
#include "tools/present/report_json.h"

namespace steptape::cli {

Result<Exit> Why(const WhyArguments& arguments) {
  auto progress = std::make_optional<Progress>("steps");
  WhyOptions options = {.tensor = arguments.tensor,
                        .call = arguments.call,
                        .trace = OptionsOf(arguments),
                        .progress = [&](uint64_t done, uint64_t total) { progress->Update(done, total); }};
  if (arguments.step) {
    STEPTAPE_ASSIGN(options.step, ParseStep(*arguments.step));
  }
  STEPTAPE_ASSIGN(const Explanation found, steptape::Why(arguments.path, options));
  progress.reset();
  arguments.json ? PrintJson(ExplanationJson(found)) : PrintExplanation(found, arguments.all);
  return !found.chain.empty() ? Exit::kFindings : found.incomplete ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
