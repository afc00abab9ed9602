#include "replayer/analysis/diff/diff.h"

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/replicas.h"
#include "replayer/rerun/recomputer.h"
#include "tools/cli/arguments.h"
#include "tools/cli/json.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {
namespace {

Json ClosenessJson(const Closeness& c) {
  return {{"count", c.count},
          {"mismatches", c.mismatches},
          {"max_abs_error", NumberJson(c.max_abs_error)},
          {"max_rel_error", NumberJson(c.max_rel_error)},
          {"cosine", NumberJson(c.cosine)},
          {"rtol", c.rtol},
          {"atol", c.atol}};
}

void PrintAsJson(const DiffReport& report) {
  const std::optional<Divergence>& first = report.first;
  const std::optional<bool> equal = report.equal();
  Json environment = Json::array();
  for (const auto& [key, a, b] : report.environment) environment.push_back({{"key", key}, {"a", a}, {"b", b}});
  Json farthest;
  if (report.farthest) (farthest = PlaceJson(report.farthest->first)).update(ClosenessJson(report.farthest->second));
  PrintJson({{"equal", equal ? Json(*equal) : Json()},
             {"first", first ? PlaceJson(first->place()) : Json()},
             {"cause", first ? Json(Name(first->cause)) : Json()},
             {"message", first ? Json(first->message) : Json()},
             {"evidence", first ? Json(first->evidence) : Json()},
             {"a", first && first->a ? PlaceJson(*first->a) : Json()},
             {"b", first && first->b ? PlaceJson(*first->b) : Json()},
             {"closeness", first && first->closeness ? ClosenessJson(*first->closeness) : Json()},
             {"outliers", first ? first->outliers.Expanded() : std::vector<uint32_t>()},
             {"agreeing", first ? first->agreeing.Expanded() : std::vector<uint32_t>()},
             {"by_majority", first && first->by_majority},
             {"farthest", farthest},
             {"steps", report.steps},
             {"tensors", report.tensors},
             {"not_recorded", report.undecided},
             {"why_not_recorded", report.undecided > 0 ? Json(report.why_undecided) : Json()},
             {"alike", report.alike},
             {"environment", environment},
             {"notes", report.notes}});
}

std::string Describe(const Closeness& c) {
  const std::string bounds =
      c.rtol + c.atol > 0 ? fmt::format(" by more than rtol {:g} and atol {:g}", c.rtol, c.atol) : "";
  return fmt::format("{} of {} differ{}. The largest error is {:.3g}, or relatively {:.3g}, and the cosine is {:.9g}.",
                     c.mismatches, Counted(c.count, "number"), bounds, c.max_abs_error, c.max_rel_error, c.cosine);
}

void PrintDivergence(const Divergence& found) {
  const Place& place = found.place();
  const bool of_ranks = !found.outliers.empty();
  PrintLine(fmt::format("The {} diverge in {}. Cause: {}.", of_ranks ? "ranks" : "runs",
                        DescribeWhere(place, found.by_majority || (place.rank > 0 && !of_ranks)), Name(found.cause)));
  if (of_ranks) {
    PrintLine(fmt::format("  {}: {} {} {}.", found.by_majority ? "Outvoted" : "There is no majority",
                          found.outliers.Describe(), found.by_majority ? "against" : "did not get the result of",
                          found.agreeing.Describe()));
  }
  if (const std::string op = DescribeOp(place); !op.empty()) PrintLine("  " + op);
  if (!of_ranks && found.a && found.b && (found.a->tensor != place.tensor || found.a->source != place.source)) {
    PrintLine(
        fmt::format("  In A that is {}{}", found.a->tensor, found.a->source.empty() ? "" : ", at " + found.a->source));
  }
  PrintLine("  " + found.message);
  if (!found.evidence.empty()) PrintLine("  " + found.evidence);
  if (found.closeness) PrintLine("  " + Describe(*found.closeness));
}

void PrintForPeople(const DiffReport& report, bool of_ranks) {
  if (report.first) {
    PrintDivergence(*report.first);
  } else {
    PrintLine(fmt::format("{}: {} in {}.",
                          report.undecided > 0 ? "No divergence is proven"
                          : of_ranks           ? "The ranks agree, bit for bit"
                          : report.farthest    ? "The runs are close"
                                               : "The runs are equal, bit for bit",
                          Counted(report.tensors, "tensor"), Counted(report.steps, "step")));
    if (report.farthest) {
      PrintLine(fmt::format("The farthest apart is {}. {}", DescribeWhere(report.farthest->first, false),
                            Describe(report.farthest->second)));
    }
  }
  if (report.undecided > 0) {
    PrintLine(fmt::format("{} could not be compared{}. First: {}", Counted(report.undecided, "item"),
                          report.first ? " before that" : "", report.why_undecided));
  }
  for (const std::string& note : report.notes) PrintLine(note);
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
  arguments.json ? PrintAsJson(report) : PrintForPeople(report, arguments.ranks);
  return report.first ? Exit::kFindings : report.undecided > 0 ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
