#include "replayer/analysis/check/live_check.h"

#include <algorithm>

#include "core/errors.h"
#include "replayer/analysis/check/check_tasks.h"
#include "replayer/analysis/check/job_check.h"
#include "replayer/analysis/check/job_outcome.h"
#include "replayer/analysis/findings/episodes.h"
#include "replayer/analysis/findings/ranking.h"

namespace steptape {

Status LiveCheck::FindRanks() {
  if (files_ == nullptr) {
    const auto files = TraceFiles::Find(options_.trace.disk(), path_);
    if (!files.ok()) {
      why_waiting_ = files.error();
      const bool may_yet_come = files.error().code == ErrorCode::kNotFound || options_.trace.disk().List(path_).ok();
      return may_yet_come ? Status() : files.error();
    }
    files_ = *files;
  }
  if (ranks_.size() == files_->ranks().size()) return {};
  const std::optional<uint32_t> only = options_.trace.rank;
  for (const uint32_t number : only ? std::vector{*only} : ReadRoster(*files_, options_.trace.attempt).ranks) {
    if (ranks_.contains(number)) continue;
    TraceOptions options = options_.trace;
    options.rank = number;
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(files_, options));
    Rank& rank = *(ranks_[number] = std::make_unique<Rank>(std::move(trace), options_, report_));
    report_.ranks.insert(std::ranges::lower_bound(report_.ranks, number), number);
    rank.check.CheckEvicted();
  }
  return {};
}

Result<bool> LiveCheck::CheckNews(Rank& rank) {
  Trace& trace = rank.trace;
  std::vector<StepOfAttempt> present, fresh;
  for (const int64_t step : trace.steps()) present.emplace_back(step, trace.AttemptOf(step));
  // What is logged between two steps belongs to the first, and trends need it, so the newest waits for one more poll.
  if (!present.empty() && std::exchange(rank.newest_seen, present.back()) != present.back() &&
      trace.attempts().back().may_be_running()) {
    present.pop_back();
  }
  std::ranges::set_difference(present, rank.checked, std::back_inserter(fresh));
  rank.check.ListMore();
  bool any = !fresh.empty();
  for (size_t i = 0; i < rank.checked.size(); ++i) {
    const auto [step, attempt] = rank.checked[i];
    if (trace.EventFrameCount(step) <= rank.event_frames[i] || trace.AttemptOf(step) != attempt) continue;
    STEPTAPE_TRY(rank.check.CheckLateEvents(step, trace.EventsFromFrame(step, rank.event_frames[i])));
    any = true;
  }
  rank.checked = std::move(present);
  rank.event_frames.clear();
  for (const auto& [step, attempt] : rank.checked) rank.event_frames.push_back(trace.EventFrameCount(step));
  if (!fresh.empty()) STEPTAPE_TRY(CheckNewSteps(rank, fresh));
  return any;
}

Status LiveCheck::CheckNewSteps(Rank& rank, const std::vector<StepOfAttempt>& fresh) {
  if (rank.last_checked && fresh.front().second != rank.last_checked->second &&
      fresh.front().first <= rank.last_checked->first) {
    rank.check.Diagnose(settled_, report_.notes);
    rank.check.BeginAnew();
    rank.saw_a_restart = true;
  } else if (rank.last_checked) {
    for (const StepRange& range : rank.trace.evicted()) {
      const int64_t first = std::max(range.first, rank.last_checked->first + 1);
      if (first > range.last || !options_.steps.ContainsAnyOf(first, range.last)) continue;
      rank.check.NoteDamage(first, "steps were removed to stay within the budget before they could be checked");
    }
  }
  rank.last_checked = fresh.back();
  std::vector<int64_t> steps;
  steps.reserve(fresh.size());
  for (const auto& [step, attempt] : fresh) steps.push_back(step);
  return rank.check.CheckSteps(std::move(steps));
}

// A run that hangs in the step with the NaN never writes that step.
Status LiveCheck::AddFindingsInDrafts(Rank& rank) {
  const Attempt& latest = rank.trace.attempts().back();
  if (!report_.rules.empty() || latest.drafts.empty() || !latest.IsStalled()) return {};
  CheckReport own;
  std::vector<bool> no_rules;
  STEPTAPE_TRY(CheckStepsOffTheLine(rank.trace, options_, /*wholes=*/false, own, no_rules));
  std::ranges::move(own.diagnoses, std::back_inserter(report_.diagnoses));
  return {};
}

void LiveCheck::Diagnose(Rank& rank, std::vector<std::string>& notes) {
  size_t own = report_.diagnoses.size();
  rank.series = rank.check.Diagnose(report_.diagnoses, notes);
  for (; own < report_.diagnoses.size() && !options_.trace.rank; ++own)
    AskForTheOtherParts(rank.trace, report_.diagnoses[own]);
}

void LiveCheck::CompareRanksSoFar() {
  std::vector<RankSeries> series;
  for (const auto& [number, rank] : ranks_) series.insert(series.end(), rank->series.begin(), rank->series.end());
  const auto weights_of = [this](uint32_t rank, int64_t step, bool initial) {
    return ReadWeights(ranks_.at(rank)->trace, step, initial);
  };
  CompareAllRanks(std::move(series), {weights_of, !expects_more()}, report_.diagnoses);
}

Status LiveCheck::Poll() {
  if (files_ != nullptr) STEPTAPE_TRY(files_->Refresh());
  for (auto& [number, rank] : ranks_) STEPTAPE_TRY(rank->trace.Resurvey());
  STEPTAPE_TRY(FindRanks());
  settled_.insert(settled_.end(), report_.diagnoses.begin(), report_.diagnoses.end());
  bool any_news = false;
  for (auto& [number, rank] : ranks_) {
    STEPTAPE_ASSIGN(const bool has_news, CheckNews(*rank));
    std::vector<std::string> notes;  // They are for the end.
    const bool is_running = rank->trace.attempts().back().may_be_running();
    const bool has_just_ended = std::exchange(rank->was_running, is_running) && !is_running;
    if (has_news || has_just_ended) Diagnose(*rank, notes);
    any_news |= has_news || has_just_ended;
    STEPTAPE_TRY(AddFindingsInDrafts(*rank));
  }
  if (any_news) CompareRanksSoFar();
  std::ranges::stable_sort(report_.hits, {}, &Finding::when);
  Prioritize(report_.diagnoses);
  std::erase_if(report_.diagnoses, [this](const Diagnosis& found) {
    return !announced_
                .emplace(found.symptom, found.place.tensor, found.place.attempt,
                         ComesInEpisodes(found.symptom) ? found.when : 0)
                .second;
  });
  return {};
}

bool LiveCheck::expects_more() const {
  return ranks_.empty() || std::ranges::any_of(ranks_, [](const auto& rank) {
           return rank.second->trace.attempts().back().may_be_running();
         });
}

Result<std::vector<bool>> LiveCheck::Finish() {
  std::vector<bool> evaluated(report_.rules.size());
  report_.diagnoses = settled_;
  for (auto& [number, rank] : ranks_) {
    Trace& trace = rank->trace;
    rank->check.NoteWhatTheTraceLacks();
    Diagnose(*rank, report_.notes);
    std::erase_if(report_.diagnoses, [&](const Diagnosis& found) {
      const Attempt* attempt = found.place.rank == trace.rank() ? trace.FindAttempt(found.place.attempt) : nullptr;
      return attempt != nullptr && attempt->job != trace.attempts().back().job;
    });
    // A rule has hit in the steps that were replaced while they were followed, and is not asked twice.
    if (report_.rules.empty() || !rank->saw_a_restart)
      STEPTAPE_TRY(CheckStepsOffTheLine(trace, options_, /*wholes=*/false, report_, evaluated));
    NoteHowJobEnded(trace, options_, report_);
    for (size_t rule = 0; rule < evaluated.size(); ++rule)
      evaluated[rule] = evaluated[rule] || rank->check.WasEvaluated(rule);
  }
  CompareRanksSoFar();
  ConcludeJob(report_);
  return evaluated;
}

}  // namespace steptape
