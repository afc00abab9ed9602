#include "recorder/steps/step_book.h"

#include <algorithm>

#include "recorder/base/complaints.h"
#include "recorder/base/environment.h"

namespace steptape {
namespace {

// Names that never repeat would grow the node table without end, so a full one is left to the steps that use it.
constexpr size_t kNodeTableSlack = 1 << 16;

}  // namespace

StepBook::StepBook(const CapturePolicy& policy, WriterThread& writer)
    : policy_(policy), writer_(writer), registry_(std::make_shared<NodeRegistry>(policy)) {
  Open(kInitialStep, kNoStep, {});
}

Slot* StepBook::Current() {
  Slot* newest = nullptr;
  for (auto slot = slots_.rbegin(); slot != slots_.rend(); ++slot) {
    if (slot->stage != Slot::Stage::kOpen) continue;
    if (slots_.size() == 1 || slot->thread == std::this_thread::get_id()) return &*slot;
    if (newest == nullptr) newest = &*slot;
  }
  return newest;
}

Slot* StepBook::Find(int64_t number) {
  const auto slot = std::ranges::find(slots_, number, &Slot::number);
  return slot == slots_.end() || slot->stage == Slot::Stage::kSealed ? nullptr : &*slot;
}

void StepBook::UpdateActive() {
  bool any_open = false, any_recorded = false;
  for (const Slot& slot : slots_) {
    any_open |= slot.stage == Slot::Stage::kOpen;
    any_recorded |= slot.stage == Slot::Stage::kOpen && slot.step;
  }
  // Between steps it stays active, to take late events and to notice misplaced calls.
  const bool wanted = capturing_ || ((any_recorded || !any_open) && !paused_);
  active_.store(wanted && !closed_, std::memory_order_relaxed);
}

Slot& StepBook::Open(int64_t number, int64_t previous, StepOptions options) {
  Slot slot = {.number = number, .thread = std::this_thread::get_id(), .keeps_values = policy_.KeepsValuesIn(number)};
  if (!paused_ && !writer_.writer().stopped() && (number == kInitialStep || policy_.Records(number))) {
    if (nodes_ == nullptr || nodes_->size() > 4 * last_size_.nodes + kNodeTableSlack) {
      nodes_ = std::make_shared<NodeTable>(policy_, registry_);
    }
    const auto [begin_ns, end_ns] = options.times_ns.value_or(std::pair(NowNs(), int64_t{0}));
    slot.step.emplace(number, StepFacts{previous, begin_ns, end_ns, false, std::move(options.tags)}, nodes_,
                      last_size_);
    slot.triggered.wants_parameters = writer_.writer().TakeSnapshotNotice();
  }
  if (number != kInitialStep) journal().Note({.mark = Mark::kStepBegan, .step = number});
  slots_.push_back(std::move(slot));
  UpdateActive();
  return slots_.back();
}

Slot& StepBook::Begin(int64_t number, StepOptions options) {
  Slot& slot = Open(number, last_begun_ == kInitialStep ? kInitialStep : number - 1, std::move(options));
  last_begun_ = number;
  return slot;
}

void StepBook::End(Slot& slot, bool interrupted) {
  slot.stage = Slot::Stage::kEnded;
  last_ended_ = slot.step ? std::optional(slot.number) : std::nullopt;
  late_events_ = 0;
  if (slot.step) {
    slot.step->NoteEnd(interrupted);
    last_size_ = slot.step->size();
  }
  UpdateActive();
}

void StepBook::Seal(Slot& slot, StepLock& lock) {
  slot.stage = Slot::Stage::kSealed;
  changed_.wait(lock, [&] { return slot.users == 0; });
}

void StepBook::Submit(Slot& slot, StepLock& lock) {
  using Priority = JobQueue::Priority;
  Job job = slot.step->Finish();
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
    faults().Report(queued ? "stall.summaries" : "stall.steps", DiskIsSlow(queued ? "summaries" : "whole steps"));
  lock.lock();
  if (queued) {
    last_queued_ = slot.number;
    stats_.summaries_dropped += whole ? 0 : 1;
  } else {
    if (last_ended_ == slot.number) last_ended_.reset();
    ++stats_.steps_dropped;
    unreported_steps_dropped_ += dropped_before + 1;
  }
}

void StepBook::Remove(const Slot& slot) {
  slots_.erase(std::ranges::find(slots_, slot.number, &Slot::number));
  changed_.notify_all();
}

bool StepBook::AddLateEvent(Event event, int64_t step, StepLock& lock) {
  if (++late_events_ > kMaxEventsPerStep) return false;
  Job job = LateEvent{step, std::move(event)};
  lock.unlock();
  if (!writer_.queue().Push(job, JobQueue::Priority::kSummaries)) Lose("stall.events", DiskIsSlow("events"));
  lock.lock();
  return true;
}

void StepBook::Lose(std::string_view fault_kind, const Error& error) {
  faults().Report(fault_kind, error);
  const std::lock_guard lock(mutex_);
  Slot* slot = Current();
  if (slot == nullptr && last_ended_) slot = Find(*last_ended_);
  if (slot != nullptr) {
    if (slot->step) slot->step->NoteLostRecord(error.message);
  } else if (last_ended_ && last_ended_ != last_marked_lossy_) {  // At most one small job for each queued step.
    last_marked_lossy_ = last_ended_;
    writer_.queue().PushAnyway(LateEvent{*last_ended_, LossEvent(kLostRecords, 1, error.message)});
  }
}

void StepBook::WithCurrentStep(const std::function<void(OpenStep&)>& use) {
  StepLock lock(mutex_);
  Slot* slot = nullptr;
  ++awaiting_users_;
  changed_.wait(lock, [&] { return (slot = Current()) == nullptr || slot->users == 0; });
  --awaiting_users_;
  if (slot != nullptr && slot->step) use(*slot->step);
}

void StepBook::SetPaused(bool paused) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    const bool cut_into = paused && !paused_ && slot.stage == Slot::Stage::kOpen && slot.number != kInitialStep;
    if (cut_into && slot.step) slot.step->NoteLostRecord("recording was paused during it");
  }
  paused_ = paused;
  UpdateActive();
}

void StepBook::SetCapturing(bool capturing) {
  const std::lock_guard lock(mutex_);
  capturing_ = capturing;
  UpdateActive();
}

void StepBook::Close() {
  closed_ = true;
  UpdateActive();
}

void StepBook::ReportDroppedSteps() {
  if (const uint64_t dropped = std::exchange(unreported_steps_dropped_, 0); dropped > 0)
    writer_.queue().PushAnyway(LateEvent{last_queued_, LossEvent(kLostSteps, dropped, kDiskTooSlow)});
}

}  // namespace steptape
