#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "replayer/analysis/findings/episodes.h"
#include "replayer/analysis/findings/history.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Of each parameter, it takes the largest gradient that a backward pass left. A loop may scale float16 unseen.
double NormBeforeClipping(const StepView& view) {
  double norm = 0;
  for (const StepView::Trained& trained : view.trained()) {
    double largest = 0;
    for (const Entry* call : view.step().layout->Calls(trained.gradient->node->name)) {
      const Summary* summary = call->node->Is(TensorRole::kGradient) ? view.SummaryOf(*call) : nullptr;
      if (summary != nullptr && (view.loss_scale() || view.At(*call).row().dtype != DType::kFloat16))
        largest = std::max(largest, summary->l2());
    }
    norm = std::hypot(norm, largest);
  }
  return norm / view.loss_scale().value_or(1);
}

class ExplodingGradientsFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.is_other_model()) norms_ = {};
    if (!view.update_skipped()) AddNorm(view);
  }

  // The norm cannot grow a hundredfold unless the largest gradient grows tenfold.
  void Skim(const RollUp& rollup, StepChoice& choice) override {
    Extreme highest = {0};
    double calmest = 0;
    for (const RollUpRow& row : rollup.rows) {
      if (row.kind != Kind::kGradient || row.lowest_abs_mean.step == kNoStep) continue;
      if (row.highest_abs_mean.value > highest.value) highest = row.highest_abs_mean;
      calmest = std::max(calmest, row.lowest_abs_mean.value);
    }
    if (highest.value > 10 * std::min(calmest, std::exchange(calmest_before_, calmest)))
      choice.steps.push_back(highest.step);
  }

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    std::ranges::copy(episodes_, std::back_inserter(found.diagnoses));
  }

 private:
  static constexpr size_t kRecentNorms = 64;
  static constexpr double kExplodingFactor = 100;
  static constexpr double kAbsurdNorm = 1e8;

  void AddNorm(const StepView& view);

  History norms_;

  double calmest_before_ = HUGE_VAL;  // In the last roll-up.
  std::vector<Diagnosis> episodes_;
};

void ExplodingGradientsFinder::AddNorm(const StepView& view) {
  const Entry* largest = nullptr;
  double norm = 0, largest_norm = 0;
  for (const StepView::Trained& trained : view.trained()) {
    const Summary* summary = view.SummaryOf(*trained.gradient);
    if (summary == nullptr || summary->count == 0) continue;
    if (!summary->all_finite()) return;
    norm = std::hypot(norm, summary->l2());
    if (summary->l2() > largest_norm) largest = trained.gradient;
    largest_norm = std::max(largest_norm, summary->l2());
  }
  if (largest == nullptr) return;
  // An optimizer with master weights has clipped and unscaled its gradients by the time they are recorded.
  const bool is_applied = largest->node->Is(TensorRole::kAppliedGradient);
  norm = is_applied ? LoggedNumber(view.step(), kGradientNorm).value_or(norm) : norm / view.loss_scale().value_or(1);
  if (is_applied) norm = std::max(norm, NormBeforeClipping(view));
  if (!std::isfinite(norm)) return;

  // Once a run has converged, a return to the size of its first gradients is no explosion.
  const bool first = norms_.size() == 0;
  if (norm > (first ? kAbsurdNorm : 50 * norms_.EarlyMedian())) {
    const double usual = first ? 0 : MedianOf(norms_.Last(kRecentNorms));
    const double limit = first ? kAbsurdNorm : std::max(kExplodingFactor * usual, 50 * norms_.EarlyMedian());
    const std::string before = first ? "in the first step that has any" : fmt::format("from about {:.4g}", usual);
    if (norm > limit) {
      AddToEpisodes(
          {Symptom::kExplodingGradients,
           view.At(*largest).place(),
           fmt::format("The norm of all gradients rose to {:.4g}, {}. This one is the largest.", norm, before),
           {{"norm_gt", limit, norm}}},
          episodes_);
    }
  }
  if (norm > 0) norms_.Add(norm);
}

}  // namespace

std::unique_ptr<Finder> MakeExplodingGradientsFinder() { return std::make_unique<ExplodingGradientsFinder>(); }

}  // namespace steptape
