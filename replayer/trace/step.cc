#include "replayer/trace/step.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "schema/limits.h"
#include "schema/recipe.h"

namespace steptape {
namespace {

// A trace has a reason only as a sentence, so these words of its writers are part of the format.
constexpr std::array<std::pair<Skip, std::string_view>, 4> kSkipPhrases = {{
    {Skip::kUndefined, "is a workspace"},
    {Skip::kUndefined, "be uninitialised"},
    {Skip::kLeftOut, "include or exclude"},
    {Skip::kInFlight, "is still under way"},
}};

double LoggedScalar(const Step& step, size_t index) {
  for (const Event& event : step.events) {
    if (event.kind == EventKind::kScalar && index-- == 0) return event.value;
  }
  return Summary::kNothing;
}

}  // namespace

std::vector<std::string> LossesOf(const Step& step) {
  std::vector<std::string> losses;
  if (!step.incomplete.empty()) losses.push_back("part of the step is missing: " + step.incomplete);
  for (const Event& event : step.events) {
    if (event.kind == EventKind::kLoss && event.name == kLostSteps)
      losses.push_back("steps next to it were dropped: " + event.detail);
  }
  return losses;
}

std::vector<std::string> OverflowsWithoutTensor(const Step& step) {
  std::vector<std::string> names;
  for (const uint32_t position : step.overflowed) {
    if (const Node& op = *step.layout->entries()[position].node; op.outputs == 0) names.push_back(op.name);
  }
  for (const Event& report : step.unmatched_overflows) names.push_back(UnrecordedOpName(report));
  return names;
}

std::map<std::string, uint64_t> ThinnedCallsOf(const Step& step, uint32_t up_to_position) {
  std::map<std::string, uint64_t> calls;
  for (const Event& event : step.events) {
    if (event.kind == EventKind::kThinned && event.task <= up_to_position) calls[event.name] += event.count;
  }
  return calls;
}

bool HasParts(const Step& step) {
  return std::ranges::any_of(step.placements, [](const auto& placement) { return placement->is_cut(); });
}

std::vector<Turn> TurnsIn(const Step& step) {
  std::map<std::string_view, std::map<int64_t, uint32_t>> groups;
  std::vector<Turn> turns;
  for (const CollectiveOp& op : step.tensors.collectives) {
    std::map<int64_t, uint32_t>& indexes = groups[op.group];
    turns.push_back({indexes.try_emplace(op.sequence, indexes.size()).first->second});
  }
  for (size_t i = 0; i < turns.size(); ++i) turns[i].count = groups[step.tensors.collectives[i].group].size();
  return turns;
}

const CollectiveOp* CollectiveOf(const Step& step, const Entry& entry) {
  const std::vector<CollectiveOp>& all = step.tensors.collectives;
  const auto found = std::ranges::lower_bound(all, entry.position, {}, &CollectiveOp::position);
  return found != all.end() && found->position == entry.position && !IsHeld(entry.node->kind) ? &*found : nullptr;
}

Place PlaceIn(const Step& step, std::string name) {
  return {step.number, step.segment.attempt, step.segment.rank, std::move(name), 0, "", "", Phase::kForward, ""};
}

std::string Tensor::name() const { return TensorName(node().name, slot_, node().outputs); }

Place Tensor::place() const {
  Place place = step_->layout->PlaceOf(*entry_, slot_, step_->number, step_->segment);
  place.whole = is_whole();
  return place;
}

const KeptValue* Tensor::kept_value() const {
  const auto found = std::ranges::lower_bound(step_->values, row_index(), {}, &KeptValue::row);
  return found != step_->values.end() && found->row == row_index() ? &*found : nullptr;
}

bool Tensor::Equals(const Tensor& other) const {
  return !row().skipped() && row().dtype == other.row().dtype &&
         row().summary.fingerprint == other.row().summary.fingerprint && std::ranges::equal(shape(), other.shape());
}

bool Tensor::WasSkippedAs(Skip skip) const {
  if (!row().skipped()) return false;
  const std::string why = WhyNotRecorded();
  return std::ranges::any_of(kSkipPhrases, [&](const auto& phrase) {
    return phrase.first == skip && why.find(phrase.second) != std::string::npos;
  });
}

bool Tensor::is_kept() const {
  if (is_whole()) return !row().skipped() && step_->joined.at(row_index()).empty();
  return !row().skipped() && (is_logged_scalar() || byte_size() == 0 || kept_value() != nullptr);
}

bool Tensor::has_values() const { return is_kept() || Fetched().ok(); }

Result<std::shared_ptr<const Bytes>> Tensor::Fetched() const {
  ValueSource* source = is_whole() ? step_->joiner.get() : step_->files->value_source();
  if (source == nullptr || row().skipped()) return Error{ErrorCode::kNotRecorded, ""};
  return source->Fetch(*this);
}

std::string Tensor::WhyNotRecorded() const {
  if (row().skipped()) {
    const auto& reasons = step_->tensors.skip_reasons;
    const auto found =
        std::ranges::lower_bound(reasons, row_index(), {}, [](const auto& reason) { return reason.first; });
    if (found == reasons.end() || found->first != row_index()) return step_->incomplete;
    return is_whole() ? found->second : "it was skipped: " + found->second;
  }
  const auto fetched = Fetched();
  if (fetched.ok() || fetched.error().message.empty()) return WhyNotKept();
  return (is_whole() ? "" : "its values were not kept, and cannot be recomputed: ") + fetched.error().message;
}

std::string Tensor::WhyNotKept() const {
  if (is_whole()) return step_->joined.at(row_index());
  if (row().summary.unknown != 0) return "its dump has only some of its statistics, and no values";
  if (std::ranges::binary_search(step_->removed_rows, row_index())) return step_->why_removed;
  const auto dropped = std::ranges::find_if(
      step_->events, [](const Event& event) { return event.kind == EventKind::kLoss && event.name == kLostValues; });
  if (dropped != step_->events.end()) return "its values were not kept, or were dropped: " + dropped->detail;
  if (!step_->layout->Calls(kRecipeName).empty())
    return "its values were not kept. --recompute or recompute=True gives them";
  return "its values were not kept. Select it with keep, and the step with keep_steps";
}

Error Tensor::NotRecorded() const {
  return MakeError(ErrorCode::kNotRecorded, "{} in step {} is not recorded: {}", name(), FormatStep(step_->number),
                   WhyNotRecorded());
}

uint64_t Tensor::block_count() const { return DivideRoundingUp(byte_size(), kValueBlockBytes); }

Result<Bytes> Tensor::ReadBlock(uint64_t index) const {
  if (!is_kept() || is_whole()) {
    const Result<std::shared_ptr<const Bytes>> all = Fetched();
    if (!all.ok()) return all.error().code == ErrorCode::kDamaged ? all.error() : NotRecorded();
    const ByteSpan rest = ByteSpan(**all).subspan(std::min<uint64_t>(index * kValueBlockBytes, (*all)->size()));
    return Bytes(rest.begin(), rest.begin() + std::min<ptrdiff_t>(std::ssize(rest), kValueBlockBytes));
  }
  if (is_logged_scalar()) {
    const double value = LoggedScalar(*step_, row_index() - step_->layout->stored_rows());
    return Bytes(BytesOf(value).begin(), BytesOf(value).end());
  }
  Result<Bytes> block = step_->files->ReadBlock(kept_value()->segment, kept_value()->blocks.at(index));
  if (block.ok() && block->size() != std::min<uint64_t>(kValueBlockBytes, byte_size() - index * kValueBlockBytes)) {
    block = Error{ErrorCode::kDamaged, "a block has the wrong size"};
  }
  if (block.ok()) return block;
  return Within(fmt::format("the values of {} in step {} are lost", name(), FormatStep(step_->number)), block.error());
}

Result<Bytes> Tensor::ReadValues() const {
  if (!has_values()) return NotRecorded();
  Bytes values;
  for (uint64_t i = 0; i < block_count(); ++i) {
    STEPTAPE_ASSIGN(Bytes block, ReadBlock(i));
    if (block_count() == 1) return block;
    values.reserve(byte_size());
    values.insert(values.end(), block.begin(), block.end());
  }
  return values;
}

Result<Tensor> FindTensor(const Step& step, std::string_view name, std::optional<uint32_t> call) {
  const auto [calls, slot] = step.layout->CallsAndSlot(name);
  const auto missing = [&](std::string_view why) {
    return MakeError(ErrorCode::kNotFound, "step {} has no tensor '{}'{}", FormatStep(step.number), name, why);
  };
  if (calls.empty()) return missing("");
  const size_t index = call ? *call : step.layout->UsualCallOf(*calls.back()).call;
  if (index >= calls.size())
    return missing(fmt::format(" in call {}: it has {}, counted from 0", index, Counted(calls.size(), "call")));
  if (slot >= calls[index]->node->outputs)
    return missing(": the op has " + Counted(calls[index]->node->outputs, "output"));
  return Tensor(step, *calls[index], slot);
}

std::optional<double> LoggedNumber(const Step& step, std::string_view name) {
  const std::span<const Entry* const> calls = step.layout->Calls(name);
  if (calls.empty() || calls.back()->node->outputs != 1) return std::nullopt;
  const Summary* summary = Tensor(step, *calls.back(), 0).summary();
  return summary != nullptr && summary->count == 1 && summary->all_finite() ? std::optional(summary->max)
                                                                            : std::nullopt;
}

std::optional<Tensor> SameTensorIn(const Step& step, const Tensor& tensor) {
  if (step.layout == tensor.step().layout) return Tensor(step, tensor.entry(), tensor.slot());
  const std::span<const Entry* const> calls = step.layout->Calls(tensor.node().name);
  if (calls.empty()) return std::nullopt;
  const size_t call = IsHeld(tensor.node().kind) ? calls.size() - 1 : tensor.entry().call;
  if (call >= calls.size() || calls[call]->node->kind != tensor.node().kind ||
      tensor.slot() >= calls[call]->node->outputs) {
    return std::nullopt;
  }
  return Tensor(step, *calls[call], tensor.slot());
}

std::string ArgumentsOf(const Step& step, const Entry& entry) {
  std::string_view rest = IsHeld(entry.node->kind) ? "" : std::string_view(step.tensors.arguments);
  for (uint32_t i = 0; i < entry.position && !rest.empty(); ++i) {
    rest.remove_prefix(std::min(rest.find('\0'), rest.size() - 1) + 1);
  }
  return ValidUtf8(rest.substr(0, rest.find('\0')));
}

std::string DescribeNonFinite(const Summary& summary) {
  std::vector<std::string> parts;
  for (const auto& [count, what] :
       {std::pair(summary.nan, "NaN"), {summary.positive_inf, "+Inf"}, {summary.negative_inf, "-Inf"}}) {
    if (count == 0) continue;
    parts.push_back(
        fmt::format("{} {}", summary.lacks(Summary::kNonFiniteCounts) ? "some" : std::to_string(count), what));
  }
  return Join(parts, ", ");
}

}  // namespace steptape
