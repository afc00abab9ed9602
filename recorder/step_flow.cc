#include "recorder/step_flow.h"

#include <algorithm>
#include <exception>

#include "recorder/base/complaints.h"
#include "recorder/steps/gradient_norms.h"

namespace steptape {

std::pair<int64_t, bool> StepFlow::Begin(StepOptions options) {
  StepLock lock = book_.Lock();
  if (book_.closed()) return {kInitialStep, false};
  const int64_t earliest = book_.last_begun() + 1;
  const std::optional<int64_t> wanted = options.number;
  const bool in_order = !wanted || (*wanted >= earliest && *wanted <= kMaxStep);
  const int64_t number = in_order ? wanted.value_or(next_number_) : next_number_;
  const bool first = book_.last_begun() == kInitialStep;
  const bool recorded = book_.Begin(number, std::move(options)).step.has_value();
  next_number_ = number + 1;
  if (first) End(book_.slots().front(), /*interrupted=*/false, lock);
  lock.unlock();
  if (!in_order) {
    book_.faults().Report(
        "number", Invalid("a step cannot be numbered {}: numbers rise, from {} on. It is recorded as step {}", *wanted,
                          earliest, number));
  }
  return {number, recorded};
}

void StepFlow::End(int64_t number, bool interrupted) {
  StepLock lock = book_.Lock();
  Slot* slot = book_.Find(number);
  if (slot == nullptr || slot->stage != Slot::Stage::kOpen || number == kInitialStep) return;
  whereabouts_.NoteStepEnd(*slot, interrupted);
  End(*slot, interrupted, lock);
}

void StepFlow::End(Slot& slot, bool interrupted, StepLock& lock) {
  book_.End(slot, interrupted);
  // A call on another thread may be about to add a row that a device owes.
  while (slot.users > 0) book_.AwaitChange(lock);
  if (slot.step && (slot.step->is_held() || !waiting_.empty())) {
    waiting_.push_back(&slot);
    ++waits_begun_;
    return book_.NoteChange();
  }
  Fired fired;
  Finish(slot, fired, lock);
  if (fired.empty()) return;
  lock.unlock();
  triggers_.Announce(fired);
  lock.lock();
}

void StepFlow::Finish(Slot& slot, Fired& fired, StepLock& lock) {
  book_.Seal(slot, lock);
  std::exception_ptr failure;
  try {
    for (Event& norm : slot.step ? GradientNormsOf(slot.step->captured()) : std::vector<Event>()) {
      triggers_.WatchScalar(&slot, slot.number, norm, fired, lock);
      std::ignore = slot.step->Add(std::move(norm));  // Were the events full, the step would say so already.
    }
    if (slot.step) triggers_.Finish(slot, fired, lock);
    if (slot.step) book_.Submit(slot, lock);
  } catch (...) {  // The slot must go all the same: Close waits for it.
    failure = std::current_exception();
    if (!lock.owns_lock()) lock.lock();
  }
  book_.Remove(slot);
  if (failure) std::rethrow_exception(failure);
}

void StepFlow::FinishReady() {
  Fired fired;
  std::exception_ptr failure;
  StepLock lock = book_.Lock();
  if (std::exchange(is_finishing_, true)) return;
  for (; !waiting_.empty() && !waiting_.front()->step->is_held(); ++waits_ended_) {
    try {
      Finish(*waiting_.front(), fired, lock);
    } catch (...) {
      failure = std::current_exception();
    }
    waiting_.pop_front();
  }
  is_finishing_ = false;
  lock.unlock();
  triggers_.Announce(fired);
  if (failure) std::rethrow_exception(failure);
}

void StepFlow::GiveUpUntil(uint64_t waits, std::string_view reason) {
  {
    const StepLock lock = book_.Lock();
    for (size_t i = 0; i < waiting_.size() && waits_ended_ + i < waits; ++i) {
      if (waiting_[i]->stage != Slot::Stage::kSealed) waiting_[i]->step->GiveUp(reason);
    }
  }
  FinishReady();
}

void StepFlow::EndAll() {
  StepLock lock = book_.Lock();
  book_.Close();
  for (std::list<Slot>& slots = book_.slots();;) {
    const auto open = std::ranges::find(slots, Slot::Stage::kOpen, &Slot::stage);
    if (open == slots.end()) return;
    End(*open, /*interrupted=*/false, lock);
  }
}

void StepFlow::AwaitEmptyBook() {
  StepLock lock = book_.Lock();
  while (!book_.slots().empty()) {
    if (!waiting_.empty() && !is_finishing_) {  // Another thread has ended it meanwhile.
      lock.unlock();
      GiveUpUntil(waits_begun_, "the recorder was closed before its device had delivered it");
      lock.lock();
    } else {
      book_.AwaitChange(lock);
    }
  }
  book_.ReportDroppedSteps();
}

}  // namespace steptape
