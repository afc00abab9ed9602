#pragma once

#include <span>
#include <vector>

#include "replayer/analysis/matching/layers.h"

namespace steptape {

// Unrelated rows are about 1.4 apart, and a layer is about this far from others that it only resembles.
inline constexpr double kUnrelated = 0.5;

struct LayerPair {
  size_t a, b;
  bool by_values;  // Some of their rows are related.
  bool by_name;
  bool by_role;  // Each is a result of its model, or the last layer of a run that does not mark its results.

  bool is_guess() const { return !by_values && !by_name && !by_role; }
};

// Pairs layers of equal width in order, by how close their values are. Names only break ties. Layers whose values are
// unrelated are paired where nothing better is, if they have one name, one role or one size, so a pair may be spurious.
std::vector<LayerPair> PairLayers(std::span<const Layer> a, std::span<const Layer> b);

}  // namespace steptape
