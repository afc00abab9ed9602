#include "replayer/analysis/check.h"

#include <algorithm>
#include <numeric>

#include "core/errors.h"
#include "replayer/analysis/live_check.h"
#include "replayer/analysis/rank_check.h"
#include "replayer/analysis/rollups.h"

namespace steptape {
namespace {

using Visitor = std::function<Status(Trace&)>;

// Holds one other rank open at a time.
Status ForEachRank(Trace& first, const std::vector<uint32_t>& ranks, TraceOptions options, const Visitor& visit) {
  STEPTAPE_TRY(visit(first));
  for (size_t i = 1; i < ranks.size(); ++i) {
    options.rank = ranks[i];
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(first.path(), options));
    STEPTAPE_TRY(visit(trace));
  }
  return {};
}

// Whether any rank has a node that the rule watches and `accepts` accepts.
Result<bool> WatchesAnyNode(const Rule& rule, bool (*accepts)(const Node&), Trace& first, const CheckReport& report,
                            const TraceOptions& options) {
  const auto has_one = [&](const Step& step) {
    return std::ranges::any_of(step.layout->entries(), [&](const Entry& entry) {
      return accepts(*entry.node) &&
             rule.selector.MatchesAnySlot(entry.node->name, entry.node->outputs, entry.node->kind);
    });
  };
  bool found = false;
  STEPTAPE_TRY(ForEachRank(first, report.ranks, options, [&](Trace& trace) {
    found = found || trace.FindStep(has_one);
    trace.ForEachEvictedRollUp(
        [&](int64_t, int64_t) { return !found && accepts(Node()); },
        [&](const RollUp& rollup, const std::vector<int64_t>&) { found = WatchesAnyRow(rule, rollup); });
    return Status();
  }));
  return found;
}

Status RefuseUnknownNames(Trace& first, const CheckReport& report, const TraceOptions& options) {
  for (const Rule& rule : report.rules) {
    if (rule.selector.text() == "*" || first.steps().empty()) continue;
    STEPTAPE_ASSIGN(const bool known, WatchesAnyNode(
                                          rule, [](const Node&) { return true; }, first, report, options));
    if (!known) return Within(fmt::format("rule '{}'", rule.text), first.UnknownName(rule.selector.text()));
  }
  return {};
}

// No hits are no answer from a rule that could not have hit.
Status NoteIdleRules(const std::vector<bool>& evaluated, Trace& first, const TraceOptions& options,
                     CheckReport& report) {
  for (size_t i = 0; i < report.rules.size(); ++i) {
    if (report.hit_counts[i] > 0 || std::ranges::count(report.not_recorded, i, &NotRecorded::rule) > 0) continue;
    const Condition condition = report.rules[i].evaluator.condition();
    const char* reason = nullptr;
    if (condition == Condition::kOverflow) {
      STEPTAPE_ASSIGN(const bool has_ids, WatchesAnyNode(
                                              report.rules[i], [](const Node& node) { return node.task != kNoId; },
                                              first, report, options));
      if (!has_ids) reason = "no op that it watches has a task id, by which a device could report it";
    }
    if (reason == nullptr && !evaluated[i]) {
      reason = condition == Condition::kInitialization
                   ? "nothing that it watches is in an initial state that was checked"
                   : "nothing that it watches is in the steps that were checked";
    }
    if (reason == nullptr) continue;
    report.not_recorded.push_back({i, "", first.rank(), std::nullopt, 0, reason});
    report.incomplete = true;
  }
  return {};
}

void NoteMissingRanks(const Trace& trace, CheckReport& report) {
  const std::optional<SegmentInfo>& info = trace.attempts().back().info;
  if (!info || info->world_size <= report.ranks.size()) return;
  const std::string reason =
      fmt::format("the run had {} ranks, and the trace holds {}", info->world_size, report.ranks.size());
  report.not_recorded.push_back({std::nullopt, "", trace.rank(), std::nullopt, 0, reason});
  report.incomplete = true;
}

}  // namespace

uint64_t CheckReport::hit_count() const {
  return std::accumulate(hit_counts.begin(), hit_counts.end(), uint64_t{diagnoses.size()});
}

std::vector<ListedHit> ListHits(const CheckReport& report, uint64_t most) {
  std::vector<ListedHit> listed;
  for (const Finding& hit : std::span(report.hits).first(std::min<uint64_t>(most, report.hits.size()))) {
    const Rule& rule = report.rules[hit.rule];
    listed.push_back(
        {hit.place, rule.text, Name(rule.evaluator.condition()), static_cast<int>(hit.verdict.error_code)});
    for (size_t i = 0; const Parameter& parameter : rule.evaluator.parameters()) {
      const Verdict::Outcome& outcome = hit.verdict.parameters.at(i++);
      listed.back().params.push_back({parameter.name, parameter.value, outcome.hit, outcome.actual_value});
    }
  }
  for (const Diagnosis& found : std::span(report.diagnoses).first(std::min<uint64_t>(most, report.diagnoses.size()))) {
    listed.push_back({found.place, Name(found.symptom), Name(found.symptom), 0, {}, found.message});
    for (const auto& [name, threshold, actual] : found.measures)
      listed.back().params.push_back({name, threshold, true, actual});
  }
  return listed;
}

Result<CheckReport> Check(const std::string& path, CheckOptions options) {
  CheckReport report;
  report.rules = std::move(options.rules);
  report.hit_counts.resize(report.rules.size());
  STEPTAPE_ASSIGN(Trace first, Trace::Open(path, options.trace));
  report.ranks = options.trace.rank ? std::vector{first.rank()} : first.ranks();
  if (!options.trace.rank) NoteMissingRanks(first, report);
  STEPTAPE_TRY(RefuseUnknownNames(first, report, options.trace));

  std::vector<bool> evaluated(report.rules.size());
  STEPTAPE_TRY(ForEachRank(first, report.ranks, options.trace, [&](Trace& trace) {
    const auto listed_before = std::ssize(report.hits);
    RankCheck check(trace, options, report);
    check.NoteWhatTheTraceLacks();
    check.CheckEvicted();
    Status status = check.CheckSteps(trace.steps());
    check.Diagnose(report.diagnoses, report.notes);
    for (size_t rule = 0; rule < evaluated.size(); ++rule)
      evaluated[rule] = evaluated[rule] || check.WasEvaluated(rule);
    std::ranges::stable_sort(std::span(report.hits).subspan(listed_before), {},
                             &Finding::when);  // Evicted steps came first.
    std::ranges::inplace_merge(report.hits, report.hits.begin() + listed_before, {}, &Finding::when);
    if (report.hits.size() > options.max_hits) report.hits.resize(options.max_hits);
    return status;
  }));
  Prioritize(report.diagnoses);
  if (first.is_synthetic()) report.notes.emplace_back("This trace is synthetic.");
  STEPTAPE_TRY(NoteIdleRules(evaluated, first, options.trace, report));
  return report;
}

Result<CheckReport> Follow(const std::string& path, CheckOptions options, const Follower& follower) {
  CheckReport report;
  report.rules = std::move(options.rules);
  report.hit_counts.resize(report.rules.size());
  LiveCheck live(path, options, report);
  bool names_checked = false, said_waiting = false;
  do {
    STEPTAPE_TRY(live.Poll());
    if (live.first_trace() == nullptr && !std::exchange(said_waiting, true))
      follower.warn("waiting: " + live.why_waiting().message);
    if (!report.hits.empty() || !report.diagnoses.empty()) follower.on_news(report);
    report.hits.clear();
    report.diagnoses.clear();
    if (report.steps_checked > 0 && !std::exchange(names_checked, true)) {
      const Status known = RefuseUnknownNames(*live.first_trace(), report, options.trace);
      if (!known.ok()) follower.warn(known.error().message);  // A later step may have it.
    }
  } while (live.expects_more() && follower.wait());
  if (live.first_trace() == nullptr) return live.why_waiting();
  const std::vector<bool> evaluated = live.Finish();
  if (!options.trace.rank) NoteMissingRanks(*live.first_trace(), report);
  STEPTAPE_TRY(NoteIdleRules(evaluated, *live.first_trace(), options.trace, report));
  return report;
}

}  // namespace steptape
