#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "core/median.h"

namespace steptape {

// Estimates the standard deviation of the noise from the changes between values, so that a trend does not add to it.
double NoiseOf(std::span<const double> values);

// The last values of a series, and its first ones.
class History {
 public:
  static constexpr size_t kKept = 192;

  void Add(double value);
  size_t size() const { return recent_.size(); }
  // At most `count` values, which end `back` values before the latest.
  std::span<const double> Last(size_t count, size_t back = 0) const;
  double EarlyMedian() const { return early_median_; }

 private:
  std::vector<double> recent_;
  double early_median_ = 0;
};

}  // namespace steptape
