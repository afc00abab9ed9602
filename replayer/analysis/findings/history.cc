#include "replayer/analysis/findings/history.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace steptape {

double NoiseOf(std::span<const double> values) {
  if (values.size() < 2) return 0;
  std::vector<double> changes(values.size() - 1);
  for (size_t i = 0; i < changes.size(); ++i) changes[i] = values[i + 1] - values[i];
  const double trend = MedianOf(changes);
  for (double& change : changes) change = std::abs(change - trend);
  return 1.4826 * MedianOf(changes) / std::numbers::sqrt2;
}

void History::Add(double value) {
  constexpr size_t kEarlyValues = 5;
  if (recent_.size() == 2 * kKept) recent_.erase(recent_.begin(), recent_.begin() + kKept);
  recent_.push_back(value);
  if (recent_.size() <= kEarlyValues) early_median_ = MedianOf(recent_);
}

std::span<const double> History::Last(size_t count, size_t back) const {
  const std::span<const double> all = std::span(recent_).first(size() - std::min(back, size()));
  return all.last(std::min(count, all.size()));
}

}  // namespace steptape
