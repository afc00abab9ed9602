#include "recorder/open_step.h"

#include <algorithm>

#include "core/strided.h"
#include "recorder/environment.h"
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

OpenStep::Added OpenStep::Add(const OpRecord& op, std::span<const TensorRow> rows) {
  TensorTable& table = captured_->tensors;
  if (std::max(table.rows.size() + rows.size(), captured_->nodes.size() + 1) > kMaxTensorsPerStep) return {};
  PrefetchForAppending(table.rows);
  PrefetchForAppending(table.dimensions);
  PrefetchForAppending(captured_->nodes);
  const Added added = {&captured_->table->Intern(op), static_cast<uint32_t>(table.rows.size())};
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
    }
    if (const Collective* exchange = op.collective) {
      table.collectives.push_back({positions_, std::string(exchange->group), std::string(exchange->ranks),
                                   exchange->sequence, exchange->completed});
    }
    captured_->nodes.push_back({added.known, op.task, op.stream, added.first_row});
  } catch (const std::bad_alloc&) {  // Rows without their node would shift all later ones.
    table.rows.resize(added.first_row);
    table.arguments.resize(arguments_size);
    std::erase_if(table.skip_reasons, [&](const auto& reason) { return reason.first >= added.first_row; });
    std::erase_if(table.collectives, [&](const CollectiveOp& known) { return known.position == positions_; });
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

const Summary* OpenStep::SummaryLike(uint32_t row, const TensorView& value) const {
  const TensorTable& table = captured_->tensors;
  const bool like = row < table.rows.size() && table.rows[row].dtype == value.dtype && !owed_.contains(row) &&
                    table.rows[row].placement == 0 &&
                    ElementCount(table.shape(table.rows[row])) == ElementCount(value.shape);
  return like ? &table.rows[row].summary : nullptr;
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

bool OpenStep::Settle(uint32_t row, const Summary& summary, uint64_t own_fingerprint) {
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
  owed_.erase(row);
  return true;
}

bool OpenStep::WriteOff(uint32_t row, std::string_view reason) {
  if (!owed_.contains(row)) return false;
  captured_->tensors.skip_reasons.emplace_back(row, reason.substr(0, kMaxNameBytes));
  captured_->tensors.rows[row] = {};
  owed_.erase(row);
  return true;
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
  for (const uint32_t row : owed_) {
    draft->tensors.rows[row] = {};
    draft->tensors.skip_reasons.emplace_back(row, "its device had not delivered it yet");
  }
  std::ranges::sort(draft->tensors.skip_reasons);
  draft->kept_rows.clear();
  draft->facts.interrupted = true;
  draft->facts.end_ns = NowNs();
  return draft;
}

std::unique_ptr<CapturedStep> OpenStep::Finish(bool interrupted) {
  while (!owed_.empty()) WriteOff(*owed_.begin(), "its device had not delivered it when the step ended");
  std::ranges::sort(captured_->tensors.skip_reasons, {}, [](const auto& reason) { return reason.first; });
  for (const auto& [cause, count] : lost_values_) captured_->events.push_back(LossEvent(kLostValues, count, cause));
  if (lost_records_ > 0) captured_->events.push_back(LossEvent(kLostRecords, lost_records_, first_cause_));
  captured_->facts.interrupted = interrupted;
  if (captured_->facts.end_ns == 0) captured_->facts.end_ns = NowNs();
  return std::move(captured_);
}

void ShedSummaries(CapturedStep& step) {
  step.events.push_back(LossEvent(kLostSummaries, step.tensors.rows.size(), kDiskTooSlow));
  step.has_summaries = false;
  step.tensors = {};
  step.kept_rows = std::vector<uint32_t>();
}

}  // namespace steptape
