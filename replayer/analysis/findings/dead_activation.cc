#include <fmt/format.h>

#include "replayer/analysis/findings/activations.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Rectifiers that give nothing but zeros.
class DeadActivationFinder : public ActivationFinder {
 public:
  DeadActivationFinder() : ActivationFinder({Effect::kRectifier}) {}

 private:
  static constexpr double kDeadShare = 0.9995;

  void Observe(const Tensor& tensor, Streaks& streaks) const override {
    const double share = static_cast<double>(tensor.summary()->zero) / static_cast<double>(tensor.summary()->count);
    streaks.Observe(tensor, share >= kDeadShare, kPersistence, [&] {
      return Diagnosis{Symptom::kDeadActivation,
                       tensor.place(),
                       fmt::format("{:.4g}% of its outputs are zero, and pass no gradient back.", 100 * share),
                       {{"zero_share_ge", kDeadShare, share}}};
    });
  }

  std::optional<int64_t> WorstStep(const RollUpRow& row) const override {
    const bool may_be_dead = row.lowest_abs_mean.value <= (1 - kDeadShare) * row.max.value;
    return may_be_dead ? std::optional(row.lowest_abs_mean.step) : std::nullopt;
  }
};

}  // namespace

std::unique_ptr<Finder> MakeDeadActivationFinder() { return std::make_unique<DeadActivationFinder>(); }

}  // namespace steptape
