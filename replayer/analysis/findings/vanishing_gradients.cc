#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "replayer/analysis/findings/streaks.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Matrices whose gradients are nothing beside the others. That of a bias before a norm is zero but for rounding.
class VanishingGradientsFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    step_ = view.step().number;
    const double largest = view.update_skipped() ? 0 : LargestGradient(view);
    if (largest == 0) return;
    for (const StepView::Trained& trained : view.trained()) {
      const Tensor gradient = view.At(*trained.gradient);
      const Summary* summary = view.SummaryOf(*trained.gradient);
      if (summary == nullptr || summary->count == 0) continue;
      if (std::ranges::count_if(gradient.shape(), [](int64_t size) { return size > 1; }) < 2) continue;
      const double ratio = AbsMax(*summary) / largest;
      // After zero_grad(set_to_none=False), a part that the step did not use has zeros that no backward pass wrote.
      if (ratio == 0 && trained.gradient->call == 0 && view.has_ops() && !IsFromBackward(*trained.gradient, view))
        continue;
      if (ratio == 0) highest_since_zero_.try_emplace(gradient.node().name, 0);
      // Behind a layer that starts at zero, a gradient starts at zero too and grows with that layer.
      const auto highest =
          ratio < kVanishingRatio ? highest_since_zero_.find(gradient.node().name) : highest_since_zero_.end();
      const bool was_zero = highest != highest_since_zero_.end(), grows = was_zero && ratio > highest->second;
      if (grows) highest->second = ratio;
      streaks_.Observe(gradient, ratio < kVanishingRatio && !grows, was_zero ? kPersistenceOfZeros : kPersistence, [&] {
        Diagnosis found = {Symptom::kVanishingGradients,
                           gradient.place(),
                           ratio == 0
                               ? "It is all zeros, while other gradients are not."
                               : fmt::format("Its largest value is {:.2g} of the largest in any gradient.", ratio),
                           {{"ratio_lt", kVanishingRatio, ratio}}};
        if (ratio == 0)
          found.remedy = "Look for a factor that stays zero, as when both matrices of an adapter start at zero.";
        return found;
      });
    }
  }

  // What was small in the whole roll-up is small in its first step too.
  void Skim(const RollUp& rollup, StepChoice& choice) override {
    for (const RollUpRow& row : rollup.rows) {
      if (row.kind == Kind::kGradient && row.lowest_abs_mean.value < kSuspiciousFall * row.highest_abs_mean.value)
        return choice.steps.push_back(row.lowest_abs_mean.step);
    }
  }

  bool NeedsNextStep() const override { return streaks_.is_undecided(step_); }
  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override { streaks_.Conclude(found); }

 private:
  static constexpr size_t kPersistence = 3;
  static constexpr size_t kPersistenceOfZeros = 20;
  static constexpr double kVanishingRatio = 1e-6;
  static constexpr double kSuspiciousFall = 1e-3;

  static bool IsFromBackward(const Entry& gradient, const StepView& view) {
    return std::ranges::any_of(view.InputsOf(gradient),
                               [](const auto& input) { return input.entry->node->phase == Phase::kBackward; });
  }

  Streaks streaks_;
  StringMap<double> highest_since_zero_;  // The ratios of the gradients that have been all zeros.
  int64_t step_ = kNoStep;
};

}  // namespace

std::unique_ptr<Finder> MakeVanishingGradientsFinder() { return std::make_unique<VanishingGradientsFinder>(); }

}  // namespace steptape
