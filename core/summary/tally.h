#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace steptape {

// The statistics of a run of numbers, in a form that merges.
struct Tally {
  uint64_t finite = 0;
  uint64_t nan = 0;
  uint64_t positive_inf = 0;
  uint64_t negative_inf = 0;
  uint64_t zero = 0;
  uint64_t negative = 0;
  uint64_t fingerprint = 0;
  double min = std::numeric_limits<double>::infinity();
  double max = -std::numeric_limits<double>::infinity();
  // These three are of the numbers times scale().
  double mean = 0;
  double abs_sum = 0;
  double squared_deviations = 0;

  // 1, but for float64 numbers whose squares would leave the range of double.
  double scale() const {
    const double magnitude = std::max(-min, max);
    return magnitude > 0x1p400 ? 0x1p-700 : magnitude < 0x1p-400 && magnitude > 0 ? 0x1p700 : 1;
  }

  void Merge(Tally other) {
    const double low = std::min(min, other.min), high = std::max(max, other.max);
    Widen(low, high);
    other.Widen(low, high);
    if (finite == 0) {
      mean = other.mean;
      squared_deviations = other.squared_deviations;
    } else if (other.finite > 0) {
      const double delta = other.mean - mean;
      const double share = static_cast<double>(other.finite) / static_cast<double>(finite + other.finite);
      mean += delta * share;
      squared_deviations += other.squared_deviations + delta * delta * share * static_cast<double>(finite);
    }
    abs_sum += other.abs_sum;
    finite += other.finite;
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    zero += other.zero;
    negative += other.negative;
    fingerprint += other.fingerprint;
  }

  // Takes wider extremes, and the scale that goes with them.
  void Widen(double low, double high) {
    const double before = scale();
    min = low;
    max = high;
    if (scale() == before) return;
    const double factor = scale() / before;
    mean *= factor;
    abs_sum *= factor;
    squared_deviations = squared_deviations * factor * factor;
  }
};

// The absolute differences between two runs of numbers.
struct Distance {
  long double sum = 0;
  double max = 0;

  void Merge(const Distance& other) {
    sum += other.sum;
    max = std::max(max, other.max);
  }
};

}  // namespace steptape
