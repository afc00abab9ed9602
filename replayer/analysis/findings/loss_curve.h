#pragma once

#include <cstdint>
#include <optional>

#include "replayer/analysis/findings/history.h"

namespace steptape {

// The level and the noise of a loss are measured on this many of its latest values.
inline constexpr size_t kValuesForLevel = 8, kValuesForNoise = 25;

// One loss over time, and what counts as a spike on it. docs/spikes.md gives the rule.
class LossCurve {
 public:
  struct Spike {
    double level;  // Before it.
    double limit;
    int64_t first_step;  // Earlier than the value's own step, if it has built up.
  };

  // A loss that may wander, as in a GAN or in reinforcement learning, has only sudden spikes.
  std::optional<Spike> Judge(double value, int64_t step, bool may_wander) const;
  void Add(double value, int64_t step);
  // The value with only a share of its rise above the level.
  double Damped(double value, double share) const {
    return share < 1 && values_.size() > 0 && value > LevelAt(0) ? LevelAt(0) + share * (value - LevelAt(0)) : value;
  }
  // For the highest value of steps that may be left unread. False if they must be read.
  bool PassOver(double highest);

 private:
  // How far a value must rise above the level that the curve had `back` values ago.
  double LeastRise(size_t back, double highest_rise) const;
  std::optional<Spike> JudgeBuildUp(double value, int64_t step, size_t back) const;
  double LevelAt(size_t back) const { return levels_.Last(1, back)[0]; }

  History values_;
  History steps_;
  History levels_;  // The median of the last values, after each.
  History rises_;   // Of each value above the level before it.
};

}  // namespace steptape
