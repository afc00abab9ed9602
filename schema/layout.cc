#include "schema/layout.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/selector.h"
#include "schema/implied.h"
#include "schema/limits.h"

namespace steptape {
namespace {

bool IsPermutation(const std::vector<uint32_t>& order, size_t size) {
  std::vector<bool> seen(size);
  for (const uint32_t index : order) {
    if (index >= size || seen[index]) return false;
    seen[index] = true;
  }
  return order.size() == size;
}

}  // namespace

Result<std::shared_ptr<const Layout>> Layout::Make(std::vector<std::shared_ptr<const Program>> programs,
                                                   std::vector<uint32_t> order, std::vector<std::string> scalars) {
  const Error malformed = {ErrorCode::kDamaged, "its commit does not fit its programs"};
  auto layout = std::make_shared<Layout>();
  layout->programs_ = std::move(programs);
  layout->order_ = std::move(order);
  layout->scalars_ = std::move(scalars);
  for (const std::string& name : layout->scalars_) {
    Node& node = layout->scalar_program_.nodes.emplace_back();
    node.name = name;
    node.kind = Kind::kLogged;
    node.outputs = 1;
    AddImpliedMeaning(node);
  }

  std::vector<Entry> stored;
  const auto add_nodes = [&](const Program& program) {
    for (const Node& node : program.nodes) {
      stored.push_back({&node, &program.graph, 0, layout->rows_, 0, 0});
      layout->rows_ += node.outputs;
    }
  };
  for (const std::shared_ptr<const Program>& program : layout->programs_) {
    add_nodes(*program);
    if (std::max<size_t>(stored.size(), layout->rows_) > kMaxTensorsPerStep) return malformed;
  }
  if (!layout->order_.empty() && !IsPermutation(layout->order_, stored.size())) return malformed;
  const size_t ordered = layout->order_.size();
  add_nodes(layout->scalar_program_);

  layout->entries_.reserve(stored.size());  // calls_ points into it.
  const auto append_if = [&](bool (*wanted)(Kind)) {
    for (size_t i = 0; i < stored.size(); ++i) {
      const Entry& entry = stored[i < ordered ? layout->order_[i] : i];
      if (wanted(entry.node->kind)) layout->Append(entry);
    }
    return layout->entries_.size();
  };
  layout->op_count_ = append_if([](Kind kind) { return !IsHeld(kind); });
  layout->listed_count_ = append_if([](Kind kind) { return IsHeld(kind) && IsListed(kind); });
  append_if([](Kind kind) { return !IsListed(kind); });
  return {std::move(layout)};
}

void Layout::Append(const Entry& entry) {
  std::vector<const Entry*>& calls = calls_[entry.node->name];
  const auto last_in_graph =
      std::find_if(calls.rbegin(), calls.rend(), [&](const Entry* call) { return *call->graph == *entry.graph; });
  Entry& added = entries_.emplace_back(entry);
  added.position = entries_.size() - 1;
  added.call = calls.size();
  added.call_in_graph = last_in_graph == calls.rend() ? 0 : (*last_in_graph)->call_in_graph + 1;
  calls.push_back(&added);
  if (added.node->Has(Effect::kUpdate)) updates_.push_back(&added);
  if (!added.node->owner.empty()) owned_[added.node->owner].push_back(&added);
}

bool Layout::IsMadeOf(const std::vector<std::shared_ptr<const Program>>& programs, const std::vector<uint32_t>& order,
                      const std::vector<std::string>& scalars) const {
  return programs == programs_ && order == order_ && scalars == scalars_;
}

std::span<const Entry* const> Layout::Calls(std::string_view name) const {
  const auto found = calls_.find(name);
  if (found == calls_.end()) return {};
  return found->second;
}

std::pair<std::span<const Entry* const>, uint32_t> Layout::CallsAndSlot(std::string_view tensor) const {
  const std::span<const Entry* const> whole = Calls(tensor);
  const std::optional<NameAndSlot> split = whole.empty() ? SplitSlot(tensor) : std::nullopt;
  if (!split) return {whole, 0};
  return {Calls(split->name), split->slot};
}

const Entry* Layout::Resolve(const Edge& edge, const Entry& user) const {
  const std::span<const Entry* const> calls = CallsAndSlot(edge.tensor).first;
  if (calls.empty() || calls.back()->position >= listed_count_) return nullptr;
  if (edge.call != kLatestCall) return static_cast<size_t>(edge.call) < calls.size() ? calls[edge.call] : nullptr;
  const auto later = std::ranges::lower_bound(calls, user.position, {}, &Entry::position);
  if (later != calls.begin()) return *(later - 1);
  return IsHeld(calls.back()->node->kind) ? calls.back() : nullptr;
}

std::span<const Entry* const> Layout::OwnedBy(std::string_view parameter) const {
  const auto found = owned_.find(parameter);
  if (found == owned_.end()) return {};
  return found->second;
}

const Entry* Layout::LastOwned(std::string_view parameter, TensorRole role) const {
  const std::span<const Entry* const> owned = OwnedBy(parameter);
  const auto last = std::find_if(owned.rbegin(), owned.rend(),
                                 [&](const Entry* entry) { return entry->node->Is(role) && entry->node->outputs > 0; });
  return last == owned.rend() ? nullptr : *last;
}

const Entry* Layout::LastUpdateOf(const Entry& parameter) const {
  const Meaning& meaning = parameter.node->meaning;
  const auto last = std::find_if(updates_.rbegin(), updates_.rend(), [&](const Entry* update) {
    return meaning.trainable == Flag::kUnknown || update->node->meaning.optimizer == meaning.optimizer;
  });
  return last == updates_.rend() ? nullptr : *last;
}

const Entry& Layout::TotalOf(const Entry& gradient) const {
  const std::span<const Entry* const> calls = Calls(gradient.node->name);
  const Entry* parameter = calls.size() > 1 ? OwnerOf(gradient) : nullptr;
  const Entry* update = parameter != nullptr ? LastUpdateOf(*parameter) : nullptr;
  const auto later =
      update != nullptr ? std::ranges::lower_bound(calls, update->position, {}, &Entry::position) : calls.end();
  const Entry& last = later == calls.begin() ? *calls.back() : **(later - 1);
  return last.node->Has(Effect::kInPlace) && last.call > 0 ? *calls[last.call - 1] : last;
}

const Entry& Layout::UsualCallOf(const Entry& entry) const {
  if (entry.node->kind == Kind::kGradient) return TotalOf(entry);
  const std::span<const Entry* const> calls = Calls(entry.node->name);
  const auto trained = std::ranges::find_if(calls, [](const Entry* call) { return !IsSidePass(*call->graph); });
  return *(calls.empty() ? &entry : trained != calls.end() ? *trained : calls.front());
}

const Entry* Layout::OwnerOf(const Entry& entry) const {
  const std::span<const Entry* const> calls = Calls(entry.node->owner);
  return !calls.empty() && calls.back()->node->kind == Kind::kParameter ? calls.back() : nullptr;
}

const Entry& Layout::EndOf(const Entry& held) const {
  const Entry* written = LastOwned(held.node->name, TensorRole::kLaterWrite);
  return *(written != nullptr ? written : &held);
}

const Node& Layout::NodeWithSourceOf(const Entry& entry) const {
  const Entry* forward = entry.node->source.empty() ? Resolve(entry.node->forward, entry) : nullptr;
  return *(forward != nullptr ? forward : &entry)->node;
}

Place Layout::PlaceOf(const Entry& entry, uint32_t slot, int64_t step, const SegmentId& segment) const {
  const Node &node = *entry.node, &with_source = NodeWithSourceOf(entry);
  return {.step = step,
          .attempt = segment.attempt,
          .rank = segment.rank,
          .tensor = TensorName(node.name, slot, node.outputs),
          .call = entry.call,
          .op_type = node.type,
          .scope = node.scope,
          .phase = node.phase,
          .source = with_source.source,
          .lines = with_source.lines,
          .graph = *entry.graph};
}

Overflows ResolveOverflows(const Layout& layout, const std::vector<Event>& events) {
  Overflows overflows;
  std::map<std::pair<int32_t, int64_t>, bool> matched;
  for (const Event& event : events) {
    if (event.kind == EventKind::kOverflow) matched[{event.stream, event.task}] = false;
  }
  if (matched.empty()) return overflows;
  for (const Entry& op : layout.ops()) {
    const auto report = op.node->task == kNoId ? matched.end() : matched.find({op.node->stream, op.node->task});
    if (report == matched.end()) continue;
    report->second = true;
    overflows.positions.push_back(op.position);
  }
  for (const auto& [ids, found] : matched) {
    if (!found) overflows.unmatched.push_back({.kind = EventKind::kOverflow, .stream = ids.first, .task = ids.second});
  }
  return overflows;
}

std::string UnrecordedOpName(const Event& report) {
  return fmt::format("(unrecorded op, stream {} task {})", report.stream, report.task);
}

}  // namespace steptape
