#pragma once

#include "thread_state.h"

namespace steptape::probe {

// Records what Python tells the probe of: modules, a model's inputs, and reduced gradients. See
// Probe.
class ModuleObserver {
 public:
  explicit ModuleObserver(ThreadState& thread) : thread_(thread) {}

  void Enter(ScopeKind kind, const char* name, const char* scope, const char* type);
  void LeaveModule(const ModuleCall& call);
  void Record(int32_t kind, const char* name, const char* scope, const GivenTensor& tensor, TensorHandle whole);

  void RecordCarried(const char* name, const char* scope, const GivenTensor& gradient);

 private:
  int32_t PhaseOfCall() const { return thread_.scopes.InBackwardPass() ? STEPTAPE_RECOMPUTE : STEPTAPE_FORWARD; }

  ThreadState& thread_;
};

}  // namespace steptape::probe
