#include "recorder/recording.h"

#include <algorithm>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/strided.h"
#include "recorder/environment.h"
#include "schema/limits.h"

namespace steptape {
namespace {

// Names that never repeat would grow the node table without end, so a full one is left to the steps that use it.
constexpr size_t kNodeTableSlack = 1 << 16;

Error Stalled(std::string_view dropped) {
  return MakeError(ErrorCode::kIo, "the disk has stalled, so {} are being dropped. The trace says so", dropped);
}

Error BadName(std::string_view name) {
  return Invalid("'{:.60}' is not recorded: a name takes 1 to {} bytes", name, kMaxNameBytes);
}

Error Full(int64_t step, uint64_t limit, std::string_view things) {
  return Invalid("step {} has more than {} {}, and the rest are not recorded. Is it ever ended?", FormatStep(step),
                 limit, things);
}

Error NotOwed(const Receipt& receipt) {
  return Invalid("what was supplied for step {} is not recorded: no open step waits for a tensor like it",
                 FormatStep(receipt.step));
}

bool QueueValues(JobQueue& queue, int64_t step, uint32_t row, const TensorView& value) {
  const RowMajorReader reader(value);
  const uint64_t width = ElementSize(value.dtype);
  const uint64_t elements = ElementCount(value.shape).value_or(0);
  for (uint64_t first = 0; first < elements; first += kValueBlockBytes / width) {
    const uint64_t count = std::min(kValueBlockBytes / width, elements - first);
    CapturedBlock block = {step, row, static_cast<uint32_t>(ElementSize(NumberType(value.dtype))),
                           static_cast<uint32_t>(count * width),
                           std::make_unique_for_overwrite<uint8_t[]>(count * width)};
    reader.Copy(first, count, block.bytes.get());
    if (!queue.Push(std::move(block))) return false;
  }
  return true;
}

}  // namespace

// Releases the lock for a scope, during which the slot's step cannot end.
class Recording::Borrowed {
 public:
  Borrowed(Recording& recording, Slot& slot, Lock& lock) : recording_(recording), slot_(slot), lock_(lock) {
    ++slot_.users;
    lock_.unlock();
  }
  ~Borrowed() {
    lock_.lock();
    if (--slot_.users == 0 && slot_.ending) recording_.slot_changed_.notify_all();
  }

 private:
  Recording& recording_;
  Slot& slot_;
  Lock& lock_;
};

Recording::Recording(const RecorderOptions& options, CapturePolicy policy, std::unique_ptr<TraceWriter> writer)
    : policy_(std::move(policy)),
      parallel_for_(options.parallel_for),
      faults_(options),
      shadows_(options.shadow_bytes),
      next_number_(options.start_step),
      writer_(std::move(writer), options, faults_) {
  Open(kInitialStep, kNoStep, {});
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

void Recording::UpdateActive() {
  // Between steps it stays active, to take late events and to notice misplaced calls.
  const bool wanted =
      slots_.empty() || std::ranges::any_of(slots_, [](const Slot& slot) { return slot.step.has_value(); });
  active_.store(wanted && !closed_ && !paused_, std::memory_order_relaxed);
}

void Recording::Open(int64_t number, int64_t previous, Tags tags) {
  Slot slot = {.number = number, .thread = std::this_thread::get_id(), .keeps_values = policy_.KeepsValuesIn(number)};
  if (!paused_ && !writer_.failed() && (number == kInitialStep || policy_.Records(number))) {
    if (nodes_ == nullptr || nodes_->size() > 4 * last_size_.nodes + kNodeTableSlack) {
      nodes_ = std::make_shared<NodeTable>(policy_);
    }
    slot.step.emplace(number, StepFacts{.previous = previous, .begin_ns = NowNs(), .tags = std::move(tags)}, nodes_,
                      last_size_);
  }
  slots_.push_back(std::move(slot));
  UpdateActive();
}

std::pair<int64_t, bool> Recording::BeginStep(StepOptions options) {
  Lock lock(mutex_);
  if (closed_) return {kInitialStep, false};
  const int64_t earliest = last_begun_ + 1;
  const bool in_order = !options.number || (*options.number >= earliest && *options.number <= kMaxStep);
  const int64_t number = in_order ? options.number.value_or(next_number_) : next_number_;
  const bool first = last_begun_ == kInitialStep;
  Open(number, first ? kInitialStep : number - 1, std::move(options.tags));
  const bool recorded = slots_.back().step.has_value();
  last_begun_ = number;
  next_number_ = number + 1;
  if (first) End(slots_.begin(), /*interrupted=*/false, lock);
  lock.unlock();
  if (!in_order) {
    faults_.Report("number",
                   Invalid("a step cannot be numbered {}: numbers rise, from {} on. It is recorded as step {}",
                           *options.number, earliest, number));
  }
  return {number, recorded};
}

void Recording::EndStep(int64_t number, bool interrupted) {
  Lock lock(mutex_);
  const auto slot = std::ranges::find(slots_, number, &Slot::number);
  if (slot != slots_.end() && !slot->ending && number != kInitialStep) End(slot, interrupted, lock);
}

void Recording::End(std::list<Slot>::iterator slot, bool interrupted, Lock& lock) {
  slot->ending = true;
  last_ended_ = slot->step ? std::optional(slot->number) : std::nullopt;
  late_events_ = 0;
  slot_changed_.wait(lock, [&] { return slot->users == 0; });
  std::exception_ptr failure;
  try {
    if (slot->step) Submit(*slot, interrupted, lock);
  } catch (...) {  // The slot must go all the same: Close waits for it.
    failure = std::current_exception();
    if (!lock.owns_lock()) lock.lock();
  }
  slots_.erase(slot);
  UpdateActive();
  slot_changed_.notify_all();
  if (failure) std::rethrow_exception(failure);
}

void Recording::Submit(Slot& slot, bool interrupted, Lock& lock) {
  last_size_ = slot.step->size();
  std::unique_ptr<CapturedStep> step = slot.step->Finish(interrupted);
  if (slot.number == kInitialStep && step->nodes.empty() && step->events.empty()) return;
  const uint64_t dropped_before = std::exchange(unreported_steps_dropped_, 0);
  if (dropped_before > 0) step->events.push_back(LossEvent(kLostSteps, dropped_before));
  step->newest_step = last_begun_;
  for (const Slot& other : slots_) {
    if (&other != &slot) step->other_open_steps.push_back(other.number);
  }
  if (closed_) {  // The last steps matter most, and Close waits for the disk anyway.
    last_queued_ = slot.number;
    return writer_.queue().PushAnyway(std::move(step));
  }
  const bool first_step = slot.number != kInitialStep && !std::exchange(checked_patterns_, true);
  lock.unlock();
  if (first_step) {
    for (const std::string& warning : policy_.WarnOfIdlePatterns(*step)) faults_.Warn(warning);
  }
  const bool queued = writer_.queue().Push(std::move(step));
  if (!queued) faults_.Report("stall.steps", Stalled("whole steps"));
  lock.lock();
  if (queued) {
    last_queued_ = slot.number;
  } else {
    last_ended_.reset();
    ++steps_dropped_;
    unreported_steps_dropped_ += dropped_before + 1;
  }
}

bool Recording::Describe(std::string_view name, const TensorView& view, TensorRow& row) {
  if (!view.skipped.empty()) return false;
  if (const Result<uint64_t> valid = Validate(view); !valid.ok()) {
    faults_.Report("tensor", Invalid("'{}' is not recorded: {}", name, valid.error().message));
    return false;
  }
  row.dtype = view.dtype;
  row.rank = view.shape.size();
  return true;
}

void Recording::Record(const OpRecord& op) {
  std::ranges::fill(op.receipts, Receipt());
  if (op.name.empty() || op.name.size() > kMaxNameBytes) return Lose("name", BadName(op.name));
  if (op.phase > kLastPhase) return Lose("phase", Invalid("'{}' is not recorded: its phase is unknown", op.name));
  if (op.kind > kLastKind || (op.kind != Kind::kOutput && op.outputs.size() != 1)) {
    return Lose("kind", Invalid("'{}' is not recorded: its kind is unknown, or takes exactly one tensor", op.name));
  }
  if (!policy_.filters()) return RecordFiltered(op);
  const std::string name(op.name);
  std::vector<TensorView> outputs(op.outputs.begin(), op.outputs.end());
  for (uint32_t slot = 0; slot < outputs.size(); ++slot) {
    if (!policy_.Reads(name, slot, op.kind)) outputs[slot] = {.skipped = "include or exclude leaves it out"};
  }
  OpRecord filtered = op;
  filtered.outputs = outputs;
  RecordFiltered(filtered);
}

void Recording::RecordFiltered(const OpRecord& op) {
  TensorRow one;
  std::vector<TensorRow> several(op.outputs.size() > 1 ? op.outputs.size() : 0);
  const std::span<TensorRow> rows(several.empty() ? &one : several.data(), op.outputs.size());
  // These two summaries depend on the step, so they wait for the lock.
  const bool is_parameter = op.kind == Kind::kParameter, is_repeat = op.same_as != nullptr && rows.size() == 1;
  for (size_t i = 0; i < rows.size(); ++i) {
    if (Describe(op.name, op.outputs[i], rows[i]) && !is_parameter && !is_repeat && !op.outputs[i].deferred) {
      rows[i].summary = Summarize(op.outputs[i], {.parallel_for = &parallel_for_});
    }
  }

  Lock lock(mutex_);
  Slot* slot = CurrentSlot();
  if (slot == nullptr && !closed_) {
    lock.unlock();
    return Lose("outside",
                Invalid("'{}' came between two steps, and is not recorded. Record it inside a step", op.name));
  }
  if (slot == nullptr || !slot->step) return;
  if ((is_parameter || is_repeat) && !one.skipped() && !op.outputs[0].deferred) SummarizeInStep(*slot, op, one, lock);
  const OpenStep::Added added = slot->step->Add(op, rows);
  if (added.known == nullptr) {
    const int64_t number = slot->number;
    lock.unlock();
    return Lose("limit", Full(number, kMaxTensorsPerStep, "tensors"));
  }
  const bool logged = op.kind == Kind::kLogged;
  // Were the events full, the tensor would still be there.
  if (logged) std::ignore = slot->step->Add({.kind = EventKind::kTensor, .name = std::string(op.name)});
  const Span<uint32_t> kept = logged || slot->keeps_values ? added.known->kept_slots : Span<uint32_t>();
  for (uint32_t i = 0; i < rows.size(); ++i) {
    Receipt::Owed owed = Receipt::Owed::kNothing;
    if (op.outputs[i].deferred && !rows[i].skipped()) {
      slot->step->NoteOwed(added.first_row + i);
      owed = std::ranges::binary_search(kept, i) ? Receipt::Owed::kValues : Receipt::Owed::kSummary;
    }
    if (i < op.receipts.size()) op.receipts[i] = {slot->number, added.first_row + i, owed};
  }
  for (const uint32_t i : kept) {
    if (!rows[i].skipped() && !op.outputs[i].deferred) KeepValues(*slot, added.first_row + i, op.outputs[i], lock);
  }
}

void Recording::SummarizeInStep(Slot& slot, const OpRecord& op, TensorRow& row, Lock& lock) {
  const TensorView& value = op.outputs[0];
  const bool may_repeat = op.kind != Kind::kParameter && op.same_as->step == slot.number;
  if (const Summary* known = may_repeat ? slot.step->SummaryLike(op.same_as->row, value) : nullptr) {
    row.summary = *known;
    return;
  }
  const int64_t previous = slot.step->previous();
  const Borrowed borrowed(*this, slot, lock);
  if (op.kind == Kind::kParameter)
    return shadows_.Summarize(op.name, value, slot.number, previous, &parallel_for_, row);
  row.summary = Summarize(value, {.parallel_for = &parallel_for_});
}

void Recording::KeepValues(Slot& slot, uint32_t row, const TensorView& value, Lock& lock) {
  bool queued = false;
  {
    const Borrowed borrowed(*this, slot, lock);
    queued = QueueValues(writer_.queue(), slot.number, row, value);
    if (!queued) faults_.Report("stall.values", Stalled("kept values"));
  }
  if (queued) {
    slot.step->NoteKept(row);
  } else {
    slot.step->NoteLostValue();
    ++values_dropped_;
  }
}

Recording::Slot* Recording::SlotOf(const Receipt& receipt) {
  const auto slot = std::ranges::find(slots_, receipt.step, &Slot::number);
  return slot == slots_.end() || slot->ending || !slot->step ? nullptr : &*slot;
}

void Recording::Supply(const Receipt& receipt, const Summary& summary) {
  Lock lock(mutex_);
  Slot* slot = SlotOf(receipt);
  if (slot != nullptr && slot->step->Settle(receipt.row, summary)) return;
  lock.unlock();
  faults_.Report("receipt", NotOwed(receipt));
}

void Recording::Supply(const Receipt& receipt, const TensorView& value) {
  const bool readable = value.skipped.empty() && !value.deferred && Validate(value).ok();
  const Summary summary = readable ? Summarize(value, {.parallel_for = &parallel_for_}) : Summary();
  Lock lock(mutex_);
  Slot* slot = SlotOf(receipt);
  if (slot != nullptr && !value.skipped.empty() && slot->step->WriteOff(receipt.row, value.skipped)) return;
  if (slot != nullptr && readable && slot->step->Fits(receipt.row, value) && slot->step->Settle(receipt.row, summary)) {
    if (receipt.owed == Receipt::Owed::kValues) KeepValues(*slot, receipt.row, value, lock);
    return;
  }
  lock.unlock();
  faults_.Report("receipt", NotOwed(receipt));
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
  const auto named = step ? std::ranges::find(slots_, *step, &Slot::number) : slots_.end();
  Slot* slot = !step ? CurrentSlot() : named != slots_.end() && !named->ending ? &*named : nullptr;
  if (slot == nullptr) return AddLateEvent(std::move(event), step ? step : last_ended_, lock);
  if (!slot->step || slot->step->Add(std::move(event))) return;
  const int64_t number = slot->number;
  lock.unlock();
  Lose("limit", Full(number, kMaxEventsPerStep, "events"));
}

void Recording::AddLateEvent(Event event, std::optional<int64_t> number, Lock& lock) {
  if (!number || closed_) return;
  const int64_t step = *number;
  const bool full = ++late_events_ > kMaxEventsPerStep;
  lock.unlock();
  if (full) return Lose("limit", Full(step, kMaxEventsPerStep, "events"));
  if (!writer_.queue().Push(LateEvent{step, std::move(event)})) Lose("stall.events", Stalled("events"));
}

void Recording::Lose(std::string_view fault_kind, const Error& error) {
  faults_.Report(fault_kind, error);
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
    writer_.queue().PushAnyway(LateEvent{last_queued_, LossEvent(kLostSteps, dropped)});
  }
  lock.unlock();
  writer_.Stop();
}

RecorderStats Recording::stats() const {
  const std::lock_guard lock(mutex_);
  return {writer_.writer().steps_written(), writer_.writer().bytes_written(), faults_.count(), steps_dropped_,
          values_dropped_};
}

}  // namespace steptape
