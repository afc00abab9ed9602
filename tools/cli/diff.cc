#include "replayer/analysis/diff/diff.h"

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/replicas.h"
#include "replayer/rerun/recomputer.h"
#include "replayer/trace/source_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/report_json.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct DiffArguments : PairArguments, ClusterArguments {
  bool ranks = false;
  std::string steps = "all";
  std::vector<std::string> include;
  std::vector<std::string> exclude;
  bool close = false;
  std::optional<double> rtol;
  std::optional<double> atol;
  bool recompute = false;
};

void PrintRanking(const Ranking& ranking) {
  constexpr size_t kShown = 8;
  if (ranking.count < 2 || ranking.worst.empty()) return;
  PrintLine();
  PrintLine(fmt::format("{} tensors of step {} are not close. These have the largest relative L2 error:", ranking.count,
                        FormatStep(ranking.worst.front().first.step)));
  Table table({">ERROR", ">NOT CLOSE", "TENSOR", "OP", "SOURCE"});
  for (const auto& [place, closeness] : std::span(ranking.worst).first(std::min(kShown, ranking.worst.size()))) {
    table.Add({fmt::format("{:.2e}", closeness.relative_error),
               fmt::format("{} of {}", closeness.mismatches, closeness.count), place.tensor, place.op_type,
               ShortSource(place.source)});
  }
  table.Print("  ");
}

void PrintForPeople(const DiffReport& report, bool of_ranks) {
  PrintLine(Headline(report, of_ranks));
  for (const std::string& line : DescribeOpWithCode(report.first ? report.first->place() : Place()))
    PrintLine("  " + line);
  for (const std::string& sentence : Details(report)) PrintLine("  " + sentence);
  if (report.first) PrintRanking(report.first->ranking);
  if (report.environment.empty()) return;
  PrintLine();
  Table table({"ENVIRONMENT", "A", "B"});
  for (const auto& [key, a, b] : report.environment) table.Add({key, a.empty() ? "-" : a, b.empty() ? "-" : b});
  table.Print("  ");
}

Result<Exit> Diff(const DiffArguments& arguments) {
  if (!arguments.ranks && arguments.other_path.empty())
    return Invalid("give another trace to compare it with, or --ranks to compare its ranks");
  Progress progress(arguments.ray ? "ranks" : "steps");
  DiffOptions options = {.a = arguments.a(), .b = arguments.b(), .progress = progress.callback()};
  STEPTAPE_ASSIGN(options.steps, StepSet::Parse(arguments.steps));
  STEPTAPE_ASSIGN(options.include, ParseSelectors(arguments.include));
  STEPTAPE_ASSIGN(options.exclude, ParseSelectors(arguments.exclude));
  if (arguments.close || arguments.rtol || arguments.atol) options.tolerance = {arguments.rtol, arguments.atol};
  if (arguments.recompute) {
    options.a.value_source = MakeRecomputer(WorkerFor(arguments.path, {}));
    options.b.value_source = MakeRecomputer(WorkerFor(arguments.other_path, {}));
  }
  STEPTAPE_ASSIGN(const DiffReport report,
                  arguments.ranks ? DiffRanks(arguments.path, options, ClusterOf(arguments.path, arguments))
                                  : steptape::Diff(arguments.path, arguments.other_path, options));
  progress.Clear();
  arguments.json ? PrintJson(DiffJson(report)) : PrintForPeople(report, arguments.ranks);
  return report.first ? Exit::kFindings : report.undecided > 0 ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace

Command DiffCommand() {
  Command command = {.name = "diff",
                     .purpose = "Find where two runs, or the ranks of one, first diverge, and why",
                     .examples =
                         "  steptape diff good bad\n"
                         "  steptape diff run --ranks\n"
                         "  steptape diff run run --attempt-a 0 --attempt-b 1\n"
                         "  steptape diff cpu gpu --rtol 1e-3 --atol 1e-5 --include gradients",
                     .details = "TRACE is called A, and OTHER is called B."};
  auto& to = command.Runs(Diff);
  AddTrace(command, to);
  command.Add("OTHER", to.other_path, "The trace to compare it with");
  AddAttempts(command, to);
  command.Add("--step,--steps STEPS", to.steps, "The steps to compare, like 0|5-8, 100- or 'every 50'")
      .ByDefault("all");
  command.Add("--include PATTERN", to.include, "Compare only these tensors");
  command.Add("--exclude PATTERN", to.exclude, "Do not compare these tensors");
  command.Add("--close", to.close, "Allow each dtype's default tolerances, and do not compare bits");
  command.Add("--rtol X", to.rtol, "The relative tolerance, which implies --close");
  command.Add("--atol X", to.atol, "The absolute tolerance, which implies --close");
  AddRecomputeSwitch(command, to.recompute);
  command.Add("--ranks", to.ranks, "Compare the bits of the copies that TRACE's ranks should share")
      .Excludes({"OTHER", "--rank", "--attempt-a", "--attempt-b", "--close", "--rtol", "--atol", "--recompute"});
  AddRay(command, to).Needs("--ranks");
  return command;
}

}  // namespace steptape::cli
