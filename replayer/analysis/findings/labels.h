#pragma once

#include "replayer/analysis/findings/step_view.h"

// Batches in which no label counts.
namespace steptape {

inline constexpr std::string_view kRemedyForIgnoredLabels =
    "Check the masking and the maximum length, since truncation may have cut off every token that counts.";

// The labels of a loss such as the cross-entropy, if each of them is its `ignore_index`.
std::optional<Tensor> IgnoredLabelsOf(const Entry& loss, const StepView& view);
// Such labels, if all of the step's losses have them. Without ops, an argument of the model that is all -100.
std::optional<Tensor> IgnoredLabelsIn(const StepView& view);
std::string DescribeIgnored(const Tensor& labels);

}  // namespace steptape
