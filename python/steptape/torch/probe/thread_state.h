#pragma once

#include <list>
#include <memory>

#include "graph_run.h"
#include "scopes.h"
#include "tape.h"

namespace steptape::probe {

// A boxed call shows its whole stack.
template <typename Stack>
Values Last(size_t count, const Stack& stack) {
  return std::span(stack.data(), stack.size()).last(std::min(count, stack.size()));
}

// Where one thread is in its step. The observers of that thread share it.
struct ThreadState {
  // What to do about an input that no recorded op wrote.
  enum class Unknown { kIgnore, kIntroduce, kIntroduceAndKeep };

  // Whether it is in a step that listens, at any level.
  bool IsRecording() const { return !scopes.is_opaque() && tape != nullptr && tape->listening(); }
  bool IsRecordingOps() const { return IsRecording() && tape->settings().records_ops; }
  // The ops of a rerunnable step go into its recipe even while they get no entries.
  bool IsFollowing() const { return !scopes.is_opaque() && tape != nullptr && tape->rerunnable(); }

  bool IsWatching() const { return !scopes.is_opaque() && tape != nullptr && tape->watches(); }
  // A backward pass is part of the training pass, whatever this thread called last.
  const char* Graph() const { return *graph != 0 && scopes.InBackwardPass() ? "" : graph; }

  // The compiled graph that it is in, or null.
  GraphRun* Run() { return runs.empty() ? nullptr : &runs.back(); }
  // The same, if that says where the next op belongs.
  GraphRun* PlacingRun() {
    return !runs.empty() && runs.back().op != nullptr && runs.back().depth == scopes.depth() ? &runs.back() : nullptr;
  }

  // Where the next op is. It may need the GIL, so it comes before the lock.
  void Locate(const char* type, Entry& entry);
  void NameOp(std::string_view label, StepMemory& memory, Entry& entry);
  // Adds the edges for one input.
  static Writers::Contents Link(c10::TensorImpl& tensor, Unknown unknown, StepMemory& memory, Entry& entry);

  static inline const Host* host = nullptr;

  std::shared_ptr<Tape> tape;
  const char* graph = "";
  uint64_t ops_between_calls = 0;  // Of an evaluation, since the last one.
  Scopes scopes;
  std::list<GraphRun> runs;
  uint64_t id = 0;  // Set once it has joined a step, or been told that it may.
};

// The threads that have had to do with a recording. The backward passes of others are none of its business.
namespace known_threads {
void Add(uint64_t id);
void Remove(uint64_t id);
bool Has(uint64_t id);
}  // namespace known_threads

}  // namespace steptape::probe
