#pragma once

#include <atomic>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/hash.h"
#include "recorder/base/capture_policy.h"
#include "schema/model.h"
#include "steptape/recorder.h"

namespace steptape {

// All that repeats about an op from step to step. The writer thread reads it without a lock.
struct KnownNode {
  Node node;  // Without stream and task, which some devices number anew in each step.
  std::string graph;
  ContentId id;
  std::vector<uint32_t> kept_slots;
  std::vector<Watch> watches;
  // The last steps in which an output of the op held only -Inf, and NaN or +Inf. They are used under the steps' lock.
  mutable int64_t last_mild_step = kNoStep;
  mutable int64_t last_worse_step = kNoStep;
};

class NodeRegistry;

// Interns ops, so that recording one that has been seen before copies no text. Not thread-safe.
class NodeTable {
 public:
  // It keeps the registry alive, so that a step that holds this table may point to the nodes of both.
  explicit NodeTable(const CapturePolicy& policy, std::shared_ptr<const NodeRegistry> registry = {})
      : policy_(policy), registry_(std::move(registry)) {}

  // The result lives as long as the table.
  const KnownNode& Intern(const OpRecord& op);
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    KnownNode known;
    Meaning stated;              // Without what is implied.
    Entry* successor = nullptr;  // What came next last time. Steps repeat, so this nearly always saves the lookup.
  };
  Entry& Find(const OpRecord& op);

  const CapturePolicy& policy_;
  const std::shared_ptr<const NodeRegistry> registry_;
  std::deque<Entry> entries_;
  std::unordered_map<ContentId, Entry*, Hasher> by_id_;
  Entry* last_ = nullptr;
  Bytes key_;
};

// The nodes that front ends have registered. They last as long as the recording. Thread-safe.
class NodeRegistry {
 public:
  static constexpr size_t kMostNodes = 1 << 17;

  explicit NodeRegistry(const CapturePolicy& policy) : table_(policy) {}

  // Equal ops get the same id. It gives 0 if the registry is full.
  NodeId Register(const OpRecord& op);
  // Null for an id that it did not give. It takes no lock.
  const KnownNode* Find(NodeId id) const {
    return id - 1 < count_.load(std::memory_order_acquire) ? nodes_[id - 1] : nullptr;
  }

 private:
  std::mutex mutex_;
  NodeTable table_;
  std::unordered_map<const KnownNode*, NodeId> ids_;
  const std::unique_ptr<const KnownNode*[]> nodes_ = std::make_unique_for_overwrite<const KnownNode*[]>(kMostNodes);
  std::atomic<uint64_t> count_ = 0;
};

}  // namespace steptape
