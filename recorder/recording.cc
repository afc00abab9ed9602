#include "recorder/recording.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/step_set.h"
#include "recorder/environment.h"
#include "schema/limits.h"

namespace steptape {
namespace {

// Names that never repeat would grow the node table without end, so a full one is left to the steps that use it.
constexpr size_t kNodeTableSlack = 1 << 16;

}  // namespace

Error Recording::Stalled(std::string_view dropped) {
  return MakeError(ErrorCode::kIo,
                   "the disk is too slow, so {} are being dropped. To wait for it instead, raise max_stall", dropped);
}

Error Recording::BadName(std::string_view name) {
  return Invalid("'{:.60}' is not recorded: a name takes 1 to {} bytes", name, kMaxNameBytes);
}

Error Recording::Full(int64_t step, uint64_t limit, std::string_view things) {
  return Invalid("step {} has more than {} {}, and the rest are not recorded. Is it ever ended?", FormatStep(step),
                 limit, things);
}

Recording::Recording(const RecorderOptions& options, CapturePolicy policy, std::unique_ptr<TraceWriter> writer)
    : policy_(std::move(policy)),
      parallel_for_(options.parallel_for),
      on_trigger_(options.on_trigger),
      budget_(options.budget_bytes),
      shadows_(options.shadow_bytes),
      placer_(writer->rank()),
      warned_undecided_(policy_.rules().size()),
      cooldown_(options.trigger_cooldown),
      next_number_(options.start_step),
      writer_(std::move(writer), options) {
  Open(kInitialStep, kNoStep, {});
  drafts().SetSource([this](int64_t step_with_finding) { return MakeDrafts(step_with_finding); });
}

Recording::Slot* Recording::CurrentSlot() {
  Slot* newest = nullptr;
  for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
    if (slot->ending) continue;
    if (slots_.size() == 1 || slot->thread == std::this_thread::get_id()) return &*slot;
    if (newest == nullptr) newest = &*slot;
  }
  return newest;
}

Recording::Slot* Recording::SlotOf(int64_t number) {
  const auto slot = std::ranges::find(slots_, number, &Slot::number);
  return slot == slots_.end() || slot->ending ? nullptr : &*slot;
}

void Recording::UpdateActive() {
  // Between steps it stays active, to take late events and to notice misplaced calls.
  const bool wanted =
      slots_.empty() || std::ranges::any_of(slots_, [](const Slot& slot) { return slot.step.has_value(); });
  active_.store(wanted && !closed_ && !paused_, std::memory_order_relaxed);
}

void Recording::Open(int64_t number, int64_t previous, StepOptions options) {
  Slot slot = {.number = number, .thread = std::this_thread::get_id(), .keeps_values = policy_.KeepsValuesIn(number)};
  if (!paused_ && !writer_.writer().stopped() && (number == kInitialStep || policy_.Records(number))) {
    if (nodes_ == nullptr || nodes_->size() > 4 * last_size_.nodes + kNodeTableSlack) {
      nodes_ = std::make_shared<NodeTable>(policy_);
    }
    const auto [begin_ns, end_ns] = options.times_ns.value_or(std::pair(NowNs(), int64_t{0}));
    slot.step.emplace(number, StepFacts{previous, begin_ns, end_ns, false, std::move(options.tags)}, nodes_,
                      last_size_);
    slot.triggered.wants_parameters = writer_.writer().TakeSnapshotNotice();
  }
  if (number != kInitialStep) journal().Note({.mark = Mark::kStepBegan, .step = number});
  slots_.push_back(std::move(slot));
  UpdateActive();
}

std::pair<int64_t, bool> Recording::BeginStep(StepOptions options) {
  Lock lock(mutex_);
  if (closed_) return {kInitialStep, false};
  const int64_t earliest = last_begun_ + 1;
  const std::optional<int64_t> wanted = options.number;
  const bool in_order = !wanted || (*wanted >= earliest && *wanted <= kMaxStep);
  const int64_t number = in_order ? wanted.value_or(next_number_) : next_number_;
  const bool first = last_begun_ == kInitialStep;
  Open(number, first ? kInitialStep : number - 1, std::move(options));
  const bool recorded = slots_.back().step.has_value();
  last_begun_ = number;
  next_number_ = number + 1;
  if (first) End(slots_.begin(), /*interrupted=*/false, lock);
  lock.unlock();
  if (!in_order) {
    faults().Report(
        "number", Invalid("a step cannot be numbered {}: numbers rise, from {} on. It is recorded as step {}", *wanted,
                          earliest, number));
  }
  return {number, recorded};
}

void Recording::EndStep(int64_t number, bool interrupted) {
  Lock lock(mutex_);
  const auto slot = std::ranges::find(slots_, number, &Slot::number);
  if (slot == slots_.end() || slot->ending || number == kInitialStep) return;
  interrupted_at_ = interrupted ? journal().Latest() : std::nullopt;
  // On an accelerator a step is ended inside the next, which is where the thread really is.
  if (CurrentSlot() == &*slot) journal().Note({.mark = Mark::kStepEnded, .step = number});
  End(slot, interrupted, lock);
}

void Recording::End(std::list<Slot>::iterator slot, bool interrupted, Lock& lock) {
  slot->ending = true;
  last_ended_ = slot->step ? std::optional(slot->number) : std::nullopt;
  late_events_ = 0;
  slot_changed_.wait(lock, [&] { return slot->users == 0; });
  std::exception_ptr failure;
  Triggers fired;
  try {
    if (slot->step) CloseTriggers(*slot, fired, lock);
    if (slot->step) Submit(*slot, interrupted, lock);
  } catch (...) {  // The slot must go all the same: Close waits for it.
    failure = std::current_exception();
    if (!lock.owns_lock()) lock.lock();
  }
  slots_.erase(slot);
  UpdateActive();
  slot_changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
  if (fired.empty()) return;
  lock.unlock();
  Announce(fired);
  lock.lock();
}

void Recording::Submit(Slot& slot, bool interrupted, Lock& lock) {
  last_size_ = slot.step->size();
  Job job = slot.step->Finish(interrupted);
  CapturedStep& step = *std::get<std::unique_ptr<CapturedStep>>(job);
  if (slot.number == kInitialStep && step.nodes.empty() && step.events.empty()) return;
  const uint64_t dropped_before = std::exchange(unreported_steps_dropped_, 0);
  if (dropped_before > 0) step.events.push_back(LossEvent(kLostSteps, dropped_before, kDiskTooSlow));
  step.newest_step = last_begun_;
  for (const Slot& other : slots_) {
    if (&other != &slot) step.other_open_steps.push_back(other.number);
  }
  if (closed_) {  // The last steps matter most, and Close waits for the disk anyway.
    last_queued_ = slot.number;
    return writer_.queue().PushAnyway(std::move(job));
  }
  const bool first_step = slot.number != kInitialStep && !std::exchange(checked_patterns_, true);
  lock.unlock();
  if (first_step) {
    for (const std::string& warning : policy_.WarnOfIdlePatterns(step)) faults().Warn(warning);
  }
  const bool whole = writer_.queue().Push(job, Priority::kSummaries);
  if (!whole) ShedSummaries(step);
  const bool queued = whole || writer_.queue().Push(job, Priority::kOrder);
  if (!whole)
    faults().Report(queued ? "stall.summaries" : "stall.steps", Stalled(queued ? "summaries" : "whole steps"));
  lock.lock();
  if (queued) {
    last_queued_ = slot.number;
    stats_.summaries_dropped += whole ? 0 : 1;
  } else {
    last_ended_.reset();
    ++stats_.steps_dropped;
    unreported_steps_dropped_ += dropped_before + 1;
  }
}

void Recording::NotePosition(const OpStart& op, bool ended) {
  const std::lock_guard lock(mutex_);
  const Slot* slot = CurrentSlot();
  if (slot == nullptr || !slot->step) return;
  journal().Note({0, ended ? Mark::kOpFinished : Mark::kOpBegan, slot->number, slot->step->op_count(), op.phase,
                  op.name, op.type, op.source});
}

void Recording::BeginCollective(const OpStart& op, const Collective& collective) {
  const std::lock_guard lock(mutex_);
  if (!closed_) NoteCollective(op, collective, last_begun_);
}

void Recording::NoteCollective(const OpStart& op, const Collective& collective, int64_t step) {
  const std::string name = fmt::format("{} {}", collective.ranks, collective.group);
  journal().NoteCollective({0, Mark::kCollective, step, std::clamp<int64_t>(collective.sequence, 0, kMaxStep), op.phase,
                            name, op.type, op.source});
}

void Recording::RecordEvent(Event event, std::optional<int64_t> step) {
  if (event.kind == EventKind::kScalar && (event.name.empty() || event.name.size() > kMaxNameBytes)) {
    return Lose("name", BadName(event.name));
  }
  Lock lock(mutex_);
  if (step && (*step < 0 || *step > last_begun_)) {
    lock.unlock();
    return Lose("future", Invalid("a report names step {}, which has not begun, and is not recorded", *step));
  }
  Slot* slot = step ? SlotOf(*step) : CurrentSlot();
  const std::optional<int64_t> number = slot != nullptr ? slot->number : step ? step : last_ended_;
  if (!number || closed_ || (slot != nullptr && !slot->step)) return;
  Triggers fired;
  if (event.kind == EventKind::kScalar) WatchScalar(slot, *number, event, fired, lock);
  if (event.kind == EventKind::kOverflow) WatchOverflow(slot, *number, event, fired, lock);
  const bool is_bad = event.kind == EventKind::kOverflow || !std::isfinite(event.value);
  if (slot != nullptr && is_bad) slot->draft.NoteEvent();
  const bool fits = slot != nullptr ? slot->step->Add(std::move(event)) : AddLateEvent(std::move(event), *number, lock);
  lock.unlock();
  if (!fits) Lose("limit", Full(*number, kMaxEventsPerStep, "events"));
  Announce(fired);
}

bool Recording::AddLateEvent(Event event, int64_t step, Lock& lock) {
  if (++late_events_ > kMaxEventsPerStep) return false;
  Job job = LateEvent{step, std::move(event)};
  lock.unlock();
  if (!writer_.queue().Push(job, Priority::kSummaries)) Lose("stall.events", Stalled("events"));
  lock.lock();
  return true;
}

void Recording::Lose(std::string_view fault_kind, const Error& error) {
  faults().Report(fault_kind, error);
  const std::lock_guard lock(mutex_);
  if (Slot* slot = CurrentSlot()) {
    if (slot->step) slot->step->NoteLostRecord(error.message);
  } else if (last_ended_ && last_ended_ != last_marked_lossy_) {  // At most one small job for each queued step.
    last_marked_lossy_ = last_ended_;
    writer_.queue().PushAnyway(LateEvent{*last_ended_, LossEvent(kLostRecords, 1, error.message)});
  }
}

void Recording::SetPaused(bool paused) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    const bool cut_into = paused && !paused_ && slot.step && !slot.ending && slot.number != kInitialStep;
    if (cut_into) slot.step->NoteLostRecord("recording was paused during it");
  }
  paused_ = paused;
  UpdateActive();
}

void Recording::Close() {
  Lock lock(mutex_);
  closed_ = true;
  UpdateActive();
  while (!slots_.empty()) {
    if (slots_.front().ending) {
      slot_changed_.wait(lock);
    } else {
      End(slots_.begin(), /*interrupted=*/false, lock);
    }
  }
  if (const uint64_t dropped = std::exchange(unreported_steps_dropped_, 0); dropped > 0) {
    writer_.queue().PushAnyway(LateEvent{last_queued_, LossEvent(kLostSteps, dropped, kDiskTooSlow)});
  }
  lock.unlock();
  writer_.Stop();
}

RecorderStats Recording::stats() const {
  RecorderStats all = writer_.writer().stats();
  const std::lock_guard lock(mutex_);
  all.steps_dropped += stats_.steps_dropped;
  all.values_dropped += stats_.values_dropped;
  all.summaries_dropped += stats_.summaries_dropped;
  all.triggers += stats_.triggers;
  return all;
}

}  // namespace steptape
