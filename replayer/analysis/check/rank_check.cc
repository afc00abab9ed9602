#include "replayer/analysis/check/rank_check.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "replayer/analysis/check/job_check.h"
#include "replayer/analysis/check/rollups.h"
#include "replayer/trace/step_phrase.h"
#include "schema/files.h"
#include "schema/limits.h"

namespace steptape {
namespace {

using Occasion = WatchEngine::Occasion;

// The default findings read this many steps one by one, and after them go by roll-ups where nothing stands out.
constexpr size_t kStepsReadInFull = 2048;
// They also read this many steps one by one after a restart, which may have changed anything.
constexpr int64_t kStepsAfterRestart = 128;

bool Is(const Rule& rule, Condition condition) { return rule.evaluator.condition() == condition; }

bool Reports(const std::vector<Event>& events, int32_t stream, int64_t task) {
  return std::ranges::any_of(events, [&](const Event& event) {
    return event.kind == EventKind::kOverflow && event.stream == stream && event.task == task;
  });
}

}  // namespace

bool JudgesWholes(const Rule& rule) {
  return rule.evaluator.condition() > Condition::kOverflow && !Is(rule, Condition::kGeneralOverflow);
}

RankCheck::RankCheck(Trace& trace, const CheckOptions& options, CheckReport& report, Scope scope)
    : trace_(trace),
      options_(options),
      report_(report),
      scope_(scope),
      timeline_(trace, PreviousValues::kAllTensors),
      seen_in_rollup_(report.rules.size()) {
  BeginAnew();
  for (size_t i = 0; i < report.rules.size(); ++i)
    timeline_.watchpoints().Set(static_cast<int>(i), WatchpointOf(report.rules[i]));
}

bool RankCheck::WasEvaluated(size_t rule) {
  return seen_in_rollup_[rule] || timeline_.watchpoints().WasEvaluated(static_cast<int>(rule));
}

void RankCheck::BeginAnew() {
  if (report_.rules.empty()) diagnoser_.emplace(trace_);
}

void RankCheck::CheckEvicted() {
  CountSteps(CheckEvictedSteps(trace_, options_.steps, report_, seen_in_rollup_), /*rolled_up=*/true);
}

// The ranks of a live check share one report.
void RankCheck::CountSteps(uint64_t count, bool rolled_up) {
  steps_checked_ += count;
  steps_rolled_up_ += rolled_up ? count : 0;
  report_.steps_checked = std::max(report_.steps_checked, steps_checked_);
  report_.steps_rolled_up = std::max(report_.steps_rolled_up, steps_rolled_up_);
}

Status RankCheck::CheckSteps(std::vector<int64_t> steps) {
  const auto unwanted = [this](int64_t step) { return !options_.steps.Contains(step); };
  if (!unwanted(kInitialStep) && !steps.empty() && steps[0] == trace_.steps()[0] && unwanted(steps[0]))
    CheckStateBefore(steps[0]);
  std::erase_if(steps, unwanted);
  if (diagnoser_) return CheckAsFindersChoose(steps);
  const std::vector<bool> cleared = ClearByRollUps(steps);
  for (size_t i = 0; i < steps.size(); ++i) STEPTAPE_TRY(Visit(steps, i, cleared[i]));
  // Roll-ups do not show what was thinned out.
  if (!cleared.empty() && cleared.back()) {
    trace_.ForEachEvent([this](int64_t step, const Event& event) {
      if (event.kind == EventKind::kThinned && options_.steps.Contains(step)) NoteThinning(event.name);
    });
  }
  return {};
}

void RankCheck::NoteThinning(const Step& step) {
  for (const auto& [pass, calls] : ThinnedCallsOf(step)) NoteThinning(pass);
}

void RankCheck::NoteThinning(const std::string& pass) {
  std::string note = fmt::format("The later calls of each '{}' pass were checked for NaN and Inf only.", pass);
  if (std::ranges::count(report_.notes, note) == 0) report_.notes.push_back(std::move(note));
}

std::vector<RankSeries> RankCheck::Diagnose(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes) const {
  if (!diagnoser_) return {};
  Conclusions found = diagnoser_->Conclude();
  std::ranges::move(found.diagnoses, std::back_inserter(diagnoses));
  for (std::string& note : found.notes) {
    if (std::ranges::count(notes, note) == 0) notes.push_back(std::move(note));
  }
  return std::move(found.series);
}

void RankCheck::NoteWhatTheTraceLacks() {
  const auto asked_about = [this](int64_t step) { return options_.steps.Contains(step); };
  for (const Gap& gap : trace_.gaps()) {
    const Attempt* attempt = trace_.FindAttempt(gap.attempt);
    if (!gap.holds_steps || (attempt != nullptr && attempt->job != trace_.attempts().back().job)) continue;
    const auto step = std::ranges::find_if(gap.steps, asked_about);
    if (gap.steps.empty()) NoteDamage(std::nullopt, gap.Describe());
    if (step != gap.steps.end()) NoteDamage(*step, gap.Describe());
  }
  const std::vector<int64_t>& steps = trace_.steps();
  if (steps.empty() || !ShowsNewestJob(trace_)) {
    NoteDamage(std::nullopt, "the trace has no complete step");
  } else if (!options_.steps.is_all()) {
    const std::string missing = options_.steps.MissingFrom(trace_.StepsWithInitial(), trace_.evicted());
    if (!missing.empty()) NoteDamage(std::nullopt, "the trace lacks " + NameSteps(missing));
  } else if (const std::string holes =
                 StepSet::Between(steps.front(), steps.back()).MissingFrom(steps, trace_.evicted());
             !holes.empty()) {
    // The recorder was most likely told to leave them out, so they are worth a word and no more.
    Note(std::nullopt, "", std::nullopt, "the trace lacks " + NameSteps(holes));
  }
  NoteLostFilesAndTriggers();
}

void RankCheck::NoteLostFilesAndTriggers() {
  const auto counts = [this](int64_t step, uint32_t attempt) { return trace_.AttemptOf(step) <= attempt; };
  const uint32_t job = trace_.attempts().back().job;
  for (const Attempt& attempt : trace_.attempts()) {
    if (attempt.lost_in_recovery && options_.steps.is_all() && attempt.job == job) {
      NoteDamage(std::nullopt,
                 fmt::format("files of attempt {} were lost before this trace was recovered", attempt.number));
    }
  }
  for (const Pin& pin : trace_.pins()) {
    const Attempt* attempt = trace_.FindAttempt(pin.attempt);
    if (!options_.steps.Contains(pin.step) || attempt->job != job) continue;
    report_.triggers.push_back({trace_.rank(), pin});
    if (!pin.tensor.empty() && attempt->state == RunState::kDied && counts(pin.step, pin.attempt) &&
        (attempt->steps.empty() || attempt->steps.back() < pin.step)) {
      NoteDamage(pin.step, fmt::format("trigger '{}' fired in {}, but the run died before the step was written",
                                       pin.reason, pin.tensor));
    }
  }
}

Status RankCheck::CheckLateEvents(int64_t number, const std::vector<Event>& events) {
  const Result<std::shared_ptr<const Step>> step = trace_.Load(number);
  if (!step.ok() || !options_.steps.Contains(number)) return {};
  now_ = number;
  if (diagnoser_) {
    const auto is_bad = [](const Event& event) {
      return event.kind == EventKind::kOverflow || !std::isfinite(event.value);
    };
    if (std::ranges::any_of(events, is_bad)) diagnoser_->AddAgain(*step);
    for (const std::string& loss : LossesOf(**step)) NoteDamage(number, loss);
    return {};
  }
  STEPTAPE_ASSIGN(std::vector<Hit> hits, timeline_.RunWholeStep(number));
  const uint32_t first_new_row = (*step)->layout->rows() - std::ranges::count(events, EventKind::kScalar, &Event::kind);
  std::erase_if(hits, [&](const Hit& hit) {
    return Is(report_.rules[hit.watchpoint], Condition::kOverflow)
               ? !Reports(events, hit.tensor.node().stream, hit.tensor.node().task)
               : hit.tensor.entry().first_row < first_new_row;
  });
  Collect(**step, hits, &events);
  return {};
}

void RankCheck::CheckStateBefore(int64_t first_step) {
  const Result<std::shared_ptr<const Step>> first = trace_.Load(first_step);
  if (!first.ok()) return;  // Checking the step itself reports that.
  now_ = first_step;
  const std::shared_ptr<const Step> initial = trace_.LoadInitialOf(**first);
  for (size_t rule = 0; rule < report_.rules.size(); ++rule) {
    if (Is(report_.rules[rule], Condition::kInitialization) && scope_ != Scope::kWholes)
      NoteParametersWithoutInitialValue(rule, **first, initial.get());
  }
  if (initial == nullptr) return;
  if (diagnoser_) return AddToDiagnoser(initial);

  std::vector<Hit> hits;
  timeline_.watchpoints().Evaluate(initial, initial->layout->entries(), Occasion::kInitial, hits);
  // A debugger evaluates nothing else here, and the user's rules give the same hits as it does, unless they ask for
  // more.
  if (!options_.steps.is_all() && options_.steps.Contains(kInitialStep)) {
    timeline_.watchpoints().Evaluate(initial, initial->layout->entries(), Occasion::kRecheck, hits);
    std::erase_if(
        hits, [&](const Hit& hit) { return NeedsPreviousValue(report_.rules[hit.watchpoint].evaluator.condition()); });
  }
  Collect(*initial, hits);
}

void RankCheck::NoteParametersWithoutInitialValue(size_t rule, const Step& first, const Step* initial) {
  for (const Entry& entry : first.layout->held()) {
    const Node& node = *entry.node;
    if (!report_.rules[rule].selector.Matches(node.name, 0, node.kind) ||
        (initial != nullptr && !initial->layout->Calls(node.name).empty()))
      continue;
    NoteUndecided(rule, node.name, kInitialStep, "its value before the first step was not recorded");
  }
}

Status RankCheck::CheckStep(int64_t number) {
  now_ = number;
  Status status = Evaluate(number);
  if (status.ok() || (status.error().code != ErrorCode::kDamaged && status.error().code != ErrorCode::kNotRecorded))
    return status;
  NoteDamage(number, status.error().code == ErrorCode::kDamaged ? status.error().message
                                                                : "its file was removed during the check");
  return {};
}

Status RankCheck::Evaluate(int64_t number) {
  if (diagnoser_) {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace_.Load(number));
    AddToDiagnoser(step);
  } else {
    STEPTAPE_ASSIGN(const std::vector<Hit> hits, timeline_.RunWholeStep(number));
    Collect(*timeline_.step(), hits);
  }
  return {};
}

void RankCheck::AddToDiagnoser(const std::shared_ptr<const Step>& step) {
  diagnoser_->Add(step, now_);
  NoteThinning(*step);
  for (const std::string& loss : LossesOf(*step)) NoteDamage(step->number, loss);
  if (step->tensors.skip_reasons.empty()) return;
  for (const Entry& entry : step->layout->entries()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const Tensor tensor(*step, entry, slot);
      if (tensor.summary() != nullptr || tensor.WasSkippedAs(Skip::kUndefined)) continue;
      const bool in_flight = !step->tensors.collectives.empty() && tensor.WasSkippedAs(Skip::kInFlight);
      if (!in_flight) Note(std::nullopt, tensor.name(), step->number, tensor.WhyNotRecorded());
    }
  }
}

void RankCheck::Collect(const Step& step, const std::vector<Hit>& hits, const std::vector<Event>* only_of) {
  NoteThinning(step);
  for (const Hit& hit : hits) {
    const auto rule = static_cast<size_t>(hit.watchpoint);
    if (!IsInScope(report_.rules[rule], hit.tensor)) continue;
    if (hit.verdict.error_code != kErrorNotRecorded) {
      AddFinding(
          {rule, listed_ < options_.max_hits ? hit.tensor.place() : Place(), hit.tensor.row().summary, hit.verdict});
    } else if (hit.why_not_recorded != step.incomplete &&  // That is reported once, for the whole step.
               !hit.tensor.WasSkippedAs(Skip::kUndefined)) {
      NoteUndecided(rule, hit.tensor.name(), step.number, hit.why_not_recorded);
    }
  }
  for (const std::string& loss : LossesOf(step)) NoteDamage(step.number, loss);
  for (size_t rule = 0; rule < report_.rules.size() && scope_ != Scope::kWholes; ++rule) {
    if (Is(report_.rules[rule], Condition::kOverflow)) CollectUnclaimedOverflows(rule, step, only_of);
  }
}

// A report that no tensor stands for is still an overflow: its op has no outputs, or was not recorded.
void RankCheck::CollectUnclaimedOverflows(size_t rule, const Step& step, const std::vector<Event>* only_of) {
  const auto is_old = [&](int32_t stream, int64_t task) {
    return only_of != nullptr && !Reports(*only_of, stream, task);
  };
  const Selector& selector = report_.rules[rule].selector;
  for (const uint32_t position : step.overflowed) {
    const Entry& op = step.layout->entries()[position];
    if (op.node->outputs > 0 || is_old(op.node->stream, op.node->task) ||
        !selector.Matches(op.node->name, 0, op.node->kind))
      continue;
    AddFinding({rule, Tensor(step, op, 0).place(), {}, {.hit = true}});
  }
  for (const Event& report : step.unmatched_overflows) {
    if (is_old(report.stream, report.task)) continue;
    if (selector.text() != "*") {
      NoteUndecided(rule, UnrecordedOpName(report), step.number, "it overflowed, and may be one that the rule watches");
      continue;
    }
    AddFinding({rule, PlaceIn(step, UnrecordedOpName(report)), {}, {.hit = true}});
  }
}

bool RankCheck::IsInScope(const Rule& rule, const Tensor& tensor) const {
  if (scope_ == Scope::kWholes)
    return JudgesWholes(rule) && tensor.is_whole() && tensor.placement()->ranks()[0] == trace_.rank();
  return scope_ == Scope::kAll || !tensor.is_part() || !JudgesWholes(rule);
}

void RankCheck::AddFinding(Finding finding) {
  ++report_.hit_counts[finding.rule];
  finding.when = now_;
  if (listed_++ < options_.max_hits) report_.hits.push_back(std::move(finding));
}

void RankCheck::NoteDamage(std::optional<int64_t> step, const std::string& reason) {
  Note(std::nullopt, "", step, reason);
  report_.incomplete = true;
}

void RankCheck::NoteUndecided(size_t rule, const std::string& tensor, int64_t step, const std::string& reason) {
  Note(rule, tensor, step, reason);
  report_.incomplete = true;
}

void RankCheck::Note(std::optional<size_t> rule, const std::string& tensor, std::optional<int64_t> step,
                     const std::string& reason) {
  const auto [entry, added] = noted_.try_emplace({rule, rule ? tensor : reason}, report_.not_recorded.size(), step);
  auto& [index, last_step] = entry->second;
  if (added) report_.not_recorded.push_back({rule, tensor, trace_.rank(), step, 0, reason});
  if (step && (added || last_step != step)) ++report_.not_recorded[index].steps;
  last_step = step;
}

Status RankCheck::Visit(const std::vector<int64_t>& steps, size_t index, bool is_cleared) {
  if (options_.progress) options_.progress(index, steps.size());
  if (trace_.BeginsAttempt(steps[index])) CheckStateBefore(steps[index]);
  CountSteps(1, is_cleared);
  return is_cleared ? Status() : CheckStep(steps[index]);
}

Status RankCheck::CheckAsFindersChoose(const std::vector<int64_t>& steps) {
  size_t next = 0;
  Status status;
  const auto read_until = [&](size_t end) {
    for (; next < end && status.ok(); ++next) status = Visit(steps, next, /*is_cleared=*/false);
  };
  const auto wanted = [&](int64_t first, int64_t last) {
    return status.ok() && last - first < kFineRollUpSpan && first >= steps[kStepsReadInFull] && first <= steps.back();
  };
  const auto skim = [&](const RollUp& rollup, const std::vector<int64_t>& covered) {
    if (covered.size() != rollup.steps.size() || covered.empty()) return;
    const auto first = static_cast<size_t>(std::ranges::lower_bound(steps, covered.front()) - steps.begin());
    const std::span<const int64_t> own =
        std::span(steps).subspan(first, std::min(covered.size(), steps.size() - first));
    const bool follows_restart =
        trace_.AttemptOf(covered.front() - kStepsAfterRestart) != trace_.AttemptOf(covered.front());
    if (first < next || !std::ranges::equal(own, covered) || follows_restart) return;
    read_until(first);
    const std::vector<int64_t> chosen = diagnoser_->Skim(rollup);
    for (bool was_read = true; next < first + own.size() && status.ok(); ++next) {
      was_read = (was_read && diagnoser_->NeedsNextStep()) || std::ranges::binary_search(chosen, steps[next]);
      status = Visit(steps, next, !was_read);
    }
  };
  if (options_.use_rollups && steps.size() > kStepsReadInFull) trace_.ForEachRollUp(wanted, skim);
  read_until(steps.size());
  return status;
}

std::vector<bool> RankCheck::ClearByRollUps(const std::vector<int64_t>& steps) {
  std::vector<bool> cleared(steps.size());
  if (!options_.use_rollups || steps.empty()) return cleared;
  const auto index_from = [&](int64_t step) -> size_t { return std::ranges::lower_bound(steps, step) - steps.begin(); };
  const auto wanted = [&](int64_t first, int64_t last) {
    for (size_t i = index_from(first); i < steps.size() && steps[i] <= last; ++i) {
      if (!cleared[i]) return true;
    }
    return false;
  };
  trace_.ForEachRollUp(wanted, [&](const RollUp& rollup, const std::vector<int64_t>& covered) {
    // Its rows speak for the steps asked about only if it covers no others.
    const bool all_asked_about =
        std::ranges::all_of(covered, [&](int64_t step) { return options_.steps.Contains(step); });
    const auto clears = [&](const Rule& rule) { return Clears(rollup, rule, rollup.steps.back()); };
    if (covered.size() != rollup.steps.size() || !all_asked_about || !std::ranges::all_of(report_.rules, clears))
      return;
    for (const int64_t step : covered) {
      if (const size_t i = index_from(step); i < steps.size() && steps[i] == step) cleared[i] = true;
    }
    for (size_t i = 0; i < report_.rules.size(); ++i) {
      const Rule& rule = report_.rules[i];
      if (seen_in_rollup_[i] || Is(rule, Condition::kInitialization)) continue;
      seen_in_rollup_[i] = WatchesAnyRow(rule, rollup);
    }
  });
  return cleared;
}

}  // namespace steptape
