// Asks the worker to compare two runs, or else words the profile of their kept values.
#include "tools/present/comparison.h"

#include <cmath>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/judging/compared_steps.h"

namespace steptape {
namespace {

struct ComparedRun {
  Trace trace;
  std::vector<int64_t> wanted;
  std::vector<int64_t> rerunnable;
};

Result<ComparedRun> OpenToCompare(const std::string& path, const TraceOptions& options,
                                  const std::optional<StepSet>& steps) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, options));
  STEPTAPE_ASSIGN(std::vector<int64_t> wanted, trace.Select(steps.value_or(StepSet::All())));
  std::vector<int64_t> rerunnable = RerunnableAmong(trace, wanted);
  return ComparedRun{std::move(trace), std::move(wanted), std::move(rerunnable)};
}

Result<Json> CompareByExecuting(const ComparedRun& a, const ComparedRun& b, const CompareOptions& options) {
  const auto attempt = [](const TraceOptions& of) { return of.attempt ? std::to_string(*of.attempt) : ""; };
  const auto listed = [](const std::vector<int64_t>& steps) {
    std::string text;
    for (const int64_t step : steps) text += (text.empty() ? "" : ",") + std::to_string(step);
    return text;
  };
  WorkerOptions for_a = options.worker;
  for_a.trace = options.path_a;
  Worker worker(std::move(for_a));
  STEPTAPE_ASSIGN(const Bytes answer,
                  worker.Ask({"compare_runs", std::to_string(a.trace.rank()), attempt(options.a), listed(a.rerunnable),
                              options.path_b, std::to_string(b.trace.rank()), attempt(options.b), listed(b.rerunnable),
                              options.steps_a || options.steps_b ? "1" : ""}));
  Json report = Json::parse(answer, nullptr, /*allow_exceptions=*/false);
  if (!report.is_object()) return Error{ErrorCode::kDamaged, "the worker's comparison is not JSON"};
  return report;
}

// Like "B kept no values.", or "Neither run kept any values."
std::string Lacking(bool a_lacks, bool b_lacks, std::string_view verb, std::string_view what) {
  return a_lacks && b_lacks ? fmt::format("Neither run {} any {}.", verb, what)
                            : fmt::format("{} {} no {}.", a_lacks ? "A" : "B", verb, what);
}

std::string HowToGetAVerdict(const ComparedRun& a, const ComparedRun& b) {
  constexpr std::string_view kGain = "in float64, which tells rounding from a bug of any size";
  if (!a.rerunnable.empty() && !b.rerunnable.empty())
    return fmt::format("Both runs are rerunnable. Without --no-execute, compare executes them {}.", kGain);
  return fmt::format("{} Record both with --rerunnable, or rerunnable=True, and compare executes them {}.",
                     Lacking(a.rerunnable.empty(), b.rerunnable.empty(), "has", "rerunnable step to compare"), kGain);
}

Json UndecidedReport(const StepsToProfile& steps) {
  const auto numbers = [](const LoadedSteps& loaded) {
    Json all = Json::array();
    for (const std::shared_ptr<const Step>& step : loaded) all.push_back(step->number);
    return all;
  };
  const Json none = Json::array(), none_on_either_side = {{"a", none}, {"b", none}};
  return {{"verdict", "undecided"},
          {"message", ""},
          {"details", none},
          {"executed", false},
          {"reason", "no_results"},
          {"steps", {{"a", numbers(steps.a)}, {"b", numbers(steps.b)}}},
          {"gap", nullptr},
          {"error", nullptr},
          {"resolution", nullptr},
          {"results", none},
          {"suspects", none_on_either_side},
          {"fed_by", none_on_either_side},
          {"constants", none},
          {"harm", none},
          {"error_sources", none},
          {"profile", none},
          {"jump", nullptr}};
}

void AddProfile(const KeptProfile& kept, Json& report) {
  std::optional<double> of_results;
  for (const ProfileRow& row : kept.profile.rows) {
    const Place &a = kept.a.list.layers()[row.pair.a].place, &b = kept.b.list.layers()[row.pair.b].place;
    report["profile"].push_back({{"name", b.tensor},
                                 {"a", PlaceJson(a)},
                                 {"b", PlaceJson(b)},
                                 {"error", NumberJson(row.error)},
                                 {"float64_error", nullptr},
                                 {"jump", NumberJson(row.jump)}});
    if (!row.pair.by_role) continue;
    report["results"].push_back({{"name", b.tensor}, {"gap", nullptr}, {"error", NumberJson(row.error)}});
    of_results = std::max(of_results.value_or(0), row.error);
  }
  if (of_results) report["error"] = NumberJson(*of_results);
}

void AddJump(const KeptProfile& kept, size_t index, Json& report) {
  const ProfileRow& row = kept.profile.rows[index];
  const Tensor &a = kept.a.calls[row.pair.a].front().tensor, &b = kept.b.calls[row.pair.b].front().tensor;
  for (const Tensor* tensor : {&a, &b}) {
    Json suspect = PlaceJson(tensor->place());
    suspect["arguments"] = ArgumentsOf(tensor->step(), tensor->entry());
    report["suspects"][tensor == &a ? "a" : "b"].push_back(std::move(suspect));
  }
  const std::string where = a.name() == b.name() ? b.name() : fmt::format("{}, which is {} in A", b.name(), a.name());
  report.update({{"verdict", "different"}, {"reason", nullptr}, {"jump", index}});
  report["message"] = std::isinf(row.error)
                          ? fmt::format("The runs are different: their NaNs, Infs or masks first differ at {}.", where)
                          : fmt::format("The runs are different: the error jumps from {:.1e} to {:.1e} at {}.",
                                        row.before, row.error, where);
  report["details"].push_back(
      index == 0 ? "That is the first layer that both runs kept. The cause lies in it or before it: in the code, the "
                   "weights or the batch."
                 : fmt::format("The cause lies in that layer's code or weights, or in what ran between it and {}.",
                               kept.b.list.layers()[kept.profile.rows[index - 1].pair.b].place.tensor));
}

void AddNoJump(const KeptProfile& kept, Json& report) {
  const std::vector<ProfileRow>& rows = kept.profile.rows;
  const ProfileRow& farthest = *std::ranges::max_element(rows, {}, &ProfileRow::error);
  report["reason"] = "kept_values";
  report["message"] = fmt::format("The kept values show no jump above rounding in {}.", Counted(rows.size(), "layer"));
  report["details"].push_back(
      farthest.error == 0
          ? "In each of those layers, at least half of the rows are equal. A bug in the others would not show."
          : fmt::format(
                "The largest error is {:.1e}, at {}. A bug that adds less than {} times the error before it, or "
                "that changes fewer than half of the rows, would not show.",
                farthest.error, kept.b.list.layers()[farthest.pair.b].place.tensor, kSuspectJump));
}

// What the profile leaves out, or reads in another way than it was recorded.
void AddScope(const KeptProfile& kept, const StepsToProfile& steps, Json& details) {
  const std::vector<Layer>& layers = kept.b.list.layers();
  if (BatchesDiffer(steps.a, steps.b)) {
    details.push_back(
        "The runs' batches differ. A cache, padding or micro-batches explain that, but other samples make every layer "
        "differ.");
  }
  details.push_back(fmt::format(
      "A kept {} and B kept {}, of which {} paired by their values.", Counted(kept.a.calls.size(), "layer"),
      layers.size(), kept.profile.rows.size() == 1 ? "1 is" : fmt::format("{} are", kept.profile.rows.size())));
  const auto is_named = [](const ProfileRow& row) { return row.pair.by_name; };
  if (const auto first = std::ranges::find_if(kept.profile.spurious, is_named); first != kept.profile.spurious.end()) {
    details.push_back(fmt::format(
        "The profile leaves out {} that both runs have by name, such as {}. The values there differ, but those of the "
        "next layers do not.",
        Counted(std::ranges::count_if(kept.profile.spurious, is_named), "layer"), layers[first->pair.b].place.tensor));
  }
  if (kept.a.channels_last || kept.b.channels_last)
    details.push_back(fmt::format("{}'s NCHW tensors are read as NHWC.", kept.a.channels_last ? "A" : "B"));
  if (steps.trains) {
    details.push_back(
        fmt::format("The runs train, so the profile covers the forward pass of one step: {} of A and {} of B.",
                    steps.a.front()->number, steps.b.front()->number));
  }
  if (steps.is_cut_short)
    details.push_back(fmt::format("The profile covers the first {} steps that kept values.", StepsToProfile::kMost));
  if (kept.a.is_cut_short || kept.b.is_cut_short)
    details.push_back(fmt::format("The profile covers a run's first {} layers, and its results.", KeptLayers::kMost));
}

Result<Json> CompareKeptValues(ComparedRun& a, ComparedRun& b, const ProgressCallback& progress) {
  STEPTAPE_ASSIGN(const StepsToProfile steps, ChooseStepsToProfile(a.trace, a.wanted, b.trace, b.wanted));
  Json report = UndecidedReport(steps);
  if (steps.a.empty() || steps.b.empty()) {
    report["message"] =
        "The runs cannot be compared. " + Lacking(steps.a.empty(), steps.b.empty(), "kept", "values of its layers");
    report["details"] = {HowToGetAVerdict(a, b),
                         "For a profile of the error by layer, record both with --keep '*', or keep=\"*\"."};
    return report;
  }
  STEPTAPE_ASSIGN(const KeptProfile kept, ProfileKeptLayers(steps.a, steps.b, progress));
  AddProfile(kept, report);
  if (kept.profile.jump) {
    AddJump(kept, *kept.profile.jump, report);
  } else if (!kept.profile.rows.empty()) {
    AddNoJump(kept, report);
  } else {
    report["message"] = "The runs cannot be compared. No layer that A kept is like one that B kept.";
  }
  AddScope(kept, steps, report["details"]);
  report["details"].push_back(HowToGetAVerdict(a, b));
  return report;
}

Result<Json> CompareOneRank(const CompareOptions& options) {
  STEPTAPE_ASSIGN(ComparedRun a, OpenToCompare(options.path_a, options.a, options.steps_a));
  STEPTAPE_ASSIGN(ComparedRun b, OpenToCompare(options.path_b, options.b, options.steps_b));
  if (options.execute && !a.rerunnable.empty() && !b.rerunnable.empty()) return CompareByExecuting(a, b, options);
  return CompareKeptValues(a, b, options.progress);
}

}  // namespace

Result<Json> CompareRuns(const CompareOptions& options) {
  if (options.a.rank || options.b.rank) return CompareOneRank(options);
  STEPTAPE_ASSIGN(const Trace a, Trace::Open(options.path_a, options.a));
  STEPTAPE_ASSIGN(const Trace b, Trace::Open(options.path_b, options.b));
  const std::vector<uint32_t>&ranks_a = a.roster().ranks, &ranks_b = b.roster().ranks;
  STEPTAPE_ASSIGN(Json report, CompareOneRank(options));
  if (ranks_a.size() == 1 && ranks_b.size() == 1) return report;
  // Runs with the same ranks are equivalent only if each rank is.
  CompareOptions of_rank = options;
  size_t compared = 1;
  for (; ranks_a == ranks_b && compared < ranks_a.size() && report["verdict"] == "equivalent"; ++compared) {
    of_rank.a.rank = of_rank.b.rank = ranks_a[compared];
    STEPTAPE_ASSIGN(report, CompareOneRank(of_rank));
  }
  report["details"].push_back(
      ranks_a == ranks_b && report["verdict"] == "equivalent"
          ? fmt::format("All {} ranks are equivalent. The figures are those of rank {}.", compared, ranks_a.back())
          : fmt::format("This is rank {} of A, which has {}, against rank {} of B, which has {}. --rank picks another.",
                        of_rank.a.rank.value_or(a.rank()), Counted(ranks_a.size(), "rank"),
                        of_rank.b.rank.value_or(b.rank()), ranks_b.size()));
  return report;
}

}  // namespace steptape
