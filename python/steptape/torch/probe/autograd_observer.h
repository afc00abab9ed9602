#pragma once

#include "thread_state.h"

namespace steptape::probe {

// Follows a thread through custom autograd functions and the nodes of backward passes, and records gradients.
class AutogradObserver {
 public:
  explicit AutogradObserver(ThreadState& thread) : thread_(thread) {}

  // For the ranges that torch reports beside its ops.
  void BeginRange(const at::RecordFunction& range);
  void EndForeignCode(const at::RecordFunction& range);
  void EndRange(const at::RecordFunction& range);
  // Around the work of a backward node itself, which at level "ops" lies inside such a range.
  void BeginNode();
  void BeginAccumulation();
  void EndNode();
  void Forget() { foreign_call_ = nullptr; }

 private:
  void BeginCustomFunction(const at::RecordFunction& range);
  void BeginNodeRange(const at::RecordFunction& range);

  ThreadState& thread_;
  int last_backward_pass_ = -1;
  // The custom function, or backward node with hooks, that began last. It may hang in code that calls no op.
  const at::RecordFunction* foreign_call_ = nullptr;
  Entry foreign_entry_;
};

}  // namespace steptape::probe
