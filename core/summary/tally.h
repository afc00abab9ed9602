#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

namespace steptape {

// The statistics of a run of numbers, in a form that merges. Moments are long double for its range: the squares of
// float64 values overflow a double.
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
  long double mean = 0;
  long double abs_sum = 0;
  long double squared_deviations = 0;

  void Merge(const Tally& other) {
    if (finite == 0) {
      mean = other.mean;
      squared_deviations = other.squared_deviations;
    } else if (other.finite > 0) {
      const long double delta = other.mean - mean;
      const long double share = static_cast<long double>(other.finite) / (finite + other.finite);
      mean += delta * share;
      squared_deviations += other.squared_deviations + delta * delta * share * finite;
    }
    abs_sum += other.abs_sum;
    finite += other.finite;
    nan += other.nan;
    positive_inf += other.positive_inf;
    negative_inf += other.negative_inf;
    zero += other.zero;
    negative += other.negative;
    fingerprint += other.fingerprint;
    min = std::min(min, other.min);
    max = std::max(max, other.max);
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
