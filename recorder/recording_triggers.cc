#include <algorithm>

#include "core/errors.h"
#include "core/strided.h"
#include "core/text.h"
#include "recorder/recording.h"
#include "schema/limits.h"

namespace steptape {
namespace {

// One trigger's values take at most these sixteenths of the budget, so that they fit the half that can be pinned. The
// first tensor that it hits is kept whatever its size.
constexpr uint64_t kSixteenthsForOffenders = 1;
constexpr uint64_t kSixteenthsForParameters = 5;
constexpr std::string_view kTooLargeForTrigger = "the parameters are too large for a trigger's share of the budget";
constexpr size_t kMostReasonBytes = 200;

uint64_t BytesIn(const TensorView& value) { return ElementCount(value.shape).value_or(0) * ElementSize(value.dtype); }

// "loss 21.5" and "loss 30" are one reason.
std::string WithoutNumbers(std::string reason) {
  std::erase_if(reason, [](char letter) { return (letter >= '0' && letter <= '9') || letter == '.' || letter == '-'; });
  return reason;
}

}  // namespace

bool Recording::WatchTensor(Slot& slot, uint32_t row, const TensorView* values, Triggers& fired, Lock& lock) {
  const CapturedNode captured = slot.step->NodeOf(row);
  const KnownNode& known = *captured.known;
  if (known.watches.empty()) return false;
  const Node& node = known.node;
  const TensorRow tensor = slot.step->tensors().rows[row];
  const Span<int64_t> shape = slot.step->tensors().shape(tensor);
  const uint64_t shape_id = Checksum({reinterpret_cast<const uint8_t*>(shape.data()), shape.size_bytes()});
  const Sighting sighting = {
      slot.number, slot.step->previous(), node.name, node.kind, row - captured.first_row, tensor, shape_id, values};
  LiveRules::Outcome outcome;
  {
    const Borrowed borrowed(*this, slot, lock);
    outcome = live_rules_.Evaluate(sighting, known.watches);
    WarnUndecided(outcome.undecided, node.name);
  }
  bool wanted = false;
  for (const uint32_t rule : outcome.hit) {
    wanted |= NoteHit(&slot,
                      {policy_.rules()[rule].text, slot.number, TensorName(node.name, sighting.slot, node.outputs),
                       node.type, node.source},
                      fired, lock);
  }
  if (!wanted || values == nullptr) return false;
  uint64_t& kept = slot.triggered.offender_bytes;
  if (kept > 0 && fired.empty() && kept + BytesIn(*values) > budget_ / 16 * kSixteenthsForOffenders) return false;
  kept += BytesIn(*values);
  return true;
}

void Recording::WatchScalar(Slot* slot, int64_t step, const Event& scalar, Triggers& fired, Lock& lock) {
  const std::vector<Watch> watches = policy_.WatchesOn(scalar.name, 1, Kind::kLogged);
  if (watches.empty()) return;
  const TensorRow row = {.summary = SummarizeScalar(scalar.value), .dtype = DType::kFloat64, .change = {}};
  const TensorView value = ViewOf(&scalar.value, {});
  const LiveRules::Outcome outcome =
      live_rules_.Evaluate({step, step - 1, scalar.name, Kind::kLogged, 0, row, 0, &value}, watches);
  for (const uint32_t rule : outcome.hit) NoteHit(slot, {policy_.rules()[rule].text, step, scalar.name}, fired, lock);
  if (slot != nullptr && !fired.empty()) KeepShadows(*slot, lock);
}

void Recording::WatchOverflow(Slot* slot, int64_t step, const Event& report, Triggers& fired, Lock& lock) {
  const std::vector<Rule>& rules = policy_.rules();
  const auto is_overflow = [](const Rule& rule) { return rule.evaluator.condition() == Condition::kOverflow; };
  if (step == kInitialStep || std::ranges::none_of(rules, is_overflow)) return;
  const CapturedNode* op = slot != nullptr ? slot->step->NodeWith(report.stream, report.task) : nullptr;
  if (slot != nullptr && op == nullptr && !slot->ending) {
    if (slot->triggered.early_overflows.size() < kMaxEventsPerStep)
      slot->triggered.early_overflows.emplace(report.stream, report.task);
    return;
  }
  const Node* node = op != nullptr ? &op->known->node : nullptr;
  for (const Rule& rule : rules) {
    if (!is_overflow(rule)) continue;
    if (node == nullptr) {  // It may be one that the rule watches.
      NoteHit(slot, {rule.text, step, fmt::format("the op with stream {} and task {}", report.stream, report.task)},
              fired, lock);
    } else if (rule.selector.MatchesAnySlot(node->name, node->outputs, node->kind)) {
      NoteHit(slot, {rule.text, step, node->name, node->type, node->source}, fired, lock);
    }
  }
  if (slot != nullptr && !fired.empty()) KeepShadows(*slot, lock);
}

bool Recording::NoteHit(Slot* slot, Trigger trigger, Triggers& fired, Lock& lock) {
  if (slot != nullptr) {
    const auto earlier = std::ranges::find(slot->triggered.events, trigger.reason, &Event::name);
    if (earlier != slot->triggered.events.end()) {
      ++earlier->count;
      return true;
    }
  }
  if (!cooldown_.Fires(trigger.tensor.empty() ? WithoutNumbers(trigger.reason) : trigger.reason, trigger.step))
    return false;
  ++stats_.triggers;
  // It is refused only by a disk so far behind that steps are being dropped, which is reported.
  std::ignore = writer_.queue().PushNote(PinRequest{trigger.step, trigger.reason, trigger.tensor});
  Event event = {.kind = EventKind::kTrigger, .name = trigger.reason, .count = 1, .detail = trigger.tensor};
  if (slot != nullptr) {
    slot->triggered.events.push_back(std::move(event));
    slot->triggered.wants_parameters = true;
  } else {
    AddLateEvent(std::move(event), trigger.step, lock);
  }
  fired.push_back(std::move(trigger));
  return true;
}

void Recording::KeepShadows(Slot& slot, Lock& lock) {
  if (slot.triggered.updated) return;
  const int64_t previous = slot.step->previous();
  const Borrowed borrowed(*this, slot, lock);
  shadows_.ForEachOf(previous, [&](const std::string& parameter, const TensorView& value) {
    const std::string name = parameter + std::string(kBeforeSuffix);
    const OpRecord op = {.name = name, .outputs = {&value, 1}, .kind = Kind::kBefore};
    TensorRow row = {
        .summary = {}, .rank = static_cast<uint8_t>(value.shape.size()), .dtype = value.dtype, .change = {}};
    Triggers none;
    Lock relocked(mutex_);
    if (name.size() > kMaxNameBytes || !ClaimParameter(slot, op)) return;
    SummarizeInStep(slot, op, row, relocked);
    Add(slot, op, LoggedAs::kTensor, {&row, 1}, none, relocked);
  });
}

bool Recording::ClaimParameter(Slot& slot, const OpRecord& op) {
  Triggered& triggered = slot.triggered;
  if (!triggered.wants_parameters && !op.keep) return false;
  std::string_view name = op.name;
  if (op.kind == Kind::kBefore && name.ends_with(kBeforeSuffix)) name.remove_suffix(kBeforeSuffix.size());
  const bool has_one = triggered.kept_before.contains(name);
  if (has_one && (op.kind == Kind::kBefore || !triggered.by_request)) return false;
  const uint64_t bytes = op.keep ? 0 : BytesIn(op.outputs[0]);  // The budget has room for a snapshot.
  if (triggered.parameter_bytes + bytes > budget_ / 16 * kSixteenthsForParameters) {
    if (has_one) return false;
    if (op.kind == Kind::kParameter) {
      slot.step->NoteLostValue(kTooLargeForTrigger);
      triggered.refused_bytes += bytes;
    }
    return false;
  }
  triggered.parameter_bytes += bytes;
  if (op.kind == Kind::kBefore) triggered.kept_before.emplace(name);
  return true;
}

void Recording::CloseTriggers(Slot& slot, Triggers& fired, Lock& lock) {
  Triggered& triggered = slot.triggered;
  for (const auto& [stream, task] : std::exchange(triggered.early_overflows, {})) {
    WatchOverflow(&slot, slot.number, {.stream = stream, .task = task}, fired, lock);
  }
  for (Event& event : triggered.events) std::ignore = slot.step->Add(std::move(event));
  if (!triggered.kept_before.empty() && slot.number != kInitialStep) {
    const Event mark = {.kind = EventKind::kStateKept, .count = static_cast<uint64_t>(slot.number)};
    std::ignore =
        writer_.queue().PushNote(LateEvent{slot.step->previous(), mark});  // They are in this step all the same.
  }
  if (triggered.refused_bytes > 0 && !std::exchange(warned_of_parameters_, true)) {
    const Borrowed borrowed(*this, slot, lock);
    faults().Warn(fmt::format("the trigger in step {} could not keep all parameters. That takes a budget of {}",
                              slot.number,
                              FormatByteSize((triggered.parameter_bytes + triggered.refused_bytes) /
                                             kSixteenthsForParameters * 16 * 21 / 20)));
  }
  if (!policy_.rules().empty()) live_rules_.ForgetBefore(slots_.front().number - 1);
}

bool Recording::Fire(std::string_view reason) {
  Lock lock(mutex_);
  if (closed_) return false;
  Slot* slot = CurrentSlot();
  const int64_t step = slot != nullptr ? slot->number : last_begun_;
  if (slot != nullptr && !slot->step) slot = nullptr;
  Triggers fired;
  NoteHit(slot, {std::string(reason.empty() ? "unnamed" : reason.substr(0, kMostReasonBytes)), step}, fired, lock);
  if (fired.empty()) return false;
  if (slot != nullptr) {
    slot->triggered.by_request = true;
    KeepShadows(*slot, lock);
  }
  lock.unlock();
  faults().Warn(writer_.writer().announcer().OfReason(fired[0].reason, step));
  return true;
}

bool Recording::WantsParametersBefore() {
  const std::lock_guard lock(mutex_);
  const Slot* slot = CurrentSlot();
  return slot != nullptr && slot->triggered.wants_parameters && !slot->triggered.updated;
}

void Recording::Announce(const Triggers& fired) {
  for (const Trigger& trigger : fired) {
    faults().Warn(writer_.writer().announcer().OfRule(trigger));
    try {
      if (on_trigger_) on_trigger_(trigger);
    } catch (const std::exception& exception) {
      faults().Report("on_trigger", Invalid("on_trigger threw an exception: {}", exception.what()));
    } catch (...) {
      faults().Report("on_trigger", Invalid("on_trigger threw an exception"));
    }
  }
}

void Recording::WarnUndecided(const std::vector<uint32_t>& rules, std::string_view tensor) {
  for (const uint32_t rule : rules) {
    if (warned_undecided_[rule].exchange(true)) continue;
    faults().Warn(fmt::format("trigger '{}' needs values of {} that are not at hand, so it may miss a hit there",
                              policy_.rules()[rule].text, tensor));
  }
}

}  // namespace steptape
