#pragma once

#include <optional>

#include "replayer/trace/step.h"

namespace steptape {

// Two numbers are close if |b - a| <= atol + rtol * |a|, or if both are NaN. What is not given depends on the dtype.
struct Tolerance {
  std::optional<double> rtol = {};
  std::optional<double> atol = {};
};

// The errors and the cosine cover the numbers that are finite in both.
struct Closeness {
  uint64_t count = 0;
  uint64_t mismatches = 0;
  double max_abs_error = 0;
  double max_rel_error = 0;
  double cosine = 1;
  double rtol = 0;
  double atol = 0;
  // The norm of the difference over the larger norm. It is infinite if a NaN or an Inf is not the same in both.
  double relative_error = 0;
};

// Both have summaries, and equally many numbers. Fails unless both have values.
Result<Closeness> MeasureCloseness(const Tensor& a, const Tensor& b, const Tolerance& tolerance);
// Whether one of them has only another tool's statistics, which show neither that they are equal nor that they differ.
bool MayBeEqual(const Tensor& a, const Tensor& b);

// Whether their summaries alone show that some number is not close. Their fingerprints or dtypes differ.
bool ProvenApart(const Tensor& a, const Tensor& b, const Tolerance& tolerance);

}  // namespace steptape
