#pragma once

#include "replayer/analysis/findings/streaks.h"

namespace steptape {

// The base of the finders that watch a model's hidden activations.
class ActivationFinder : public Finder {
 public:
  explicit ActivationFinder(Effects watched) : watched_(watched) {}

  void Add(const StepView& view) final;
  void Skim(const RollUp& rollup, StepChoice& choice) final;
  bool NeedsNextStep() const final { return streaks_.is_undecided(step_); }
  void Conclude(bool /*run_has_ended*/, Conclusions& found) const final { streaks_.Conclude(found); }

 protected:
  static constexpr size_t kPersistence = 3;

  // The tensor is finite, and has enough numbers to be judged.
  virtual void Observe(const Tensor& activation, Streaks& streaks) const = 0;
  // The step in which it came nearest to the symptom, if that may be near enough.
  virtual std::optional<int64_t> WorstStep(const RollUpRow& activation) const = 0;

 private:
  void FindActivations(const StepView& view);

  Effects watched_;
  std::vector<const Entry*> activations_;
  Streaks streaks_;
  int64_t step_ = kNoStep;
};

}  // namespace steptape
