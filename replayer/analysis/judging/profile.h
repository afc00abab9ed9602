#pragma once

#include <optional>
#include <span>
#include <vector>

#include "replayer/analysis/matching/layer_pairs.h"

// Judges how the error between two runs grows from layer to layer.
namespace steptape {

// In healthy pairs of runs, jumps stay below about 3.
inline constexpr double kSuspectJump = 10;

struct ProfileRow {
  LayerPair pair;
  double error;
  std::optional<double> float64_error = {};
  // The largest error before it, or what rounding explains, and its own over that. They go by float64 if that is known.
  double before = 0;
  double jump = 0;
};

struct Profile {
  std::vector<ProfileRow> rows;
  // The pairs with a large error that the layers after them do not show. They hold other things, or the same in
  // another order.
  std::vector<ProfileRow> spurious;
  std::optional<size_t> jump;  // The row with the largest jump, if that is suspect.
};

// Pairs the layers, and measures each pair from its samples.
std::vector<ProfileRow> MeasureLayers(std::span<const Layer> a, std::span<const Layer> b);
Profile JudgeLayers(std::span<const Layer> a, std::span<const Layer> b, std::span<const ProfileRow> measured);

}  // namespace steptape
