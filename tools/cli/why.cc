#include "replayer/analysis/why/why.h"

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/report_json.h"
#include "tools/terminal/describe.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct WhyArguments : TraceArguments, RecomputeArguments {
  std::optional<std::string> tensor;
  std::optional<std::string> step;
  std::optional<uint32_t> call;
  bool all = false;
};

Result<Exit> Why(const WhyArguments& arguments) {
  Progress progress("steps");
  WhyOptions options = {.tensor = arguments.tensor,
                        .call = arguments.call,
                        .trace = OptionsOf(arguments, arguments),
                        .progress = progress.callback()};
  if (arguments.step) {
    STEPTAPE_ASSIGN(options.step, ParseStep(*arguments.step));
  }
  STEPTAPE_ASSIGN(const Explanation found, steptape::Why(arguments.path, options));
  progress.Clear();
  arguments.json ? PrintJson(ExplanationJson(found)) : PrintExplanation(found, arguments.all);
  return !found.chain.empty() ? Exit::kFindings : found.incomplete ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace

Command WhyCommand() {
  Command command = {.name = "why",
                     .purpose = "Follow a bad value back to where it was born",
                     .examples =
                         "  steptape why run\n"
                         "  steptape why run loss\n"
                         "  steptape why run --recompute\n"
                         "  steptape why run fc.weight.grad --step 41200"};
  auto& to = command.Runs(Why);
  AddTrace(command, to);
  command.Add("TENSOR", to.tensor, "Where to start").ByDefault("at the first finding");
  command.Add("--step STEP", to.step, "The step to start in").ByDefault("the first in which it is not finite");
  command.Add("--call N", to.call, "Which repeat within a step, from 0").Needs("TENSOR");
  command.Add("--all", to.all, "List every link");
  AddRecompute(command, to);
  return command;
}

}  // namespace steptape::cli
