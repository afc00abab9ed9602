#pragma once

#include <vector>

#include "op_traits.h"
#include "thread_state.h"

namespace steptape::probe {

// Follows the ops of a thread that write to watched parameters. See Probe::watch.
class WriteObserver {
 public:
  explicit WriteObserver(ThreadState& thread) : thread_(thread) {}

  // For an op that writes to its arguments, or precedes an assignment. It may run Python.
  void Begin(const at::RecordFunction& call, const OpTraits& traits);
  // For the end of any call, after the other observers.
  void End(const at::RecordFunction& call) {
    if (call_ == &call) NoteWrites();
  }

 private:
  // Whether the host must record something before the op runs.
  bool FindWritten(const OpTraits& traits, Values arguments);
  void NoteAssignment(const at::Tensor& tensor);
  void NoteWrites();

  ThreadState& thread_;
  const at::RecordFunction* call_ = nullptr;  // The op that is writing to parameters, if one is.
  const OpTraits* traits_ = nullptr;
  std::vector<Name*> written_;
};

}  // namespace steptape::probe
