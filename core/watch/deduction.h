#pragma once

#include <optional>

#include "core/watch/evaluator.h"

// The statistics that a summary does not hold. Each is deduced from summaries where they decide it, and otherwise
// computed from values. Nothing comes back if neither is possible.
namespace steptape {

// How many numbers lie in [start, end]. The tensor is wholly finite.
std::optional<uint64_t> CountInRange(const Evidence& evidence, double start, double end);

// The mean of |x - previous|. Both are wholly finite and of one size.
std::optional<double> MeanAbsoluteChange(const Evidence& evidence, const Evidence::Previous& previous);

struct Tolerance {
  double relative;
  double absolute;
  bool equal_nan;
};
// Whether every |x - previous| <= absolute + relative * |previous|. Both are free of Inf and of one size.
std::optional<bool> AllClose(const Evidence& evidence, const Evidence::Previous& previous, const Tolerance& tolerance);

}  // namespace steptape
