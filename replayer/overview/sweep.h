#pragma once

#include <functional>

#include "replayer/overview/grid.h"
#include "replayer/progress.h"
#include "replayer/trace/trace.h"

// Fills grids from a trace's roll-ups and steps.
namespace steptape {

struct Resolution {
  Columns columns;
  int64_t span = 1;  // Of the coarsest roll-ups that fit a column, or 1 to read every step.
};

// One that is quick to fill, and then any sharper ones that are worth their time. Each has at most about
// `most_columns`. The costs are those of as many ranks like this one.
std::vector<Resolution> PlanResolutions(Trace& trace, StepRange steps, size_t most_columns, size_t ranks = 1);

// The largest `every` with which it was recorded.
int64_t EveryOf(const Trace& trace);
// The first and last step of which anything is known, also from roll-ups. Nothing if there is none.
std::optional<StepRange> SpanOf(const Trace& trace);
// It opens each, because the one that went wrong may have gone further than the others.
std::optional<StepRange> SpanOfAllRanks(const Trace& trace);

// A grid, and what goes into it.
struct Tally {
  Grid& grid;
  // The tensor's row, which it may add to the grid, or nothing to leave the tensor out. It is asked once for each.
  std::function<std::optional<size_t>(const std::string& name, uint32_t slot, Kind kind)> row_of;
};

// Adds one rank's steps to the grids, whose columns are the resolution's. A roll-up of evicted steps that reaches
// several columns gives its extremes to each, which counts as partial, and its NaN and Inf to that of the first.
void Sweep(Trace& trace, const Resolution& resolution, std::span<const Tally> tallies,
           const ProgressCallback& progress);

}  // namespace steptape
