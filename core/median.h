#pragma once

#include <algorithm>
#include <span>
#include <vector>

namespace steptape {

// With an even number of values, the median is the lower of the middle two. `values` must not be empty.
inline double MedianOf(std::span<const double> values) {
  std::vector<double> sorted(values.begin(), values.end());
  const auto middle = sorted.begin() + (std::ssize(sorted) - 1) / 2;
  std::ranges::nth_element(sorted, middle);
  return *middle;
}

}  // namespace steptape
