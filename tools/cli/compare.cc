// The work is that of tools/present/comparison.h, which answers in JSON.
#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/trace/source_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/comparison.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct CompareArguments : PairArguments, RecomputeArguments {
  std::optional<std::string> steps, steps_a, steps_b;
  bool no_execute = false;
  bool all = false;
};

constexpr size_t kSuspectsShown = 5, kFeedersShown = 12, kSourcesShown = 5;
constexpr size_t kRowsAroundJump = 4, kRowsWhenThinned = 12;

void PrintSuspects(const Json& suspects, std::string_view run) {
  if (suspects.empty()) return;
  PrintLine();
  PrintLine(fmt::format("{} in {}:", suspects.size() > 1 ? "The suspects" : "The suspect", run));
  std::string last_source;
  for (size_t i = 0; i < std::min(suspects.size(), kSuspectsShown); ++i) {
    const Place place = PlaceFrom(suspects[i]);
    const std::string arguments = suspects[i].value("arguments", "");
    PrintLine(fmt::format("  {}{}", DescribeWhere(place, false), arguments.empty() ? "" : ", with " + arguments));
    std::vector<std::string> lines = DescribeOpWithCode(place);
    if (std::exchange(last_source, place.source) == place.source && !lines.empty()) lines.resize(1);
    for (const std::string& line : lines) PrintLine("    " + line);
  }
  if (suspects.size() > kSuspectsShown)
    PrintLine(fmt::format("  ({} more, see --json)", suspects.size() - kSuspectsShown));
}

void PrintFeeders(const Json& feeders, std::string_view run) {
  std::set<std::string> seen;
  Table table({"", ""});
  for (const Json& feeder : feeders) {
    const Place place = PlaceFrom(feeder);
    if (!place.source.empty() && seen.insert(place.source).second && seen.size() <= kFeedersShown)
      table.Add({ShortSource(place.source), place.lines.text});
  }
  if (seen.empty()) return;
  PrintLine();
  PrintLine(fmt::format("The lines that fed them in {}:", run));
  table.Print("  ");
  if (seen.size() > kFeedersShown) PrintLine(fmt::format("  ({} more, see --json)", seen.size() - kFeedersShown));
}

void PrintErrorSources(const Json& sources) {
  if (sources.empty()) return;
  PrintLine();
  PrintLine("The ops that add the most error, relative to float64:");
  Table table({">ADDS", ">TOTAL", "RUN", "TENSOR", "OP", "DTYPE", "SOURCE"});
  std::map<std::string, size_t> shown;
  for (const Json& op : sources) {
    if (shown[op["side"]]++ >= kSourcesShown) continue;
    table.Add({FormatError(op["added"]), FormatError(op["error"]), op["side"] == "a" ? "A" : "B", op["tensor"],
               op["op_type"], op["dtype"], ShortSource(op["source"].get<std::string>())});
  }
  table.Print("  ");
}

std::vector<size_t> ProfileRowsToShow(const Json& report, bool all) {
  const size_t size = report["profile"].size();
  std::vector<size_t> rows;
  if (!all && report["jump"].is_number()) {
    const size_t jump = report["jump"];
    for (size_t i = jump - std::min(jump, kRowsAroundJump); i < std::min(size, jump + kRowsAroundJump + 1); ++i)
      rows.push_back(i);
  } else if (all || report["executed"] == false) {
    const size_t count = all ? size : std::min(size, kRowsWhenThinned);
    for (size_t i = 0; i < count; ++i) rows.push_back(count > 1 ? i * (size - 1) / (count - 1) : 0);
  }
  return rows;
}

void PrintProfile(const Json& report, bool all) {
  const Json& profile = report["profile"];
  const std::vector<size_t> rows = ProfileRowsToShow(report, all);
  if (rows.empty()) return;
  PrintLine();
  PrintLine(rows.size() == profile.size()
                ? "The error by layer:"
                : fmt::format("The error in {} of {} layers (see --all):", rows.size(), profile.size()));
  Table table({"", "LAYER", "IN A", ">ERROR", ">IN FLOAT64", ">JUMP"});
  for (const size_t i : rows) {
    const Json &row = profile[i], &jump = row["jump"];
    table.Add({report["jump"] == i ? "->" : "", row["name"],
               row["a"]["tensor"] == row["name"] ? "" : row["a"]["tensor"], FormatError(row["error"]),
               FormatError(row["float64_error"]),
               jump.is_number() && jump < 1e6 ? fmt::format("{:.1f}", jump.get<double>()) : FormatError(jump)});
  }
  table.Print("  ");
}

void PrintComparison(const Json& report, bool all) {
  PrintLine(report["message"].get<std::string>());
  for (const Json& sentence : report["details"]) PrintLine("  " + sentence.get<std::string>());
  for (const auto& [side, run] : {std::pair("a", "A"), std::pair("b", "B")}) {
    PrintSuspects(report["suspects"][side], run);
    PrintFeeders(report["fed_by"][side], run);
  }
  PrintErrorSources(report["error_sources"]);
  PrintProfile(report, all);
}

Result<Exit> Compare(const CompareArguments& arguments) {
  Progress progress("tensors");
  CompareOptions options = {.path_a = arguments.path,
                            .path_b = arguments.other_path,
                            .a = arguments.a(),
                            .b = arguments.b(),
                            .execute = !arguments.no_execute,
                            .worker = WorkerFor(arguments.path, arguments.checkpoints),
                            .progress = progress.callback()};
  if (const std::optional<std::string>& steps = arguments.steps_a ? arguments.steps_a : arguments.steps) {
    STEPTAPE_ASSIGN(options.steps_a, StepSet::Parse(*steps));
  }
  if (const std::optional<std::string>& steps = arguments.steps_b ? arguments.steps_b : arguments.steps) {
    STEPTAPE_ASSIGN(options.steps_b, StepSet::Parse(*steps));
  }
  STEPTAPE_ASSIGN(const Json report, CompareRuns(options));
  progress.Clear();
  arguments.json ? PrintJson(report) : PrintComparison(report, arguments.all);
  const Json& verdict = report["verdict"];
  return verdict == "equivalent" ? Exit::kClean : verdict == "different" ? Exit::kFindings : Exit::kNotRecorded;
}

}  // namespace

Command CompareCommand() {
  Command command = {.name = "compare",
                     .purpose = "Tell whether two implementations differ by rounding or by a bug",
                     .examples =
                         "  steptape compare reference port\n"
                         "  steptape compare float32 bfloat16 --step 0\n"
                         "  steptape compare reference port --no-execute --all",
                     .details =
                         "TRACE is called A, and OTHER is called B. The status is 0 if they are equivalent, 1 if they "
                         "are different,\nand 3 if that is undecided."};
  auto& to = command.Runs(Compare);
  AddTrace(command, to);
  command.parameters.front().Required().ByDefault("");
  command.Add("OTHER", to.other_path, "The trace to compare it with").Required();
  AddAttempts(command, to);
  command.Add("--step,--steps STEPS", to.steps, "The steps to compare, like 3 or 0-8")
      .ByDefault("up to 32 of training, or 1,024 of inference");
  command.Add("--steps-a STEPS", to.steps_a, "The steps of A, where the runs number them differently");
  command.Add("--steps-b STEPS", to.steps_b, "The steps of B");
  command.Add("--no-execute", to.no_execute, "Execute nothing, and go by the values that were kept");
  AddState(command, to);
  command.Add("--all", to.all, "List every layer of the profile");
  return command;
}

}  // namespace steptape::cli
