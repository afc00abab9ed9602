#include "replayer/analysis/matching/layer_pairs.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "replayer/analysis/matching/in_order.h"

namespace steptape {
namespace {

// What a pair scores. Each digit in which the values agree outweighs all else.
constexpr int kForADigit = 1000, kForName = 350, kForRole = 60, kForType = 5, kForSize = 2, kAgainstACopy = 20;
constexpr double kMostDigits = 13;
// How far one run may be ahead of the other, beyond the difference in their lengths.
constexpr int64_t kMostLayersAhead = 256;

// One run's layers, with what only their list shows of each.
struct Candidates {
  explicit Candidates(std::span<const Layer> all) : layers(all) {
    std::set<uint64_t> digests;
    for (const Layer& layer : layers) {
      is_result.push_back(layer.is_result);
      is_copy.push_back(!digests.insert((layer.exact ? *layer.exact : layer.values).Digest()).second);
    }
    if (std::ranges::none_of(layers, &Layer::is_result)) is_result.back() = true;
  }

  // The last layer from `index` on and before `end` that has its size, and is no copy.
  size_t LastLike(size_t index, size_t end) const {
    const RowSample& like = layers[index].values;
    while (--end > index) {
      const RowSample& values = layers[end].values;
      if (!is_copy[end] && values.width() == like.width() && values.rows() == like.rows()) break;
    }
    return end;
  }

  std::span<const Layer> layers;
  std::vector<bool> is_result;
  std::vector<bool> is_copy;  // It repeats an earlier layer, as a module does that only hands a tensor on.
};

double QuickDistance(const Layer& a, const Layer& b) {
  return a.exact && b.exact ? a.exact->QuickDistanceTo(*b.exact) : a.values.QuickDistanceTo(b.values);
}

}  // namespace

std::vector<LayerPair> PairLayers(std::span<const Layer> a, std::span<const Layer> b) {
  if (a.empty() || b.empty()) return {};
  const Candidates ours(a), theirs(b);
  const auto pair_of = [&](size_t i, size_t j, double distance) {
    return LayerPair{i, j, distance < kUnrelated, a[i].place.tensor == b[j].place.tensor,
                     ours.is_result[i] && theirs.is_result[j]};
  };
  const auto likeness = [&](size_t i, size_t j) {
    if (a[i].values.width() != b[j].values.width()) return 0;
    const double distance = QuickDistance(a[i], b[j]);
    const LayerPair pair = pair_of(i, j, distance);
    const bool same_type = a[i].place.op_type == b[j].place.op_type;
    // The original is there to be paired. Its copy would only free it for a partner that resembles it.
    if (ours.is_copy[i] != theirs.is_copy[j] && !pair.by_name && !pair.by_role && !same_type) return 0;
    int score = pair.by_values ? static_cast<int>(kForADigit * std::min(-std::log10(distance), kMostDigits)) : 0;
    score += (pair.by_name ? kForName : 0) + (pair.by_role ? kForRole : 0);
    score += a[i].values.rows() == b[j].values.rows() ? kForSize : 0;
    score -= ours.is_copy[i] || theirs.is_copy[j] ? kAgainstACopy : 0;
    return score <= 0 ? 0 : score + (same_type ? kForType : 0);
  };
  std::vector<LayerPair> pairs;
  const auto take = [&](size_t i, size_t j) {
    // A guess goes as late as it can. A layer after a bug shows the bug, and one before it would be blamed for nothing.
    if (pair_of(i, j, QuickDistance(a[i], b[j])).is_guess()) {
      i = ours.LastLike(i, pairs.empty() ? a.size() : pairs.back().a);
      j = theirs.LastLike(j, pairs.empty() ? b.size() : pairs.back().b);
    }
    pairs.push_back(pair_of(i, j, QuickDistance(a[i], b[j])));
  };
  const int64_t longer_by = std::ssize(b) - std::ssize(a);
  AlignInOrder(std::ssize(a), std::ssize(b), std::min<int64_t>(longer_by, 0) - kMostLayersAhead,
               std::abs(longer_by) + 2 * kMostLayersAhead + 1, likeness, take);
  std::ranges::reverse(pairs);
  return pairs;
}

}  // namespace steptape
