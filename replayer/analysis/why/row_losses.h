#pragma once

#include "replayer/analysis/findings/step_view.h"

// Takes a loss apart, as far as the trace has or can recompute the values.
namespace steptape {

// The terms whose sum or mean the loss is, in row-major order.
struct LossTerms {
  std::vector<double> losses;       // NaN for a label that is ignored.
  std::vector<double> labels = {};  // For a loss over classes.

  double mean() const;
};

// The entry with the largest of the step's losses that an op or a model computed, or null.
const Entry* WorstLossOf(const StepView& view);
// `call` has the arguments of the model for that loss.
std::optional<LossTerms> TermsOfWorstLoss(const StepView& view, std::span<const Entry* const> call);
// Nothing unless the values are kept or can be recomputed.
std::optional<std::vector<double>> NumbersOf(const Tensor& tensor);

}  // namespace steptape
