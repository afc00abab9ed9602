#include "replayer/analysis/check/check.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/errors.h"
#include "replayer/analysis/check/check_tasks.h"
#include "replayer/analysis/check/job_outcome.h"
#include "replayer/analysis/check/live_check.h"
#include "replayer/analysis/findings/ranking.h"
#include "replayer/trace/step_phrase.h"

namespace steptape {
namespace {

// Whether one rank has a node for each of the rules. If none has steps, that is false too, and otherwise it is
// kNotFound.
Result<bool> LookFor(const LookForWatched& wanted, RankPool& pool) {
  Result<bool> answer = false;
  STEPTAPE_TRY(pool.Map(pool.ranks(), wanted, [&](uint32_t, const Result<bool>& own) {
    const bool found = own.ok() && *own;
    if (found || (answer.ok() && !own.ok() && own.error().code == ErrorCode::kNotFound)) answer = own;
    return !found;
  }));
  return answer;
}

Status RefuseUnknownNames(RankPool& pool, const CheckReport& report) {
  std::vector<std::string> rules;
  for (const Rule& rule : report.rules) {
    if (rule.selector.text() != "*") rules.push_back(rule.text);
  }
  // Most often one rank has them all, and is opened once.
  if (const Result<bool> all = rules.size() > 1 ? LookFor({rules}, pool) : false; all.ok() && *all) return {};
  for (const std::string& rule : rules) {
    if (const Result<bool> known = LookFor({{rule}}, pool); !known.ok())
      return Within(fmt::format("rule '{}'", rule), known.error());
  }
  return {};
}

void NoteIncomplete(std::optional<size_t> rule, uint32_t rank, std::string reason, CheckReport& report) {
  report.not_recorded.push_back({rule, "", rank, std::nullopt, 0, std::move(reason)});
  report.incomplete = true;
}

// No hits are no answer from a rule that could not have hit.
void NoteIdleRules(const std::vector<bool>& evaluated, RankPool& pool, CheckReport& report) {
  for (size_t i = 0; i < report.rules.size(); ++i) {
    if (report.hit_counts[i] > 0 || std::ranges::count(report.not_recorded, i, &NotRecorded::rule) > 0) continue;
    const Condition condition = report.rules[i].evaluator.condition();
    const char* reason = nullptr;
    if (condition == Condition::kOverflow) {
      const Result<bool> has_ids = LookFor({{report.rules[i].text}, /*with_task_id=*/true}, pool);
      if (!has_ids.ok() || !*has_ids) reason = "no op that it watches has a task id, by which a device could report it";
    }
    if (reason == nullptr && !evaluated[i]) {
      reason = condition == Condition::kInitialization
                   ? "nothing that it watches is in an initial state that was checked"
                   : "nothing that it watches is in the steps that were checked";
    }
    if (reason != nullptr) NoteIncomplete(i, pool.ranks().front(), reason, report);
  }
}

void NoteProblems(const RankPool& pool, CheckReport& report) {
  for (const std::string& problem : pool.problems()) NoteIncomplete(std::nullopt, kAllRanks, problem, report);
}

void Absorb(RankFindings own, uint64_t max_hits, CheckReport& report, std::vector<bool>& evaluated) {
  const auto append = [](auto& from, auto& to) { std::ranges::move(from, std::back_inserter(to)); };
  for (size_t rule = 0; rule < evaluated.size(); ++rule) {
    report.hit_counts[rule] += own.hit_counts.at(rule);
    evaluated[rule] = evaluated[rule] || own.evaluated.at(rule) != 0;
  }
  const auto listed_before = std::ssize(report.hits);
  append(own.hits, report.hits);
  std::ranges::inplace_merge(report.hits, report.hits.begin() + listed_before, {}, &Finding::when);
  if (report.hits.size() > max_hits) report.hits.resize(max_hits);
  append(own.diagnoses, report.diagnoses);
  append(own.not_recorded, report.not_recorded);
  append(own.outcomes, report.outcomes);
  if (own.earlier_jobs.count > report.earlier_jobs.count) report.earlier_jobs = own.earlier_jobs;
  report.steps_replaced = std::max(report.steps_replaced, own.steps_replaced);
  append(own.triggers, report.triggers);
  if (own.synthetic) own.notes.emplace_back("This trace is synthetic.");
  for (std::string& note : own.notes) {
    if (std::ranges::count(report.notes, note) == 0) report.notes.push_back(std::move(note));
  }
  report.incomplete |= own.incomplete;
  report.steps_checked = std::max(report.steps_checked, own.steps_checked);
  report.steps_rolled_up = std::max(report.steps_rolled_up, own.steps_rolled_up);
}

AskForWeights WeightsFrom(RankPool& pool) {
  return [&pool](uint32_t rank, int64_t step, bool initial) {
    WeightsInStep weights;  // The rank's own check has said what it lacks.
    std::ignore = pool.Map({&rank, 1}, ListWeights{step, initial}, [&](uint32_t, Result<WeightsInStep> own) {
      if (own.ok()) weights = *std::move(own);
      return true;
    });
    return weights;
  };
}

bool MayGoOn(const CheckReport& report) {
  return std::ranges::count(report.outcomes, Outcome::kRunning, &AttemptOutcome::outcome) > 0;
}

// The first rank of a mesh judges its wholes, so nobody does in the steps that it lacks.
class UnjudgedWholes {
 public:
  void Add(uint32_t rank, const RankFindings& own) {
    for (const uint32_t leader : own.leaders) {
      for (const int64_t step : own.steps) judged_[leader][step] |= leader == rank;
    }
  }

  void Note(CheckReport& report) const {
    for (const auto& [leader, steps] : judged_) {
      std::vector<int64_t> lacking;
      for (const auto& [step, judged] : steps) {
        if (!judged) lacking.push_back(step);
      }
      if (lacking.empty()) continue;
      NoteIncomplete(
          std::nullopt, kAllRanks,
          fmt::format("whole tensors of {} need rank {}, which lacks them", NameSteps(FormatSteps(lacking)), leader),
          report);
    }
  }

 private:
  std::map<uint32_t, std::map<int64_t, bool>> judged_;
};

}  // namespace

uint64_t CheckReport::hit_count() const {
  return std::accumulate(hit_counts.begin(), hit_counts.end(), uint64_t{diagnoses.size()});
}

bool CheckReport::finished() const {
  return std::ranges::none_of(outcomes, [](const AttemptOutcome& one) {
    return one.is_latest && one.outcome >= Outcome::kRunning && one.outcome <= Outcome::kDied;
  });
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
    listed.push_back(
        {found.place, Name(found.symptom), Name(found.symptom), 0, {}, MessageWithRemedy(found), found.cause});
    for (const auto& [name, threshold, actual] : found.measures)
      listed.back().params.push_back({name, threshold, true, actual});
  }
  return listed;
}

Result<CheckReport> Check(const std::string& path, CheckOptions options) {
  CheckReport report;
  report.rules = std::move(options.rules);
  report.hit_counts.resize(report.rules.size());
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options.trace, options.cluster, options.progress));
  report.ranks = pool.ranks();
  NoteProblems(pool, report);
  STEPTAPE_TRY(RefuseUnknownNames(pool, report));

  CheckRank task = {{}, options.steps.text(), options.max_hits, options.use_rollups, /*wholes=*/!options.trace.rank};
  for (const Rule& rule : report.rules) task.rules.push_back(rule.text);
  std::vector<bool> evaluated(report.rules.size());
  UnjudgedWholes unjudged;
  std::vector<RankSeries> series;
  STEPTAPE_TRY(pool.Map(pool.ranks(), task, [&](uint32_t rank, Result<RankFindings> own) -> Result<bool> {
    if (own.ok()) {
      unjudged.Add(rank, *own);
      std::ranges::move(own->series, std::back_inserter(series));
      Absorb(*std::move(own), options.max_hits, report, evaluated);
    } else if (report.ranks.size() > 1) {
      NoteIncomplete(std::nullopt, rank, own.error().message, report);
    } else {
      return own.error();
    }
    return true;
  }));
  unjudged.Note(report);
  CompareAllRanks(std::move(series), {WeightsFrom(pool), !MayGoOn(report)}, report.diagnoses);
  ConcludeJob(report);
  NoteIdleRules(evaluated, pool, report);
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
      STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options.trace));
      const Status known = RefuseUnknownNames(pool, report);
      if (!known.ok()) follower.warn(known.error().message);  // A later step may have it.
    }
  } while (live.expects_more() && follower.wait());
  if (live.first_trace() == nullptr) return live.why_waiting();
  STEPTAPE_ASSIGN(const std::vector<bool> evaluated, live.Finish());
  if (!report.hits.empty()) follower.on_news(report);
  report.hits.clear();
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options.trace));
  NoteProblems(pool, report);
  NoteIdleRules(evaluated, pool, report);
  return report;
}

}  // namespace steptape
