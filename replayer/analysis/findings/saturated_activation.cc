#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "replayer/analysis/findings/activations.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// A tanh or a sigmoid whose outputs lie at the ends of its range.
class SaturatedActivationFinder : public ActivationFinder {
 public:
  SaturatedActivationFinder() : ActivationFinder({Effect::kTanh, Effect::kSigmoid}) {}

 private:
  static constexpr double kSaturatedSlope = 0.01;

  // The mean slope, over the steepest there is, follows from the first two moments.
  void Observe(const Tensor& tensor, Streaks& streaks) const override {
    const Summary& s = *tensor.summary();
    const bool is_tanh = tensor.node().Has(Effect::kTanh);
    const double mean_square = s.l2() * s.l2() / static_cast<double>(s.count);
    if (std::isnan(mean_square) || (!is_tanh && std::isnan(s.mean))) return;
    const double slope = std::max(0.0, is_tanh ? 1 - mean_square : 4 * (s.mean - mean_square));
    streaks.Observe(tensor, slope < kSaturatedSlope, kPersistence, [&] {
      return Diagnosis{
          Symptom::kSaturatedActivation,
          tensor.place(),
          fmt::format("Its outputs lie at the ends of its range, where it passes {:.2g}% of a gradient back.",
                      100 * slope),
          {{"mean_slope_lt", kSaturatedSlope, slope}}};
    });
  }

  // A sigmoid that saturates at both ends has an ordinary mean, and shows only in the roll-up's first step.
  std::optional<int64_t> WorstStep(const RollUpRow& row) const override {
    if (row.highest_abs_mean.value > 1 - kSaturatedSlope) return row.highest_abs_mean.step;
    const bool is_at_zero = row.min.value >= 0 && row.lowest_abs_mean.value < kSaturatedSlope;
    return is_at_zero ? std::optional(row.lowest_abs_mean.step) : std::nullopt;
  }
};

}  // namespace

std::unique_ptr<Finder> MakeSaturatedActivationFinder() { return std::make_unique<SaturatedActivationFinder>(); }

}  // namespace steptape
