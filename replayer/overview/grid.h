#pragma once

#include <string>
#include <vector>

#include "core/step_set.h"
#include "schema/model.h"

// A run at a glance: rows of tensors by columns of steps. A cell keeps extremes and no averages, so a spike shows
// however many steps and tensors share its cell.
namespace steptape {

// Steps in bins of one width, which begin at multiples of that.
struct Columns {
  static Columns Covering(StepRange steps, int64_t width);

  StepRange steps() const { return {first, first + width * static_cast<int64_t>(count) - 1}; }
  size_t Of(int64_t step) const { return (step - first) / width; }

  int64_t first = 0;
  int64_t width = 1;
  size_t count = 0;
};

// A number, with the step and the tensor that had it.
struct Peak {
  double value = Summary::kNothing;
  int64_t step = kNoStep;
  uint32_t tensor = 0;  // In Grid::tensors.

  bool is_known() const { return step != kNoStep; }
};

// What some tensors did in some steps.
struct Extent {
  void Add(const Summary& summary, int64_t step, uint32_t tensor);
  // With `non_finite` false, it leaves out the row's NaN and Inf.
  void Add(const RollUpRow& row, uint32_t tensor, bool non_finite);
  // The larger of `min` and `max` in magnitude, without its sign.
  Peak Largest() const;

  uint64_t samples = 0;
  uint64_t skipped = 0;  // Tensors and steps that it should have, and lacks in whole or part.
  uint64_t nan = 0;
  uint64_t inf = 0;
  Peak min, max, lowest_abs_mean, highest_abs_mean;
  Peak first_nan, first_inf;  // They have no value.
  // Roll-ups have neither, so these mean something only with one sample.
  double mean = Summary::kNothing;
  double deviation = Summary::kNothing;
};

struct Grid {
  struct Row {
    std::string label;
    std::vector<Extent> cells = {};  // One for each column.
  };
  Columns columns;
  std::vector<Row> rows = {};
  std::vector<std::string> tensors = {};
};

// What a heat map shows of a cell.
enum class Statistic { kLargest, kHighestAbsMean, kLowestAbsMean, kNonFinite };
Result<Statistic> StatisticNamed(std::string_view name);

struct Reading {
  enum Flag : uint8_t { kNan = 1, kInf = 2, kPartial = 4, kAbsent = 8 };
  double value;  // Not negative. NaN if no number is finite.
  uint8_t flags;
  Peak cause;  // Where to look first: at the first NaN, or else at the value.
};
Reading Read(const Extent& cell, Statistic statistic);

// How a row begins: the median of the first quarter of its values, or NaN. What comes later cannot make itself usual.
double BaselineOf(const Grid::Row& row, Statistic statistic);

}  // namespace steptape
