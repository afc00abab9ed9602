#pragma once

#include <ATen/record_function.h>

#include <algorithm>
#include <vector>

#include "writers.h"

namespace steptape::probe {

// Knows which op made each node of the autograd graph. Nodes are numbered by the thread that makes them.
class ForwardOps {
 public:
  // The op made the nodes that this thread numbered from `first` to just before `end`.
  void Note(uint64_t first, uint64_t end, const Producer& op) {
    if (first == end) return;
    const uint64_t id = at::RecordFunction::currentThreadId();
    auto thread = std::ranges::find(threads_, id, &Thread::id);
    if (thread == threads_.end()) thread = threads_.insert(thread, {id, {}});
    thread->ops.push_back({first, end, op});
  }

  // Null if it is not known.
  const Producer* Find(uint64_t thread_id, uint64_t node) const {
    const auto thread = std::ranges::find(threads_, thread_id, &Thread::id);
    if (thread == threads_.end()) return nullptr;
    const auto found = std::ranges::upper_bound(thread->ops, node, {}, &Op::end_node);
    return found != thread->ops.end() && found->first_node <= node ? &found->op : nullptr;
  }

  // After entries have been taken back.
  void ForgetGone(const Names& names) {
    for (Thread& thread : threads_) {
      while (!thread.ops.empty() && thread.ops.back().op.IsGone(names)) thread.ops.pop_back();
    }
  }

  void Clear() {
    std::erase_if(threads_, [](const Thread& thread) { return thread.ops.empty(); });
    for (Thread& thread : threads_) thread.ops.clear();
  }

 private:
  struct Op {
    uint64_t first_node;
    uint64_t end_node;
    Producer op;
  };
  struct Thread {
    uint64_t id;
    std::vector<Op> ops;  // In order.
  };
  std::vector<Thread> threads_;
};

}  // namespace steptape::probe
