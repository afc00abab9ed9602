#pragma once

#include <deque>
#include <string>
#include <unordered_map>
#include <vector>

#include "core/hash.h"
#include "recorder/capture_policy.h"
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
  // Whether an output of the op has ever held -Inf, and NaN or +Inf. Only the run's threads use these, under the lock.
  mutable bool has_had_negative_inf = false;
  mutable bool has_had_worse = false;
};

// Interns ops, so that recording one that has been seen before copies no text. Not thread-safe.
class NodeTable {
 public:
  explicit NodeTable(const CapturePolicy& policy) : policy_(policy) {}

  // The result lives as long as the table.
  const KnownNode& Intern(const OpRecord& op);
  size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    KnownNode known;
    Entry* successor = nullptr;  // What came next last time. Steps repeat, so this nearly always saves the lookup.
  };
  Entry& Find(const OpRecord& op);

  const CapturePolicy& policy_;
  std::deque<Entry> entries_;
  std::unordered_map<ContentId, Entry*, Hasher> by_id_;
  Entry* last_ = nullptr;
  Bytes key_;
};

}  // namespace steptape
