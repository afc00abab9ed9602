#include "recorder/steps/open_step.h"

#include <algorithm>

#include "core/strided.h"
#include "recorder/base/environment.h"
#include "schema/limits.h"

namespace steptape {
namespace {

// The allocator hands back memory that the writer's core has just read. Claiming it well ahead hides that transfer,
// which the next unlock would otherwise wait for.
template <typename T>
void PrefetchForAppending(const std::vector<T>& items) {
  constexpr size_t kAhead = 8, kCacheLine = 64;
  if (items.size() + kAhead >= items.capacity()) return;
  const auto* item = reinterpret_cast<const char*>(items.data() + items.size() + kAhead);
  for (size_t offset = 0; offset < sizeof(T); offset += kCacheLine) __builtin_prefetch(item + offset, /*rw=*/1);
}

// The stride of a dimension of size 1 says nothing.
bool IsRowMajor(const TensorView& view) {
  uint64_t expected = 1;
  for (size_t axis = view.strides.size(); axis-- > 0; expected *= view.shape[axis]) {
    if (view.shape[axis] > 1 && std::cmp_not_equal(view.strides[axis], expected)) return ElementCount(view.shape) == 0;
  }
  return true;
}

std::string SkipReason(const TensorView& view) {
  return view.skipped.empty() ? Validate(view).error().message : std::string(view.skipped.substr(0, kMaxNameBytes));
}

}  // namespace

OpenStep::OpenStep(int64_t number, StepFacts facts, std::shared_ptr<NodeTable> table, const StepSize& expected)
    : captured_(std::make_unique<CapturedStep>()) {
  captured_->number = number;
  captured_->facts = std::move(facts);
  captured_->table = std::move(table);
  captured_->nodes.reserve(expected.nodes);
  captured_->tensors.rows.reserve(expected.rows);
  captured_->tensors.dimensions.reserve(expected.dimensions);
  captured_->tensors.arguments.reserve(expected.arguments);
}

CapturedNode OpenStep::Identify(const OpRecord& op, const Added& added) {
  CapturedNode node = {added.known, op.task, op.stream, added.first_row};
  const auto output = std::ranges::find_if(op.outputs, [](const TensorView& view) { return !view.device.is_host(); });
  if (output == op.outputs.end() || IsHeld(op.kind) || op.task != kNoId) return node;
  auto stream = op.stream == kNoId ? std::ranges::find(streams_, output->device.stream, &DeviceStream::handle)
                                   : std::ranges::find(streams_, op.stream, &DeviceStream::id);
  if (stream == streams_.end()) {
    const auto id = op.stream == kNoId ? static_cast<int32_t>(streams_.size()) : op.stream;
    stream = streams_.insert(stream, {output->device.stream, id, 0});
  }
  node.stream = stream->id;
  node.task = stream->tasks++;
  return node;
}

OpenStep::Added OpenStep::Add(const OpRecord& op, const KnownNode* known, std::span<const TensorRow> rows) {
  TensorTable& table = captured_->tensors;
  // Half of the step is held back for the training pass, its gradients and its parameters.
  if (const size_t size = std::max(table.rows.size() + rows.size(), captured_->nodes.size() + 1);
      size > kMaxTensorsPerStep / 2 &&
      (size > kMaxTensorsPerStep || IsSidePass(known != nullptr ? known->graph : op.origin.graph)))
    return {};
  PrefetchForAppending(table.rows);
  PrefetchForAppending(table.dimensions);
  PrefetchForAppending(captured_->nodes);
  const Added added = {known != nullptr ? known : &captured_->table->Intern(op),
                       static_cast<uint32_t>(table.rows.size())};
  const size_t arguments_size = table.arguments.size();
  try {
    if (!IsHeld(op.kind)) {
      if (!op.arguments.empty()) {
        table.arguments += op.arguments.substr(0, std::min<size_t>(op.arguments.find('\0'), kMaxArgumentBytes));
      }
      table.arguments.push_back('\0');
    }
    for (uint32_t slot = 0; slot < rows.size(); ++slot) {
      TensorRow& row = table.rows.emplace_back(rows[slot]);
      row.first_dimension = table.dimensions.size();
      if (row.skipped()) table.skip_reasons.emplace_back(added.first_row + slot, SkipReason(op.outputs[slot]));
      const TensorView& output = op.outputs[slot];
      for (const int64_t size : output.shape.first(row.rank)) table.dimensions.push_back(size);
      if (!row.skipped() && !output.placement.empty()) table.Place(row, output.placement, output.whole_shape);
      if (row.skipped() || IsRowMajor(output)) continue;
      row.first_stride = table.dimensions.size();
      for (const int64_t stride : output.strides) table.dimensions.push_back(stride);
    }
    if (const Collective* exchange = op.collective) {
      table.collectives.push_back({positions_, std::string(exchange->group), std::string(exchange->ranks),
                                   exchange->sequence, exchange->completed});
    }
    captured_->nodes.push_back(Identify(op, added));
  } catch (const std::bad_alloc&) {  // Rows without their node would shift all later ones.
    table.rows.resize(added.first_row);
    table.arguments.resize(arguments_size);
    std::erase_if(table.skip_reasons, [&](const auto& reason) { return reason.first >= added.first_row; });
    std::erase_if(table.collectives, [&](const CollectiveOp& added_op) { return added_op.position == positions_; });
    throw;
  }
  positions_ += IsHeld(op.kind) ? 0 : 1;
  return added;
}

bool OpenStep::Add(Event event) {
  if (captured_->events.size() >= kMaxEventsPerStep) return false;
  captured_->events.push_back(std::move(event));
  return true;
}

std::optional<size_t> OpenStep::AddOwed(Event event) {
  if (!Add(std::move(event))) return std::nullopt;
  const size_t index = *owed_events_.insert(captured_->events.size() - 1).first;
  ++holds_;
  return index;
}

bool OpenStep::Settle(size_t event, double value) {
  if (owed_events_.erase(event) == 0) return false;
  --holds_;
  captured_->events[event].value = value;
  return true;
}

void OpenStep::WriteOffEvent(size_t event, std::string_view reason) {
  if (!Settle(event, 0)) return;
  lost_events_.insert(event);
  NoteLostRecord(reason);
}

void OpenStep::DropOwedEvents(std::vector<Event>& events) const {
  size_t kept = 0;
  for (size_t i = 0; i < events.size(); ++i) {
    if (!owed_events_.contains(i) && !lost_events_.contains(i)) std::swap(events[kept++], events[i]);
  }
  events.resize(kept);
}

bool OpenStep::IsLike(uint32_t row, const TensorView& value) const {
  const TensorTable& table = captured_->tensors;
  return row < table.rows.size() && table.rows[row].dtype == value.dtype && table.rows[row].placement == 0 &&
         ElementCount(table.shape(table.rows[row])) == ElementCount(value.shape);
}

void OpenStep::NoteOwed(uint32_t row, OwedRow owed) {
  const bool holds_step = owed.holds_step;
  owed_.emplace(row, std::move(owed));
  holds_ += holds_step ? 1 : 0;
}

OwedRow* OpenStep::Owed(uint32_t row) {
  const auto found = owed_.empty() ? owed_.end() : owed_.find(row);
  return found == owed_.end() ? nullptr : &found->second;
}

const CapturedNode& OpenStep::NodeOf(uint32_t row) const {
  return *(std::ranges::upper_bound(captured_->nodes, row, {}, &CapturedNode::first_row) - 1);
}

const CapturedNode* OpenStep::NodeWith(int32_t stream, int64_t task) const {
  const auto found = std::find_if(captured_->nodes.rbegin(), captured_->nodes.rend(), [&](const CapturedNode& node) {
    return node.task != kNoId && node.stream == stream && node.task == task;
  });
  return found == captured_->nodes.rend() ? nullptr : &*found;
}

bool OpenStep::Fits(uint32_t row, const TensorView& value) const {
  const TensorTable& table = captured_->tensors;
  return owed_.contains(row) && table.rows[row].dtype == value.dtype &&
         std::ranges::equal(table.shape(table.rows[row]), value.shape);
}

bool OpenStep::Settle(uint32_t row, const Summary& summary, uint64_t own_fingerprint,
                      const std::optional<Change>& change) {
  if (!owed_.contains(row)) return false;
  TensorRow& settled = captured_->tensors.rows[row];
  const uint64_t count = ElementCount(captured_->tensors.shape(settled)).value_or(0) * NumbersPerElement(settled.dtype);
  uint64_t uncounted = count;
  for (const uint64_t part :
       {summary.nan, summary.positive_inf, summary.negative_inf, summary.zero, summary.negative}) {
    if (__builtin_sub_overflow(uncounted, part, &uncounted)) return false;
  }
  if (summary.count != count) return false;
  settled.summary = summary;
  settled.own_fingerprint = own_fingerprint;
  settled.change = change;
  holds_ -= owed_.extract(row).mapped().holds_step ? 1 : 0;
  ++settled_;
  return true;
}

bool OpenStep::WriteOff(uint32_t row, std::string_view reason) {
  if (!owed_.contains(row)) return false;
  captured_->tensors.skip_reasons.emplace_back(row, reason.substr(0, kMaxNameBytes));
  captured_->tensors.rows[row] = {};
  const OwedRow owed = std::move(owed_.extract(row).mapped());
  holds_ -= owed.holds_step ? 1 : 0;
  for (const uint32_t repeat : owed.repeats) WriteOff(repeat, reason);
  return true;
}

void OpenStep::GiveUp(std::string_view reason) {
  if (!is_held()) return;
  NoteLostRecord(reason);
  while (!owed_.empty()) WriteOff(owed_.begin()->first, reason);
  while (!owed_events_.empty()) WriteOffEvent(*owed_events_.begin(), reason);
  holds_ = 0;
}

bool OpenStep::DropTentative(std::string_view graph, uint64_t calls) {
  using enum TentativeOps::Outcome;
  if (!tentative_.is_open()) return false;
  const uint32_t first_row = tentative_.first_row(), position = tentative_.first_position();
  if (std::ranges::any_of(owed_, [&](const auto& owed) { return owed.first >= first_row; })) {
    tentative_.Keep();
    return false;
  }
  const TentativeOps::Outcome outcome = tentative_.End(*captured_, graph);
  if (outcome == kKept) return false;
  if (outcome == kDroppedWithNews) NoteLostRecord("too many calls without gradients had a NaN or Inf to keep them all");
  positions_ = position;
  // Passes that take turns have one event each, until an op stays in the step.
  std::erase_if(last_thinnings_, [&](size_t event) { return captured_->events[event].task != position; });
  const auto same_pass =
      std::ranges::find_if(last_thinnings_, [&](size_t event) { return captured_->events[event].name == graph; });
  if (same_pass != last_thinnings_.end()) {
    captured_->events[*same_pass].count += calls;
  } else if (calls > 0 &&
             Add({.kind = EventKind::kThinned, .name = std::string(graph), .task = position, .count = calls})) {
    last_thinnings_.push_back(captured_->events.size() - 1);
  }
  return true;
}

bool OpenStep::HasSuspect(bool mild) const {
  return std::ranges::count(captured_->suspects, mild, &Suspect::is_mild) > 0;
}

void OpenStep::NoteLostRecord(std::string_view cause) {
  if (lost_records_++ == 0) first_cause_ = cause.substr(0, kMaxNameBytes);
}

StepSize OpenStep::size() const {
  const TensorTable& table = captured_->tensors;
  return {captured_->nodes.size(), table.rows.size(), table.dimensions.size(), table.arguments.size()};
}

std::unique_ptr<CapturedStep> OpenStep::Draft() const {
  auto draft = std::make_unique<CapturedStep>(*captured_);
  for (const auto& [row, owed] : owed_) {
    draft->tensors.rows[row] = {};
    draft->tensors.skip_reasons.emplace_back(row, "its device had not delivered it yet");
  }
  std::ranges::sort(draft->tensors.skip_reasons);
  DropOwedEvents(draft->events);
  draft->kept_rows.clear();
  draft->suspects.clear();
  draft->facts.interrupted = true;
  draft->facts.end_ns = NowNs();
  return draft;
}

void OpenStep::NoteEnd(bool interrupted) {
  captured_->facts.interrupted = interrupted;
  if (captured_->facts.end_ns == 0) captured_->facts.end_ns = NowNs();
}

std::unique_ptr<CapturedStep> OpenStep::Finish() {
  while (!owed_.empty()) WriteOff(owed_.begin()->first, "its device had not delivered it when the step ended");
  if (!lost_events_.empty()) DropOwedEvents(captured_->events);
  std::ranges::sort(captured_->tensors.skip_reasons, {}, [](const auto& reason) { return reason.first; });
  for (const auto& [cause, count] : lost_values_) captured_->events.push_back(LossEvent(kLostValues, count, cause));
  if (lost_records_ > 0) captured_->events.push_back(LossEvent(kLostRecords, lost_records_, first_cause_));
  return std::move(captured_);
}

void ShedSummaries(CapturedStep& step) {
  step.events.push_back(LossEvent(kLostSummaries, step.tensors.rows.size(), kDiskTooSlow));
  step.has_summaries = false;
  step.tensors = {};
  step.kept_rows = std::vector<uint32_t>();
  step.suspects.clear();
}

}  // namespace steptape
