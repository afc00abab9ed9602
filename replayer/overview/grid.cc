#include "replayer/overview/grid.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "core/errors.h"
#include "core/median.h"

namespace steptape {
namespace {

// A NaN, which stands for no finite number, loses both.
void Lower(Peak& peak, const Peak& other) {
  if (other.is_known() && (other.value < peak.value || (!peak.is_known() && !std::isnan(other.value)))) peak = other;
}

void Raise(Peak& peak, const Peak& other) {
  if (other.is_known() && (other.value > peak.value || (!peak.is_known() && !std::isnan(other.value)))) peak = other;
}

// Within a step, the one that was added first stays.
void KeepEarlier(Peak& peak, int64_t step, uint32_t tensor) {
  if (!peak.is_known() || step < peak.step) peak = {.step = step, .tensor = tensor};
}

}  // namespace

Columns Columns::Covering(StepRange steps, int64_t width) {
  return {steps.first / width * width, width, static_cast<size_t>(steps.last / width - steps.first / width + 1)};
}

void Extent::Add(const Summary& summary, int64_t step, uint32_t tensor) {
  ++samples;
  nan += summary.nan;
  inf += summary.inf();
  if (summary.nan > 0) KeepEarlier(first_nan, step, tensor);
  if (summary.inf() > 0) KeepEarlier(first_inf, step, tensor);
  Lower(min, {summary.min, step, tensor});
  Raise(max, {summary.max, step, tensor});
  Lower(lowest_abs_mean, {summary.abs_mean, step, tensor});
  Raise(highest_abs_mean, {summary.abs_mean, step, tensor});
  mean = summary.mean;
  deviation = summary.deviation;
}

void Extent::Add(const RollUpRow& row, uint32_t tensor, bool non_finite) {
  const auto peak = [tensor](const Extreme& extreme) { return Peak{extreme.value, extreme.step, tensor}; };
  samples += row.samples;
  skipped += row.skipped;
  Lower(min, peak(row.min));
  Raise(max, peak(row.max));
  Lower(lowest_abs_mean, peak(row.lowest_abs_mean));
  Raise(highest_abs_mean, peak(row.highest_abs_mean));
  if (!non_finite) return;
  nan += row.nan;
  inf += row.inf;
  if (row.nan > 0) KeepEarlier(first_nan, row.first_non_finite_step, tensor);
  if (row.inf > 0) KeepEarlier(first_inf, row.first_non_finite_step, tensor);
}

Peak Extent::Largest() const {
  Peak largest = !max.is_known() || -min.value > max.value ? min : max;
  largest.value = std::abs(largest.value);
  return largest;
}

Result<Statistic> StatisticNamed(std::string_view name) {
  constexpr std::array<std::string_view, 4> kNames = {"largest", "highest_abs_mean", "lowest_abs_mean", "non_finite"};
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return Invalid("there is no statistic '{}'", name);
  return static_cast<Statistic>(found - kNames.begin());
}

Reading Read(const Extent& cell, Statistic statistic) {
  Peak peak = statistic == Statistic::kHighestAbsMean  ? cell.highest_abs_mean
              : statistic == Statistic::kLowestAbsMean ? cell.lowest_abs_mean
                                                       : cell.Largest();
  const bool counts = statistic == Statistic::kNonFinite;
  const double value = counts && cell.samples > 0 ? static_cast<double>(cell.nan + cell.inf) : peak.value;
  if (cell.inf > 0 && (counts || !peak.is_known())) peak = cell.first_inf;
  const int flags = (cell.nan > 0 ? Reading::kNan : 0) | (cell.inf > 0 ? Reading::kInf : 0) |
                    (cell.samples == 0  ? Reading::kAbsent
                     : cell.skipped > 0 ? Reading::kPartial
                                        : 0);
  return {value, static_cast<uint8_t>(flags), cell.nan > 0 ? cell.first_nan : peak};
}

double BaselineOf(const Grid::Row& row, Statistic statistic) {
  std::vector<double> values;
  for (const Extent& cell : row.cells) {
    if (const double value = Read(cell, statistic).value; !std::isnan(value)) values.push_back(value);
  }
  if (values.empty()) return Summary::kNothing;
  values.resize((values.size() + 3) / 4);
  return MedianOf(values);
}

}  // namespace steptape
