#include "replayer/analysis/findings/loss_curve.h"

#include <algorithm>
#include <cmath>

namespace steptape {
namespace {

constexpr size_t kRecentRises = 64;
constexpr size_t kLongestBuildUp = 64;

}  // namespace

// A loss is measured against its latest level and its own noise. How far it has fallen says nothing about either.
double LossCurve::LeastRise(size_t back, double highest_rise) const {
  const double level = std::abs(LevelAt(back)), noise = NoiseOf(values_.Last(kValuesForNoise, back));
  const double first = std::abs(values_.EarlyMedian());
  // With small batches, or near zero, a healthy loss jumps to many times itself.
  const double unsteadiness = level == 0 ? 0.25 : std::clamp(noise / level, 0.1, 0.25);
  // Near zero a rise must also reach a tenth to a quarter of the first values, or a hundredth if the loss is very
  // steady.
  const double beside_first = std::min(unsteadiness * first, std::max({first / 100, 50 * highest_rise, 200 * noise}));
  return std::max({10 * noise, level / 4, 20 * unsteadiness * highest_rise, level > first / 5 ? 0 : beside_first});
}

std::optional<LossCurve::Spike> LossCurve::Judge(double value, int64_t step, bool may_wander) const {
  if (values_.size() < kValuesForLevel) return std::nullopt;
  std::optional<Spike> spike;
  if (const double level = LevelAt(0); value > level + std::abs(level) / 4) {
    const double limit = level + LeastRise(0, std::ranges::max(rises_.Last(kRecentRises)));
    if (value > limit) spike = {level, limit, step};
  }
  for (size_t back = 2; !spike && !may_wander && back <= kLongestBuildUp; back *= 2)
    spike = JudgeBuildUp(value, step, back);
  return spike;
}

// A spike that builds up lifts the level and the rises with it. So this judges by the curve as it was before.
std::optional<LossCurve::Spike> LossCurve::JudgeBuildUp(double value, int64_t step, size_t back) const {
  if (values_.size() < back + 2 * kValuesForLevel) return std::nullopt;
  const double level = LevelAt(back);
  if (!(level > 0 && value > 2 * level)) return std::nullopt;
  double highest_rise = 0;  // Over as many steps, before that.
  for (size_t i = back; i < back + kRecentRises && i + 1 < values_.size(); ++i)
    highest_rise = std::max(highest_rise, values_.Last(1, i)[0] - LevelAt(std::min(i + back + 1, values_.size() - 1)));
  const double least_rise = std::max({level, values_.EarlyMedian() / 10, LeastRise(back, highest_rise)});
  if (value <= level + least_rise || std::ranges::min(values_.Last(2)) <= level + least_rise / 8) return std::nullopt;
  // After a slow drift, one noisy value may pass the limit.
  if (back > kValuesForLevel && MedianOf(values_.Last(back / 4)) <= level + least_rise / 2) return std::nullopt;
  const double ordinary = level + std::max(level / 4, 3 * NoiseOf(values_.Last(kValuesForNoise, back)));
  size_t length = 0;
  while (length < back && values_.Last(1, length)[0] > ordinary) ++length;
  return Spike{level, level + least_rise, length == 0 ? step : static_cast<int64_t>(steps_.Last(length)[0])};
}

void LossCurve::Add(double value, int64_t step) {
  rises_.Add(values_.size() == 0 ? 0 : std::max(value - LevelAt(0), 0.0));
  values_.Add(value);
  steps_.Add(static_cast<double>(step));
  levels_.Add(MedianOf(values_.Last(kValuesForLevel)));
}

bool LossCurve::PassOver(double highest) {
  if (values_.size() < kValuesForLevel) return false;
  // The level comes from steps that lie far apart, so the loss may have fallen since.
  const double rise = highest - std::min(LevelAt(0), MedianOf(values_.Last(3)));
  if (rise > 0.75 * LeastRise(0, std::ranges::max(rises_.Last(kRecentRises)))) return false;
  for (size_t i = 0; i < kRecentRises / 2; ++i) rises_.Add(std::max(rise, 0.0));  // It stands for many steps.
  return true;
}

}  // namespace steptape
