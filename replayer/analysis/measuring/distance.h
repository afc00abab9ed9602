#pragma once

#include <optional>

#include "replayer/analysis/measuring/closeness.h"

namespace steptape {

// How far apart two tensors are whose bits differ.
struct Distance {
  // Whether they are beyond the tolerance, or there is none. Otherwise they are close, unless `unmeasured` is set.
  bool is_apart = false;
  // Their relative L2 error. Without values it is the most by which their summaries differ, which may be far less.
  double error = 0;
  std::optional<Closeness> closeness = {};
  std::optional<Error> unmeasured = {};  // Why there is no closeness, though their shapes agree.
};

// These take tensors that have summaries.
Distance MeasureDistance(const Tensor& a, const Tensor& b, const std::optional<Tolerance>& tolerance);
// The same where dimensions of size 1 do not count.
Distance MeasureSqueezed(const Tensor& a, const Tensor& b, const std::optional<Tolerance>& tolerance);
// The relative error between what no order of their numbers changes, such as the largest and the norm.
double ErrorOfSummaries(const Tensor& a, const Tensor& b);

}  // namespace steptape
