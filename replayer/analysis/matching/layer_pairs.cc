#include "replayer/analysis/matching/layer_pairs.h"

#include <algorithm>
#include <cmath>

#include "replayer/analysis/matching/in_order.h"

namespace steptape {
namespace {

// What a pair scores. Each digit in which the values agree outweighs all else.
constexpr int kForADigit = 1000, kForName = 350, kForRole = 40, kForType = 5, kForSize = 2;
constexpr double kMostDigits = 13;

std::vector<bool> ResultsAmong(std::span<const Layer> layers) {
  std::vector<bool> results;
  for (const Layer& layer : layers) results.push_back(layer.is_result);
  if (std::ranges::none_of(layers, &Layer::is_result)) results.back() = true;
  return results;
}

double QuickDistance(const Layer& a, const Layer& b) {
  return a.exact && b.exact ? a.exact->QuickDistanceTo(*b.exact) : a.values.QuickDistanceTo(b.values);
}

}  // namespace

std::vector<LayerPair> PairLayers(std::span<const Layer> a, std::span<const Layer> b) {
  if (a.empty() || b.empty()) return {};
  const std::vector<bool> a_results = ResultsAmong(a), b_results = ResultsAmong(b);
  const auto pair_of = [&](size_t i, size_t j, double distance) {
    return LayerPair{i, j, distance < kUnrelated, a[i].place.tensor == b[j].place.tensor, a_results[i] && b_results[j]};
  };
  const auto likeness = [&](size_t i, size_t j) {
    if (a[i].values.width() != b[j].values.width()) return 0;
    const double distance = QuickDistance(a[i], b[j]);
    const LayerPair pair = pair_of(i, j, distance);
    const int score =
        (pair.by_values ? static_cast<int>(kForADigit * std::min(-std::log10(distance), kMostDigits)) : 0) +
        (pair.by_name ? kForName : 0) + (pair.by_role ? kForRole : 0) +
        (a[i].values.rows() == b[j].values.rows() ? kForSize : 0);
    return score > 0 && a[i].place.op_type == b[j].place.op_type ? score + kForType : score;
  };
  std::vector<LayerPair> pairs;
  AlignInOrder(std::ssize(a), std::ssize(b), 1 - std::ssize(a), std::ssize(a) + std::ssize(b) - 1, likeness,
               [&](size_t i, size_t j) { pairs.push_back(pair_of(i, j, QuickDistance(a[i], b[j]))); });
  std::ranges::reverse(pairs);
  return pairs;
}

}  // namespace steptape
