#include "replayer/analysis/diff/diff.h"

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/replicas.h"
#include "replayer/rerun/recomputer.h"
#include "tools/cli/arguments.h"
#include "tools/cli/terminal.h"
#include "tools/present/report_json.h"

namespace steptape::cli {
namespace {

void PrintForPeople(const DiffReport& report, bool of_ranks) {
  PrintLine(Headline(report, of_ranks));
  if (const std::string op = report.first ? DescribeOp(report.first->place()) : ""; !op.empty()) PrintLine("  " + op);
  for (const std::string& sentence : Details(report)) PrintLine("  " + sentence);
  if (report.environment.empty()) return;
  PrintLine();
  Table table({"ENVIRONMENT", "A", "B"});
  for (const auto& [key, a, b] : report.environment) table.Add({key, a.empty() ? "-" : a, b.empty() ? "-" : b});
  table.Print("  ");
}

}  // namespace

Result<Exit> Diff(const DiffArguments& arguments) {
  if (!arguments.ranks && arguments.other_path.empty())
    return Invalid("give another trace to compare it with, or --ranks to compare its ranks");
  auto progress = std::make_optional<Progress>(arguments.ray ? "ranks" : "steps");
  DiffOptions options = {
      .a = {.rank = arguments.rank, .attempt = arguments.attempt_a ? arguments.attempt_a : arguments.attempt},
      .b = {.rank = arguments.rank, .attempt = arguments.attempt_b ? arguments.attempt_b : arguments.attempt},
      .progress = [&](uint64_t done, uint64_t total) { progress->Update(done, total); }};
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
  progress.reset();
  arguments.json ? PrintJson(DiffJson(report)) : PrintForPeople(report, arguments.ranks);
  return report.first ? Exit::kFindings : report.undecided > 0 ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
