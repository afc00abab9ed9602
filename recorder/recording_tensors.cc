#include <algorithm>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/strided.h"
#include "recorder/recording.h"
#include "schema/limits.h"

namespace steptape {
namespace {

Error NotOwed(const Receipt& receipt) {
  return Invalid("what was supplied for step {} is not recorded: no open step waits for a tensor like it",
                 FormatStep(receipt.step));
}

bool IsUsable(const Collective& collective, Kind kind) {
  return kind == Kind::kOutput && collective.sequence >= 0 && collective.sequence <= kMaxStep &&
         !collective.group.empty() && collective.group.size() <= kMaxNameBytes && !collective.ranks.empty() &&
         collective.ranks.size() <= Placement::kMaxTextBytes;
}

bool QueueValues(JobQueue& queue, JobQueue::Priority priority, int64_t step, uint32_t row, const Node& node,
                 const TensorView& value) {
  const RowMajorReader reader(value);
  const uint64_t width = ElementSize(value.dtype), per_block = kValueBlockBytes / width;
  const uint64_t elements = ElementCount(value.shape).value_or(0);
  for (uint64_t first = 0; first < elements; first += per_block) {
    const uint64_t count = std::min(per_block, elements - first);
    ValueBlock block = {value.dtype, static_cast<uint32_t>(count * width),
                        std::make_unique_for_overwrite<uint8_t[]>(count * width), SeriesOf(node, first / per_block)};
    reader.Copy(first, count, block.bytes.get());
    Job job = CapturedBlock{step, row, (elements - first) * width, std::move(block)};
    if (!queue.Push(job, priority)) return false;
  }
  return true;
}

}  // namespace

bool Recording::Describe(std::string_view name, const TensorView& view, TensorRow& row) {
  if (!view.skipped.empty()) return false;
  if (const Result<uint64_t> valid = Validate(view); !valid.ok()) {
    faults().Report("tensor", Invalid("'{}' is not recorded: {}", name, valid.error().message));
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
  if (op.collective != nullptr && !IsUsable(*op.collective, op.kind)) {
    return Lose("collective", Invalid("'{}' is not recorded: a collective is an op, with a group, a list of ranks like "
                                      "0-3, and a sequence number from 0 on",
                                      op.name));
  }
  if (op.kind == Kind::kLogged) return RecordLogged(op);
  RecordPlaced(op, LoggedAs::kTensor);
}

void Recording::RecordPlaced(const OpRecord& op, LoggedAs logged_as) {
  const auto is_placed = [](const TensorView& view) { return !view.placement.empty(); };
  if (!policy_.filters() && std::ranges::none_of(op.outputs, is_placed)) return RecordChecked(op, logged_as);
  const std::string name(op.name);
  std::vector<TensorView> outputs(op.outputs.begin(), op.outputs.end());
  for (uint32_t slot = 0; slot < outputs.size(); ++slot) {
    TensorView& output = outputs[slot];
    if (!policy_.Reads(name, slot, op.kind)) output = {.skipped = "include or exclude leaves it out"};
    if (!output.skipped.empty() || !is_placed(output)) continue;
    if (const Status fits = placer_.Check(output); !fits.ok())
      faults().Report("placement",
                      Within(fmt::format("'{}' cannot be joined with its other parts", name), fits.error()));
  }
  OpRecord checked = op;
  checked.outputs = outputs;
  if (std::ranges::any_of(outputs, is_placed)) checked.same_as = nullptr;
  RecordChecked(checked, logged_as);
}

template <typename Summarizer>
void Recording::SummarizeInto(TensorRow& row, const TensorView& value, const Summarizer& summarize) {
  if (value.placement.empty()) return summarize(SummaryOptions{.parallel_for = &parallel_for_});
  const std::optional<Box> slice = placer_.SliceOf(value.placement, value.shape, value.whole_shape);
  const Shard shard = slice ? Shard{slice->whole_shape, slice->offset} : Shard();
  summarize(SummaryOptions{slice ? &shard : nullptr, &row.own_fingerprint, &parallel_for_});
}

void Recording::SummarizeInto(TensorRow& row, const TensorView& value) {
  SummarizeInto(row, value, [&](const SummaryOptions& options) { row.summary = Summarize(value, options); });
}

void Recording::RecordChecked(const OpRecord& op, LoggedAs logged_as) {
  TensorRow one;
  std::vector<TensorRow> several(op.outputs.size() > 1 ? op.outputs.size() : 0);
  const std::span<TensorRow> rows(several.empty() ? &one : several.data(), op.outputs.size());
  // These summaries depend on the step, so they wait for the lock.
  const bool waits =
      op.kind == Kind::kParameter || op.kind == Kind::kBefore || (op.same_as != nullptr && rows.size() == 1);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (Describe(op.name, op.outputs[i], rows[i]) && !waits && !op.outputs[i].deferred) {
      SummarizeInto(rows[i], op.outputs[i]);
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
  if (op.kind == Kind::kBefore && (one.skipped() || !ClaimParameter(*slot, op))) return;
  if (waits && !one.skipped() && !op.outputs[0].deferred) SummarizeInStep(*slot, op, one, lock);
  const int64_t number = slot->number;
  Triggers fired;
  const bool added = Add(*slot, op, logged_as, rows, fired, lock);
  if (!fired.empty()) KeepShadows(*slot, lock);
  if (slot->awaited != nullptr) AwaitDraft(*slot, lock);
  lock.unlock();
  if (!added) Lose("limit", Full(number, kMaxTensorsPerStep, "tensors"));
  if (!fired.empty()) Announce(fired);
}

void Recording::NoteForDraft(Slot& slot, const KnownNode& known, std::span<const TensorRow> rows) {
  bool waits = false, finite = true;
  for (const TensorRow& row : rows) {
    if (row.summary.nan + row.summary.inf() == 0) continue;
    finite = false;
    waits |= slot.draft.NoteNonFinite(known, row.summary);
  }
  if (drafts().undecided_step.load(std::memory_order_relaxed) == slot.number && !rows.empty())
    waits = slot.draft.NoteOpWhileUndecided(finite);
  if (waits && slot.number != kInitialStep && slot.number < drafts().harmed_step) slot.awaited = &known;
}

bool Recording::Add(Slot& slot, const OpRecord& op, LoggedAs logged_as, std::span<const TensorRow> rows,
                    Triggers& fired, Lock& lock) {
  if (!IsHeld(op.kind)) {
    journal().Note(
        {0, Mark::kOpFinished, slot.number, slot.step->op_count(), op.phase, op.name, op.type, op.origin.source});
  }
  if (op.collective != nullptr && !op.collective->completed)
    NoteCollective({op.name, op.type, op.phase, op.origin.source}, *op.collective, slot.number);
  const auto [known, first_row] = slot.step->Add(op, rows);
  if (known == nullptr) return false;
  NoteForDraft(slot, *known, rows);
  // Were the events full, the tensor would still be there.
  if (op.kind == Kind::kLogged)
    std::ignore = slot.step->Add({.kind = EventKindOf(logged_as), .name = known->node.name});
  slot.triggered.updated |= op.kind == Kind::kParameter;
  if (!slot.triggered.early_overflows.empty() && slot.triggered.early_overflows.erase({op.stream, op.task}) > 0) {
    WatchOverflow(&slot, slot.number, {.stream = op.stream, .task = op.task}, fired, lock);
  }
  for (uint32_t i = 0; i < rows.size(); ++i) {
    const uint32_t row = first_row + i;
    const TensorView& value = op.outputs[i];
    Receipt::Owed owed = Receipt::Owed::kNothing;
    if (!rows[i].skipped()) {
      const bool offends = !known->watches.empty() && !value.deferred && WatchTensor(slot, row, &value, fired, lock);
      const bool needed =
          offends || op.keep || op.kind == Kind::kBefore || (op.kind == Kind::kParameter && ClaimParameter(slot, op));
      const bool kept =
          needed || op.kind == Kind::kLogged || (slot.keeps_values && std::ranges::binary_search(known->kept_slots, i));
      if (value.deferred) {
        slot.step->NoteOwed(row);
        owed = kept ? Receipt::Owed::kValues : Receipt::Owed::kSummary;
      } else if (kept) {
        KeepValues(slot, row, value, needed ? Priority::kTriggerValues : Priority::kValues, lock);
      }
    }
    if (i < op.receipts.size())
      op.receipts[i] = {slot.number, row, owed,
                        value.placement.empty() ? rows[i].summary.fingerprint : rows[i].own_fingerprint};
  }
  return true;
}

void Recording::SummarizeInStep(Slot& slot, const OpRecord& op, TensorRow& row, Lock& lock) {
  const TensorView& value = op.outputs[0];
  const bool may_repeat = op.kind != Kind::kParameter && op.same_as != nullptr && op.same_as->step == slot.number;
  if (const Summary* known = may_repeat ? slot.step->SummaryLike(op.same_as->row, value) : nullptr) {
    row.summary = *known;
    return;
  }
  const int64_t previous = slot.step->previous();
  const Borrowed borrowed(*this, slot, lock);
  if (op.kind != Kind::kParameter) return SummarizeInto(row, value);
  SummarizeInto(row, value, [&](const SummaryOptions& options) {
    shadows_.Summarize(op.name, value, slot.number, previous, options, row);
  });
}

void Recording::KeepValues(Slot& slot, uint32_t row, const TensorView& value, Priority priority, Lock& lock) {
  const Node& node = slot.step->NodeOf(row).known->node;
  bool queued = false;
  {
    const Borrowed borrowed(*this, slot, lock);
    queued = QueueValues(writer_.queue(), priority, slot.number, row, node, value);
    if (!queued) faults().Report("stall.values", Stalled("kept values"));
  }
  if (queued) {
    slot.step->NoteKept(row);
  } else {
    slot.step->NoteLostValue(kDiskTooSlow);
    ++stats_.values_dropped;
  }
}

std::optional<Box> Recording::SliceOf(const Receipt& receipt) {
  const std::lock_guard lock(mutex_);
  const Slot* slot = SlotOf(receipt.step);
  if (slot == nullptr || !slot->step || receipt.row >= slot->step->tensors().rows.size()) return std::nullopt;
  const TensorTable& table = slot->step->tensors();
  const TensorRow& row = table.rows[receipt.row];
  if (row.placement == 0) return std::nullopt;
  return placer_.SliceOf(table.placements[row.placement - 1], table.shape(row), table.whole_shape(row));
}

void Recording::Supply(const Receipt& receipt, const Summary& summary, uint64_t own_fingerprint) {
  Lock lock(mutex_);
  Slot* slot = SlotOf(receipt.step);
  const bool settled = slot != nullptr && slot->step && slot->step->Settle(receipt.row, summary, own_fingerprint);
  if (settled)
    NoteForDraft(*slot, *slot->step->NodeOf(receipt.row).known, {&slot->step->tensors().rows[receipt.row], 1});
  Triggers fired;
  if (settled) WatchTensor(*slot, receipt.row, nullptr, fired, lock);
  if (!fired.empty()) KeepShadows(*slot, lock);
  if (settled) AwaitDraft(*slot, lock);
  lock.unlock();
  if (!settled) faults().Report("receipt", NotOwed(receipt));
  Announce(fired);
}

void Recording::Supply(const Receipt& receipt, const TensorView& value) {
  const bool readable = value.skipped.empty() && !value.deferred && Validate(value).ok();
  const std::optional<Box> slice = SliceOf(receipt);
  const Shard shard = slice ? Shard{slice->whole_shape, slice->offset} : Shard();
  const bool is_slice = slice && std::ranges::equal(slice->shape, value.shape);
  uint64_t own_fingerprint = 0;
  const Summary summary =
      readable ? Summarize(value, {is_slice ? &shard : nullptr, &own_fingerprint, &parallel_for_}) : Summary();
  Lock lock(mutex_);
  Slot* slot = SlotOf(receipt.step);
  OpenStep* step = slot != nullptr && slot->step ? &*slot->step : nullptr;
  if (step != nullptr && !value.skipped.empty() && step->WriteOff(receipt.row, value.skipped)) return;
  const bool settled = step != nullptr && readable && step->Fits(receipt.row, value) &&
                       step->Settle(receipt.row, summary, own_fingerprint);
  if (settled) NoteForDraft(*slot, *step->NodeOf(receipt.row).known, {&step->tensors().rows[receipt.row], 1});
  Triggers fired;
  if (settled && (WatchTensor(*slot, receipt.row, &value, fired, lock) || receipt.owed == Receipt::Owed::kValues)) {
    KeepValues(*slot, receipt.row, value,
               slot->triggered.wants_parameters ? Priority::kTriggerValues : Priority::kValues, lock);
  }
  if (!fired.empty()) KeepShadows(*slot, lock);
  if (settled) AwaitDraft(*slot, lock);
  lock.unlock();
  if (!settled) faults().Report("receipt", NotOwed(receipt));
  Announce(fired);
}

}  // namespace steptape
