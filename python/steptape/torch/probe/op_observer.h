#pragma once

#include "op_traits.h"
#include "thread_state.h"

namespace steptape::probe {

// Autocast will cast the arguments and call the op again, and those calls are the ones to record.
bool AutocastIntervenes(const at::RecordFunction& call, const OpTraits& traits);

// Records one op after another of a thread, and adds them to the recipe.
class OpObserver {
 public:
  explicit OpObserver(ThreadState& thread) : thread_(thread) {}

  // `composite` numbers the call of the composite op that this one is part of, or is 0.
  void Begin(const at::RecordFunction& call, const OpTraits& traits, uint64_t composite);
  // Returns its entry, if it got one. It may be called after a Begin that threw.
  Producer End(const at::RecordFunction& call);

 private:
  Stretch CurrentStretch() const;
  RecipeBuilder* RecipeOf(StepMemory& memory);
  void HoldWritten(const OpTraits& traits, Values arguments);
  void BeginEntry(const OpTraits& traits, Values arguments, StepMemory& memory);
  Outputs OutputsOf(const OpTraits& traits, Values results) const;

  ThreadState& thread_;
  const OpTraits* traits_ = nullptr;  // Null until the op is ready to be recorded.
  int exceptions_ = 0;
  uint64_t first_node_ = 0;
  bool has_entry_ = false;
  Entry entry_;
  std::string arguments_;                                    // The entry's.
  std::vector<std::pair<at::Tensor, const char*>> written_;  // With why it must not be read.
  std::vector<at::Tensor> updated_unsaid_;
  uint32_t unwritten_results_ = 0;
  at::Tensor source_on_device_;  // Of a copy that does not block.
  Stretch stretch_ = Stretch::kForward;
  PendingCall pending_;
};

}  // namespace steptape::probe
