#include "recorder/tensor_path.h"

#include <algorithm>

#include "core/strided.h"
#include "recorder/base/complaints.h"

namespace steptape {
namespace {

bool IsAtHand(const TensorView& value) { return !value.deferred && !NeedsDevice(value); }
bool IsOnCuda(const TensorView& value) { return NeedsDevice(value) && value.device.api == DeviceMemory::Api::kCuda; }

}  // namespace

bool NeedsDevice(const TensorView& value) {
  return !value.device.is_host() && !value.deferred && ElementCount(value.shape) != 0;
}

// One op on its way into its step.
struct TensorPath::Call {
  const ScreenedOp& screened;
  const OpRecord& op;
  DeviceRequests& requests;
  Slot& slot;
  StepLock& lock;
  Fired fired = {};

  // The earlier row of the step that the caller has promised to hold the same elements.
  std::optional<uint32_t> Repeated() const {
    const bool promised = op.same_as != nullptr && op.outputs.size() == 1 && op.kind != Kind::kParameter;
    const bool valid = promised && op.same_as->step == slot.number && slot.step->IsLike(op.same_as->row, op.outputs[0]);
    return valid ? std::optional(op.same_as->row) : std::nullopt;
  }
};

void TensorPath::Record(Span<OpRecord> ops) {
  DeviceRequests requests;
  std::exception_ptr failure;
  try {
    for (const OpRecord& op : ops) Add(op, requests);
  } catch (...) {  // The steps wait for the rows that have been added.
    failure = std::current_exception();
  }
  if (!requests.first.empty()) parts_.pending.Start(requests.first);
  if (!requests.main.empty()) parts_.pending.Start(requests.main);
  if (failure) std::rethrow_exception(failure);
}

void TensorPath::Add(const OpRecord& op, DeviceRequests& requests) {
  std::ranges::fill(op.receipts, Receipt());
  ScreenedOp screened = {op};
  if (!parts_.screen.Pass(screened)) return;
  if (screened.logged_as == LoggedAs::kScalar) return AddScalar(screened.op, requests);
  AddScreened(screened, requests);
}

void TensorPath::AddScalar(const OpRecord& op, DeviceRequests& requests) {
  const TensorView& value = op.outputs[0];
  if (IsAtHand(value)) {
    Event event = {.kind = EventKind::kScalar, .name = std::string(op.name)};
    ToDoubles(value.dtype, static_cast<const uint8_t*>(value.data), 1, &event.value);
    return to_.events.Record(std::move(event));
  }
  const auto owed = to_.events.Owe(op.name, parts_.policy.WatchesOn(std::string(op.name), 1, Kind::kLogged));
  if (!owed) return;
  if (IsOnCuda(value)) {
    requests.main.push_back({.target = owed->target, .value = value, .bounds = owed->bounds});
  } else if (!op.receipts.empty()) {
    op.receipts[0] = {owed->target.step, owed->target.index | kScalarReceipt, Receipt::Owed::kValues};
  }
}

void TensorPath::AddScreened(const ScreenedOp& screened, DeviceRequests& requests) {
  const OpRecord& op = screened.op;
  TensorRow one;
  std::vector<TensorRow> several(op.outputs.size() > 1 ? op.outputs.size() : 0);
  const std::span<TensorRow> rows(several.empty() ? &one : several.data(), op.outputs.size());
  // These summaries depend on the step, so they wait for the lock.
  const bool waits =
      op.kind == Kind::kParameter || op.kind == Kind::kBefore || (op.same_as != nullptr && rows.size() == 1);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (parts_.screen.Describe(op.name, op.outputs[i], rows[i]) && !waits && IsAtHand(op.outputs[i]))
      parts_.host.Summarize(op.outputs[i], rows[i]);
  }
  bool measures_change = false;
  const bool has_device_shadow = op.kind == Kind::kParameter && !one.skipped() && IsOnCuda(op.outputs[0]);
  std::shared_ptr<Shadow> shadow = has_device_shadow ? PrepareShadow(op, requests, measures_change) : nullptr;

  StepLock lock = to_.book.Lock();
  Slot* slot = to_.book.Current();
  if (slot == nullptr && !to_.book.closed()) {
    lock.unlock();
    return to_.book.Lose("outside",
                         Invalid("'{}' came between two steps, and is not recorded. Record it inside a step", op.name));
  }
  if (slot == nullptr || !slot->step) return;
  if (op.kind == Kind::kBefore && (one.skipped() || !to_.parameters.Claim(*slot, op))) return;
  Call call = {screened, op, requests, *slot, lock};
  if (waits && !one.skipped() && IsAtHand(op.outputs[0])) SummarizeInStep(call, one);
  const int64_t number = slot->number;
  const bool added = AddRows(call, rows);
  if (added && shadow != nullptr) {
    requests.main.back().shadow = std::move(shadow);
    requests.main.back().measures_change = measures_change;
  }
  to_.settler.Conclude(*slot, !call.fired.empty(), lock);
  lock.unlock();
  if (!added) to_.book.Lose("limit", StepIsFull(number, kMaxTensorsPerStep, "tensors"));
  if (!call.fired.empty()) to_.triggers.Announce(call.fired);
}

void TensorPath::SummarizeInStep(Call& call, TensorRow& row) {
  const OpRecord& op = call.op;
  OpenStep& step = *call.slot.step;
  if (const std::optional<uint32_t> source = call.Repeated(); source && step.Owed(*source) == nullptr) {
    row.summary = step.tensors().rows[*source].summary;
    return;
  }
  const int64_t previous = step.previous();
  const StepBook::Borrowed borrowed(to_.book, call.slot, call.lock);
  if (op.kind != Kind::kParameter || !op.outputs[0].device.is_host()) return parts_.host.Summarize(op.outputs[0], row);
  const KnownNode* registered = call.screened.known;
  const bool is_frozen = (registered != nullptr ? registered->node.meaning : op.meaning).trainable == Flag::kNo;
  parts_.host.SummarizeParameter(op.name, op.outputs[0], is_frozen, call.slot.number, previous, row);
}

bool TensorPath::AddRows(Call& call, std::span<const TensorRow> rows) {
  const OpRecord& op = call.op;
  Slot& slot = call.slot;
  parts_.whereabouts.NoteRecord(slot, op);
  const auto [known, first_row] = slot.step->Add(op, call.screened.known, rows);
  if (known == nullptr) return false;
  if (std::ranges::any_of(op.outputs, IsAtHand))
    to_.settler.Judge(slot, *known, first_row, rows, op.outputs, call.lock);
  // Were the events full, the tensor would still be there.
  if (op.kind == Kind::kLogged)
    std::ignore = slot.step->Add({.kind = EventKindOf(call.screened.logged_as), .name = known->node.name});
  to_.triggers.WatchOp(slot, op, call.fired, call.lock);
  for (uint32_t i = 0; i < rows.size(); ++i) {
    const Receipt::Owed owed = rows[i].skipped() ? Receipt::Owed::kNothing : Route(call, *known, first_row + i, i);
    if (i >= op.receipts.size()) continue;
    op.receipts[i] = {slot.number, first_row + i, owed,
                      op.outputs[i].placement.empty() ? rows[i].summary.fingerprint : rows[i].own_fingerprint};
  }
  return true;
}

Receipt::Owed TensorPath::Route(Call& call, const KnownNode& known, uint32_t row, uint32_t output) {
  const OpRecord& op = call.op;
  Slot& slot = call.slot;
  const TensorView& value = op.outputs[output];
  const bool at_hand = IsAtHand(value);
  const bool offends = at_hand && to_.settler.Watch(slot, known, row, &value, call.fired, call.lock);
  const bool needed =
      offends || op.keep || op.kind == Kind::kBefore || (op.kind == Kind::kParameter && to_.parameters.Claim(slot, op));
  const bool may_be_dropped =
      slot.step->is_tentative() && IsSidePass(known.graph) && !known.node.Is(TensorRole::kLaterWrite);
  const bool kept = needed || op.kind == Kind::kLogged ||
                    (slot.keeps_values && !may_be_dropped && std::ranges::binary_search(known.kept_slots, output));
  if (at_hand) {
    if (kept) to_.values.Keep(slot, row, value, needed, call.lock);
    return Receipt::Owed::kNothing;
  }
  slot.step->NoteOwed(row, {.holds_step = !value.deferred, .keeps_values = kept, .is_needed = needed});
  if (!kept && !value.deferred && RepeatOnDevice(call, known, row)) return Receipt::Owed::kNothing;
  if (!IsOnCuda(value)) return kept ? Receipt::Owed::kValues : Receipt::Owed::kSummary;
  call.requests.main.push_back({.target = {slot.number, row},
                                .value = value,
                                .slice = value.placement.empty()
                                             ? std::nullopt
                                             : parts_.placer.SliceOf(value.placement, value.shape, value.whole_shape),
                                .output = output,
                                .wants_values = kept,
                                .bounds = to_.triggers.BoundsFor(slot, Triggers::RulesOn(known.watches, output)),
                                .suspect_if_mild = to_.values.WantsSuspect(slot, known, /*mild=*/true),
                                .suspect_if_worse = to_.values.WantsSuspect(slot, known, /*mild=*/false)});
  return Receipt::Owed::kNothing;
}

bool TensorPath::CanRepeat(const KnownNode& known, const KnownNode& source, uint32_t source_output) {
  // The device keeps the source's values only for the rules that watch the source.
  return (Triggers::RulesOn(known.watches, 0) & ~Triggers::RulesOn(source.watches, source_output)) == 0;
}

bool TensorPath::RepeatOnDevice(Call& call, const KnownNode& known, uint32_t row) {
  OpenStep& step = *call.slot.step;
  const std::optional<uint32_t> source = call.Repeated();
  if (!source || *source >= row) return false;
  const CapturedNode& node = step.NodeOf(*source);
  if (!CanRepeat(known, *node.known, *source - node.first_row)) return false;
  if (OwedRow* owed = step.Owed(*source)) {
    if (owed->holds_step) owed->repeats.push_back(row);
    return owed->holds_step;
  }
  // A trigger that has fired may want its values, and the source's are gone.
  if (!known.watches.empty() && !call.slot.triggered.events.empty()) return false;
  const TensorRow result = {.summary = step.tensors().rows[*source].summary, .change = {}};
  return to_.settler.Settle(call.slot, row, result, nullptr, call.fired, call.lock);
}

std::shared_ptr<Shadow> TensorPath::PrepareShadow(const OpRecord& op, DeviceRequests& requests, bool& measures_change) {
  const TensorView& value = op.outputs[0];
  const Result<Devices::Summarizer> summarizer = parts_.pending.devices().SummarizerOf(value.device.index);
  if (!summarizer.ok()) return nullptr;
  std::shared_ptr<Shadow> shadow = parts_.shadows.ShadowFor(op.name, value, [&](uint64_t bytes) {
    Result<std::shared_ptr<uint8_t>> memory = (*summarizer)->gpu().memory().Allocate(bytes);
    return memory.ok() ? *std::move(memory) : nullptr;
  });
  if (shadow == nullptr) return nullptr;

  std::unique_lock shadow_lock(shadow->mutex);
  StepLock lock = to_.book.Lock();
  Slot* slot = to_.book.Current();
  if (slot == nullptr || !slot->step) return nullptr;
  measures_change = shadow->MoveOn(value, slot->number, slot->step->previous());
  if (!measures_change || shadow->is_sample) return shadow;
  const TensorView old = {.data = shadow->bytes.get(),
                          .dtype = value.dtype,
                          .shape = value.shape,
                          .placement = value.placement,
                          .whole_shape = value.whole_shape,
                          .device = OnCuda(value.device.index, value.device.stream)};
  if (!slot->triggered.events.empty()) {
    lock.unlock();
    shadow_lock.unlock();
    const std::string name = shadow->name + std::string(kBeforeSuffix);
    DeviceRequests saving;
    if (IsUsableName(name)) Add({.name = name, .outputs = {&old, 1}, .kind = Kind::kBefore}, saving);
    requests.first.insert(requests.first.end(), saving.main.begin(), saving.main.end());
  } else if (to_.triggers.has_rules() && (slot->step->is_held() || slot->users > 0)) {
    // A summary that is still under way, or is being judged just now, may fire one.
    requests.first.push_back({.target = {slot->number, 0, Target::Kind::kRescue}, .value = old, .shadow = shadow});
    slot->step->HoldFor(1);
  }
  return shadow;
}

}  // namespace steptape
