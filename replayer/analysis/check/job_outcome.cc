#include "replayer/analysis/check/job_outcome.h"

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/check/check_tasks.h"
#include "replayer/analysis/findings/exception.h"
#include "replayer/analysis/findings/non_finite.h"
#include "replayer/analysis/findings/ranking.h"
#include "replayer/trace/source_phrase.h"
#include "replayer/trace/step_phrase.h"
#include "schema/limits.h"

namespace steptape {
namespace {

void NoteUnchecked(uint32_t rank, std::optional<int64_t> step, std::string reason, CheckReport& report) {
  report.not_recorded.push_back({std::nullopt, "", rank, step, step ? 1U : 0U, std::move(reason)});
  report.incomplete = true;
}

bool HasStep(const Attempt& attempt, int64_t step) {
  return std::ranges::binary_search(attempt.steps, step) ||
         std::ranges::any_of(attempt.evicted, [&](const StepRange& range) { return range.Contains(step); });
}

// What the attempt's end, or its disk, kept from the trace.
void NoteWhatAttemptLost(const Attempt& attempt, const AttemptOutcome& outcome, const StepSet& wanted,
                         CheckReport& report) {
  const std::string of_attempt = outcome.is_latest ? "" : fmt::format(" of attempt {}", attempt.number);
  if (!attempt.write_error.empty()) {
    NoteUnchecked(outcome.rank, std::nullopt,
                  fmt::format("the last steps{} could not be written: {}", of_attempt, attempt.write_error), report);
  }
  if (attempt.unjudged_steps > 0 && !attempt.evicted.empty() && wanted.is_all()) {
    NoteUnchecked(outcome.rank, std::nullopt,
                  fmt::format("{}{} went unchecked, because the disk was too slow",
                              Counted(attempt.unjudged_steps, "step"), of_attempt),
                  report);
  }
  if (const std::optional<Cell>& op = attempt.unjudged;
      op && !attempt.finished() && outcome.outcome != Outcome::kRunning && !HasStep(attempt, op->step) &&
      attempt.drafts.empty() && wanted.Contains(op->step)) {
    NoteUnchecked(outcome.rank, op->step,
                  fmt::format("{}{}{} gave a NaN or Inf, and the run stopped before its step was written", op->name,
                              of_attempt, ShortSource(" at ", op->source)),
                  report);
  }
  if (outcome.outcome == Outcome::kExited && !outcome.restarted && wanted.is_all()) {
    NoteUnchecked(outcome.rank, std::nullopt,
                  fmt::format("the cause of the exit with {}{}", outcome.ending->message, of_attempt), report);
  }
  if (outcome.restarted || (outcome.outcome != Outcome::kDied && outcome.outcome != Outcome::kStalled)) return;

  if (const std::optional<StepRange> unwritten = attempt.Unwritten();
      unwritten && wanted.ContainsAnyOf(unwritten->first, unwritten->last)) {
    NoteUnchecked(outcome.rank, std::nullopt,
                  NameSteps(FormatRanges({&*unwritten, 1}), "had ended, but was", "had ended, but were") +
                      " not written yet when the run died",
                  report);
  }
  const size_t noted = report.not_recorded.size();
  const bool was_incomplete = report.incomplete;
  const std::string_view how = outcome.outcome == Outcome::kDied ? "died" : "has stalled";
  const std::string who = outcome.is_latest ? "the run" : fmt::format("attempt {}", attempt.number);
  const std::optional<Cell>& last = outcome.position;
  if (last && last->mark != Mark::kStepEnded && last->step != kInitialStep) {
    if (wanted.Contains(last->step))
      NoteUnchecked(outcome.rank, last->step, fmt::format("{} {} before this step was complete", who, how), report);
  } else if (wanted.ContainsAnyOf(attempt.LastWritten() + 1, kMaxStep)) {
    NoteUnchecked(outcome.rank, std::nullopt,
                  attempt.info
                      ? fmt::format("{} {} before step {}", who, how, (last ? last->step : attempt.LastWritten()) + 1)
                      : who + " wrote nothing. Its disk may have been full",
                  report);
  }
  if (outcome.outcome != Outcome::kStalled || report.not_recorded.size() == noted) return;
  report.not_recorded.back().of_stall = true;  // It counts once all ranks are known to stand still.
  report.incomplete = was_incomplete;
}

// The recorder has judged steps that the trace has lost since, or could not write.
void AddPinnedFindings(Trace& trace, const Attempt& attempt, const StepSet& wanted, CheckReport& report) {
  for (const Pin& pin : trace.pinned_findings()) {
    if (pin.attempt != attempt.number || !wanted.Contains(pin.step)) continue;
    const std::shared_ptr<const Step> step = trace.LoadOfAttempt(pin.attempt, pin.step);
    if (step != nullptr && step->incomplete.empty()) continue;
    // What a roll-up suggests of that step, or what a part of it shows, says no more.
    std::erase_if(report.diagnoses, [&](const Diagnosis& found) {
      return IsNonFinite(found.symptom) && found.place.rank == trace.rank() && found.place.attempt == pin.attempt &&
             found.when == pin.step && step == nullptr;
    });
    Diagnosis& found = report.diagnoses.emplace_back(
        Diagnosis{NonFiniteSymptom(pin.reason),
                  {pin.step, pin.attempt, trace.rank(), pin.tensor, 0, pin.op_type, "", pin.phase, pin.source},
                  "The recorder found it. The step itself is not in the trace: the disk or the budget had no room, or "
                  "its file is lost."});
    found.harmful = pin.harmful;
  }
}

void NoteEarlierJobs(const Trace& trace, CheckReport& report) {
  std::set<uint32_t> jobs;
  std::optional<uint32_t> latest;
  for (const Attempt& attempt : trace.attempts()) {
    if (attempt.job == trace.attempts().back().job) continue;
    jobs.insert(attempt.job);
    latest = attempt.number;
  }
  if (jobs.size() > report.earlier_jobs.count) report.earlier_jobs = {jobs.size(), latest};
}

}  // namespace

std::vector<AttemptOutcome> OutcomesOfNewestJob(const Trace& trace) {
  const std::vector<const Attempt*> job = trace.NewestJob();
  const std::vector<uint32_t> rounds = RoundsOf(job);
  std::vector<AttemptOutcome> outcomes(job.size());
  for (size_t i = job.size(); i-- > 0;) {
    AttemptOutcome& one = outcomes[i] = OutcomeOf(*job[i]);
    one.rank = trace.rank();
    one.round = rounds[i];
    one.is_latest = i + 1 == job.size();
    // An attempt without steps may only have tried its model out, before the next one resumed.
    one.restarted =
        !one.is_latest && (job[i + 1]->continues || (outcomes[i + 1].restarted && job[i + 1]->steps.size() <= 1));
  }
  return outcomes;
}

void NoteHowJobEnded(Trace& trace, const CheckOptions& options, CheckReport& report) {
  std::map<uint32_t, uint32_t> rounds;
  for (const AttemptOutcome& outcome : OutcomesOfNewestJob(trace)) {
    const Attempt& attempt = *trace.FindAttempt(outcome.attempt);
    rounds[attempt.number] = outcome.round;
    NoteWhatAttemptLost(attempt, outcome, options.steps, report);
    if (report.rules.empty()) AddPinnedFindings(trace, attempt, options.steps, report);
    if (report.rules.empty() && outcome.outcome == Outcome::kException && options.steps.Contains(attempt.ending->step))
      report.diagnoses.push_back(DiagnoseException(trace, attempt));
    report.outcomes.push_back(outcome);
  }
  for (Diagnosis& found : report.diagnoses) {
    if (found.place.rank == trace.rank()) found.round = rounds[found.place.attempt];
  }
  NoteEarlierJobs(trace, report);
  constexpr std::string_view kUnrecorded =
      "a later `steptape record` has recorded nothing so far. This verdict is on the job before it";
  if (trace.HasUnrecordedCommand()) NoteUnchecked(kAllRanks, std::nullopt, std::string(kUnrecorded), report);
}

void ConcludeJob(CheckReport& report) {
  for (const AttemptOutcome& outcome : report.outcomes) {
    if (!FollowsFromAnother(outcome, report.outcomes)) continue;
    std::erase_if(report.diagnoses, [&](const Diagnosis& found) {
      return found.symptom == Symptom::kException && found.place.rank == outcome.rank &&
             found.place.attempt == outcome.attempt;
    });
  }
  Prioritize(report.diagnoses);
  report.ending = SummarizeEndings(report.outcomes, report.ranks.size() > 1);
  if (report.ending.outcome == Outcome::kRunning) {  // A rank that seemed to have stalled only waits for another.
    std::erase_if(report.not_recorded, [](const NotRecorded& missing) { return missing.of_stall; });
  }
  report.incomplete |= std::ranges::any_of(report.not_recorded, &NotRecorded::of_stall);
}

Result<JobEnding> ReadJobEnding(const std::string& path, const TraceOptions& options) {
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options));
  std::vector<AttemptOutcome> all;
  STEPTAPE_TRY(pool.Map(pool.ranks(), ReadOutcomes(), [&](uint32_t, Result<std::vector<AttemptOutcome>> own) {
    if (own.ok()) std::ranges::move(*own, std::back_inserter(all));
    return true;
  }));
  return SummarizeEndings(std::move(all), pool.ranks().size() > 1);
}

}  // namespace steptape
