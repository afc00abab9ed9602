#include "recorder/base/node_table.h"

#include <algorithm>
#include <cstring>
#include "schema/implied.h"

namespace steptape {
namespace {

// Most fields are empty, and then this makes no call.
inline bool Same(const std::string& known, std::string_view given) {
  return known.size() == given.size() && (given.empty() || std::memcmp(known.data(), given.data(), given.size()) == 0);
}

bool Describes(const KnownNode& known, const OpRecord& op) {
  const auto same_edge = [](const Edge& edge, const TensorRef& ref) {
    return edge.call == ref.call && Same(edge.tensor, ref.tensor);
  };
  const Node& node = known.node;
  return Same(node.name, op.name) && node.kind == op.kind && node.phase == op.phase &&
         node.outputs == op.outputs.size() && Same(node.type, op.type) && Same(node.scope, op.origin.scope) &&
         Same(node.source, op.origin.source) && Same(node.device, op.origin.device) &&
         Same(known.graph, op.origin.graph) && Same(node.lines.user_source, op.origin.user_source) &&
         Same(node.lines.text, op.origin.source_text) && Same(node.lines.user_text, op.origin.user_text) &&
         Same(node.lines.fused, op.origin.fused) && (op.owner.empty() || Same(node.owner, op.owner)) &&
         same_edge(node.forward, op.forward) && std::ranges::equal(node.inputs, op.inputs, same_edge);
}

ContentId Identify(const OpRecord& op, Bytes& key) {
  key.clear();
  const auto add = [&key](std::string_view text, int64_t number) {
    const int64_t prefix[] = {static_cast<int64_t>(text.size()), number};
    key.insert(key.end(), BytesOf(prefix).begin(), BytesOf(prefix).end());
    key.insert(key.end(), text.begin(), text.end());
  };
  add(op.name, static_cast<int64_t>(op.kind));
  add(op.type, static_cast<int64_t>(op.phase));
  add(op.origin.scope, static_cast<int64_t>(op.outputs.size()));
  for (const std::string_view text : {op.origin.source, op.origin.device, op.origin.graph, op.origin.fused})
    add(text, 0);
  const Meaning& meaning = op.meaning;
  add(op.owner, meaning.effects.bits);
  add(op.origin.source_text, meaning.optimizer);
  add(op.origin.user_source, int64_t{meaning.group} << 8 | static_cast<int64_t>(meaning.role));
  add(op.origin.user_text, static_cast<int64_t>(meaning.trainable) << 8 | static_cast<int64_t>(meaning.training));
  add(op.forward.tensor, op.forward.call);
  for (const TensorRef& input : op.inputs) add(input.tensor, input.call);
  return ContentIdOf(key);
}

}  // namespace

const KnownNode& NodeTable::Intern(const OpRecord& op) {
  Entry* entry = last_ == nullptr ? nullptr : last_->successor;
  if (entry == nullptr || entry->stated != op.meaning || !Describes(entry->known, op)) {
    entry = &Find(op);
    if (last_ != nullptr) last_->successor = entry;
  }
  last_ = entry;
  return entry->known;
}

NodeTable::Entry& NodeTable::Find(const OpRecord& op) {
  const ContentId id = Identify(op, key_);
  if (const auto found = by_id_.find(id); found != by_id_.end()) return *found->second;

  KnownNode known = {.node = {.name = std::string(op.name),
                              .type = std::string(op.type),
                              .scope = std::string(op.origin.scope),
                              .source = std::string(op.origin.source),
                              .device = std::string(op.origin.device),
                              .kind = op.kind,
                              .phase = op.phase,
                              .outputs = static_cast<uint32_t>(op.outputs.size()),
                              .inputs = {},
                              .forward = {std::string(op.forward.tensor), op.forward.call},
                              .meaning = op.meaning,
                              .owner = std::string(op.owner),
                              .lines = {std::string(op.origin.source_text), std::string(op.origin.user_source),
                                        std::string(op.origin.user_text), std::string(op.origin.fused)}},
                     .graph = std::string(op.origin.graph),
                     .id = id,
                     .kept_slots = {},
                     .watches = {}};
  for (const TensorRef& input : op.inputs) known.node.inputs.push_back({std::string(input.tensor), input.call});
  AddImpliedMeaning(known.node);
  for (uint32_t slot = 0; slot < known.node.outputs; ++slot) {
    if (policy_.Keeps(known.node.name, slot, op.kind)) known.kept_slots.push_back(slot);
  }
  known.watches = policy_.WatchesOn(known.node.name, known.node.outputs, op.kind);
  Entry& entry = entries_.emplace_back(Entry{std::move(known), op.meaning});
  by_id_.emplace(id, &entry);
  return entry;
}

NodeId NodeRegistry::Register(const OpRecord& op) {
  const std::lock_guard lock(mutex_);
  if (ids_.size() == kMostNodes) return 0;
  const KnownNode& known = table_.Intern(op);
  const auto [entry, added] = ids_.try_emplace(&known, ids_.size() + 1);
  if (added) {
    nodes_[entry->second - 1] = &known;
    count_.store(entry->second, std::memory_order_release);
  }
  return entry->second;
}

}  // namespace steptape
