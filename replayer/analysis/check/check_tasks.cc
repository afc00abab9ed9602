#include "replayer/analysis/check/check_tasks.h"

#include <algorithm>
#include <set>

#include "replayer/analysis/check/job_check.h"
#include "replayer/analysis/check/job_outcome.h"
#include "replayer/analysis/check/rank_check.h"
#include "replayer/analysis/check/rollups.h"

namespace steptape {
namespace {

std::vector<uint32_t> LeadersFor(const std::vector<Rule>& rules, Trace& trace) {
  if (std::ranges::none_of(rules, JudgesWholes)) return {};
  std::set<uint32_t> leaders;
  trace.ForEachDistinctStep([&](const Step& step) {
    for (const Entry& entry : HasParts(step) ? step.layout->entries() : std::span<const Entry>()) {
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
        const Tensor tensor(step, entry, slot);
        const auto watches = [&](const Rule& rule) {
          return JudgesWholes(rule) && rule.selector.Matches(entry.node->name, slot, entry.node->kind);
        };
        if (tensor.is_part() && std::ranges::any_of(rules, watches)) leaders.insert(tensor.placement()->ranks()[0]);
      }
    }
    return true;
  });
  return {leaders.begin(), leaders.end()};
}

Status CheckWholes(const RankContext& context, CheckOptions options, CheckReport& report) {
  STEPTAPE_ASSIGN(Trace trace, context.Open(/*whole=*/true));
  options.use_rollups = false;  // They are of the parts.
  CheckReport wholes;
  wholes.rules = report.rules;
  wholes.hit_counts = report.hit_counts;
  STEPTAPE_TRY(RankCheck(trace, options, wholes, RankCheck::Scope::kWholes).CheckSteps(trace.steps()));
  report.hit_counts = wholes.hit_counts;
  report.hits.insert(report.hits.end(), wholes.hits.begin(), wholes.hits.end());
  for (NotRecorded& missing : wholes.not_recorded) {
    if (!missing.rule) continue;  // The rank's own check has said that.
    report.not_recorded.push_back(std::move(missing));
    report.incomplete = true;
  }
  return {};
}

Result<bool> WatchesANode(const Rule& rule, bool with_task_id, Trace& trace) {
  const auto is_watched = [&](const Entry& entry) {
    const Node& node = *entry.node;
    return (!with_task_id || node.task != kNoId) && rule.selector.MatchesAnySlot(node.name, node.outputs, node.kind);
  };
  bool found = trace.FindStep([&](const Step& step) { return std::ranges::any_of(step.layout->entries(), is_watched); })
                   .has_value();
  trace.ForEachEvictedRollUp(
      [&](int64_t, int64_t) { return !found && !with_task_id; },
      [&](const RollUp& rollup, const std::vector<int64_t>&) { found = WatchesAnyRow(rule, rollup); });
  if (found || trace.steps().empty()) return found;
  return with_task_id ? Error{ErrorCode::kNotFound, ""} : trace.UnknownName(rule.selector.text());
}

}  // namespace

void AskForTheOtherParts(Trace& trace, Diagnosis& diagnosis) {
  if (!KindOf(diagnosis.symptom).needs_all_parts) return;
  const std::optional<OwnedTensor> found = trace.LoadTensor(diagnosis.place);
  if (!found || !found->tensor.is_part()) return;
  const Placement& placement = *found->tensor.placement();
  diagnosis.ranks_needed = 0;
  for (uint32_t index = 0; index < placement.ranks().size(); ++index) {
    const Result<Box> box = placement.BoxAt(index, found->tensor.whole_shape());
    diagnosis.ranks_needed += !box.ok() || std::ranges::count(box->shape, 0) == 0 ? 1 : 0;
  }
}

Result<RankFindings> CheckRank::Run(const RankContext& context) const {
  CheckOptions options;
  options.max_hits = max_hits;
  options.use_rollups = use_rollups;
  options.progress = context.progress;
  STEPTAPE_ASSIGN(options.steps, StepSet::Parse(steps));
  CheckReport report;
  for (const std::string& text : rules) {
    STEPTAPE_ASSIGN(Rule rule, ParseRule(text));
    report.rules.push_back(std::move(rule));
  }
  report.hit_counts.resize(rules.size());
  STEPTAPE_ASSIGN(Trace trace, context.Open());
  std::vector<bool> met(rules.size());
  STEPTAPE_TRY(CheckStepsOffTheLine(trace, options, wholes, report, met));
  RankCheck check(trace, options, report, wholes ? RankCheck::Scope::kAllButWholes : RankCheck::Scope::kAll);
  check.NoteWhatTheTraceLacks();
  std::vector<RankSeries> series;
  if (ShowsNewestJob(trace)) {
    check.CheckEvicted();
    STEPTAPE_TRY(check.CheckSteps(trace.steps()));
    series = check.Diagnose(report.diagnoses, report.notes);
  }
  NoteHowJobEnded(trace, options, report);
  std::vector<uint32_t> leaders = wholes ? LeadersFor(report.rules, trace) : std::vector<uint32_t>();
  std::vector<int64_t> asked_about = leaders.empty() ? std::vector<int64_t>() : trace.steps();
  std::erase_if(asked_about, [&](int64_t step) { return !options.steps.Contains(step); });
  if (std::ranges::binary_search(leaders, context.rank)) STEPTAPE_TRY(CheckWholes(context, options, report));
  for (size_t i = 0; wholes && i < report.diagnoses.size(); ++i) AskForTheOtherParts(trace, report.diagnoses[i]);
  std::ranges::stable_sort(report.hits, {}, &Finding::when);  // Evicted steps came first.
  std::vector<uint8_t> evaluated(rules.size());
  for (size_t rule = 0; rule < rules.size(); ++rule) evaluated[rule] = met[rule] || check.WasEvaluated(rule) ? 1 : 0;
  return RankFindings{std::move(report.hit_counts),
                      std::move(evaluated),
                      std::move(report.hits),
                      std::move(report.diagnoses),
                      std::move(report.notes),
                      std::move(report.not_recorded),
                      report.incomplete,
                      report.steps_checked,
                      report.steps_rolled_up,
                      report.steps_replaced,
                      std::move(report.outcomes),
                      report.earlier_jobs,
                      std::move(report.triggers),
                      trace.is_synthetic(),
                      std::move(leaders),
                      std::move(asked_about),
                      std::move(series)};
}

Result<WeightsInStep> ListWeights::Run(const RankContext& context) const {
  STEPTAPE_ASSIGN(Trace trace, context.Open());
  return ReadWeights(trace, step, initial);
}

Result<std::vector<AttemptOutcome>> ReadOutcomes::Run(const RankContext& context) {
  STEPTAPE_ASSIGN(const Trace trace, context.Open());
  return OutcomesOfNewestJob(trace);
}

Result<bool> LookForWatched::Run(const RankContext& context) const {
  STEPTAPE_ASSIGN(Trace trace, context.Open());
  for (const std::string& text : rules) {
    STEPTAPE_ASSIGN(const Rule rule, ParseRule(text));
    Result<bool> found = WatchesANode(rule, with_task_id, trace);
    if (found.ok() && *found) continue;
    // An earlier script of the job may have had it, or a step that never ended.
    const auto has_it = [&](const Attempt* attempt) {
      trace.Focus(attempt->number);
      const Result<bool> own = WatchesANode(rule, with_task_id, trace);
      return own.ok() && *own;
    };
    if (std::ranges::none_of(trace.NewestJob(), has_it)) return found;
    trace.Focus(std::nullopt);
  }
  return true;
}

}  // namespace steptape
