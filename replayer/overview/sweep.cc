#include "replayer/overview/sweep.h"

#include <algorithm>
#include <array>
#include <list>
#include <set>

#include "core/selector.h"

namespace steptape {
namespace {

constexpr std::array<int64_t, 3> kSpans = {kCoarseRollUpSpan, kFineRollUpSpan, 1};

// Costs count summaries. A roll-up's row takes longer, and each frame has a price of its own.
constexpr uint64_t kCostOfRolledUpRow = 3;
constexpr uint64_t kCostOfFrame = 150;
constexpr uint64_t kCostOfAMoment = 400'000;
constexpr uint64_t kMostCost = 12'000'000;  // Unless the picture so far has too few columns to tell anything.
constexpr size_t kEnoughColumns = 32;

std::span<const int64_t> StepsIn(const Trace& trace, StepRange range) {
  return {std::ranges::lower_bound(trace.steps(), range.first), std::ranges::upper_bound(trace.steps(), range.last)};
}

class Sweeper {
 public:
  Sweeper(Trace& trace, const Resolution& resolution, std::span<const Tally> tallies, const ProgressCallback& progress)
      : trace_(trace),
        columns_(resolution.columns),
        span_(resolution.span),
        tallies_(tallies),
        progress_(progress),
        steps_(StepsIn(trace, columns_.steps())),
        done_(steps_.size()) {}

  void Run() {
    for (const int64_t span : {kCoarseRollUpSpan, kFineRollUpSpan}) {
      if (span <= span_) AddRollUps(span);
    }
    for (size_t i = 0; i < steps_.size(); ++i) {
      if (!done_[i]) AddStep(steps_[i]);
    }
    const bool coarse = span_ == kCoarseRollUpSpan;
    AddEvicted(coarse ? kCoarseRollUpSpan : kFineRollUpSpan);
    AddEvicted(coarse ? kFineRollUpSpan : kCoarseRollUpSpan);
    for (const Tally& tally : tallies_) {
      for (Grid::Row& row : tally.grid.rows) row.cells.resize(columns_.count);
    }
    for (const size_t column : lossy_columns_) {
      for (const auto& [grid, row] : rows_used_) ++grid->rows[row].cells[column].skipped;
    }
  }

 private:
  struct Target {
    Grid* grid;
    size_t row;
    uint32_t tensor;
    Extent& CellAt(size_t column) const { return grid->rows[row].cells[column]; }
  };
  struct Route {
    uint32_t slot;
    Kind kind;
    std::vector<Target> targets;
  };

  const std::vector<Target>& TargetsOf(const std::string& name, uint32_t slot, Kind kind) {
    std::list<Route>& routes = routes_[name];
    for (const Route& route : routes) {
      if (route.slot == slot && route.kind == kind) return route.targets;
    }
    std::vector<Target>& targets = routes.emplace_back(Route{slot, kind, {}}).targets;
    for (const auto& [grid, row_of] : tallies_) {
      const std::optional<size_t> row = IsListed(kind) ? row_of(name, slot, kind) : std::nullopt;
      if (!row) continue;
      grid.rows[*row].cells.resize(columns_.count);
      targets.push_back({&grid, *row, static_cast<uint32_t>(grid.tensors.size())});
      grid.tensors.push_back(TensorName(name, slot, slot + 1));
      rows_used_.emplace(&grid, *row);
    }
    return targets;
  }

  bool IsWanted(int64_t span, int64_t first, int64_t last) const {
    return last - first + 1 == span && first <= columns_.steps().last && last >= columns_.first;
  }

  void Advance(size_t steps) {
    steps_done_ += steps;
    if (progress_) progress_(steps_done_, steps_.size());
  }

  void AddRollUps(int64_t span) {
    const auto index_of = [&](int64_t step) { return std::ranges::lower_bound(steps_, step) - steps_.begin(); };
    const auto wanted = [&](int64_t first, int64_t last) {
      const auto end = done_.begin() + index_of(last + 1);
      return IsWanted(span, first, last) && std::find(done_.begin() + index_of(first), end, false) != end;
    };
    trace_.ForEachRollUp(wanted, [&](const RollUp& rollup, const std::vector<int64_t>& steps) {
      // Its extremes must not be those of a step that was replaced, or that lies elsewhere.
      const auto fits = [&](int64_t step) {
        return columns_.steps().Contains(step) && columns_.Of(step) == columns_.Of(steps[0]) && !done_[index_of(step)];
      };
      if (steps.empty() || steps.size() != rollup.steps.size() || !std::ranges::all_of(steps, fits)) return;
      for (const int64_t step : steps) done_[index_of(step)] = true;
      Add(rollup, columns_.Of(steps[0]));
      Advance(steps.size());
    });
  }

  void AddEvicted(int64_t span) {
    const auto wanted = [&](int64_t first, int64_t last) { return IsWanted(span, first, last); };
    trace_.ForEachEvictedRollUp(wanted, [&](const RollUp& rollup, const std::vector<int64_t>& steps) {
      std::set<size_t> columns;
      for (const int64_t step : steps) {
        if (columns_.steps().Contains(step) && evicted_done_.insert(step).second) columns.insert(columns_.Of(step));
      }
      for (const size_t column : columns) Add(rollup, column);
    });
  }

  void Add(const RollUp& rollup, size_t column) {
    const StepRange steps =
        Columns{columns_.first + columns_.width * static_cast<int64_t>(column), columns_.width, 1}.steps();
    const bool reaches_beyond = !steps.Contains(rollup.steps.front()) || !steps.Contains(rollup.steps.back());
    if (rollup.losses > 0 || reaches_beyond) lossy_columns_.insert(column);
    for (const RollUpRow& row : rollup.rows) {
      for (const Target& target : TargetsOf(row.name, row.slot, row.kind))
        target.CellAt(column).Add(row, target.tensor, /*non_finite=*/steps.Contains(row.first_non_finite_step));
    }
  }

  void AddStep(int64_t number) {
    const size_t column = columns_.Of(number);
    const Result<std::shared_ptr<const Step>> loaded = trace_.Load(number);
    Advance(1);
    if (!loaded.ok() || !(*loaded)->incomplete.empty()) lossy_columns_.insert(column);
    if (!loaded.ok()) return;
    const Step& step = **loaded;
    if (step.layout != layout_) RouteLayout(step.layout);
    for (const auto& [index, target] : routed_rows_) {
      const TensorRow& row = step.tensors.rows[index];
      Extent& cell = target.CellAt(column);
      if (row.skipped() || row.summary.unknown != 0) ++cell.skipped;
      if (!row.skipped()) cell.Add(row.summary, number, target.tensor);
    }
  }

  void RouteLayout(std::shared_ptr<const Layout> layout) {
    layout_ = std::move(layout);
    routed_rows_.clear();
    for (const Entry& entry : layout_->entries()) {
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
        for (const Target& target : TargetsOf(entry.node->name, slot, entry.node->kind))
          routed_rows_.emplace_back(entry.first_row + slot, target);
      }
    }
  }

  Trace& trace_;
  const Columns columns_;
  const int64_t span_;
  const std::span<const Tally> tallies_;
  const ProgressCallback& progress_;
  const std::span<const int64_t> steps_;
  std::vector<bool> done_;  // For each of those, whether a roll-up stood in for it.
  size_t steps_done_ = 0;
  std::set<int64_t> evicted_done_;
  std::set<size_t> lossy_columns_;
  std::set<std::pair<Grid*, size_t>> rows_used_;
  StringMap<std::list<Route>> routes_;
  std::shared_ptr<const Layout> layout_;
  std::vector<std::pair<uint32_t, Target>> routed_rows_;  // Of that layout.
};

}  // namespace

std::vector<Resolution> PlanResolutions(Trace& trace, StepRange steps, size_t most_columns, size_t ranks) {
  const std::span<const int64_t> present = StepsIn(trace, steps);
  const auto last = trace.Load(!present.empty() ? present.back() : trace.steps().empty() ? 0 : trace.steps().back());
  const uint64_t rows = last.ok() ? (*last)->layout->rows() : 0;
  int64_t least_width = (steps.last - steps.first) / static_cast<int64_t>(std::max<size_t>(most_columns, 1)) + 1;
  // Once columns hold several steps anyway, none falls between those that `every` records.
  if (least_width > 1) least_width = std::max(least_width, EveryOf(trace));

  std::vector<Resolution> plan;
  for (const int64_t span : kSpans) {
    const uint64_t frames = std::min<uint64_t>(present.size(), steps.last / span - steps.first / span + 1);
    const uint64_t cost = ranks * frames * (kCostOfFrame + rows * (span > 1 ? kCostOfRolledUpRow : 1));
    const Resolution next = {Columns::Covering(steps, (least_width + span - 1) / span * span), span};
    if (!plan.empty()) {
      const Columns& so_far = plan.back().columns;
      const bool hardly_sharper = 3 * next.columns.width > 2 * so_far.width;
      if (hardly_sharper || (cost > kMostCost && so_far.count >= kEnoughColumns)) continue;
    }
    if (cost <= kCostOfAMoment) plan.clear();
    plan.push_back(next);
  }
  return plan;
}

int64_t EveryOf(const Trace& trace) { return std::ranges::max_element(trace.attempts(), {}, &Attempt::every)->every(); }

std::optional<StepRange> SpanOf(const Trace& trace) {
  std::vector<StepRange> known = trace.evicted();
  if (!trace.steps().empty()) known.push_back({trace.steps().front(), trace.steps().back()});
  if (known.empty()) return std::nullopt;
  return StepRange{std::ranges::min(known, {}, &StepRange::first).first,
                   std::ranges::max(known, {}, &StepRange::last).last};
}

std::optional<StepRange> SpanOfAllRanks(const Trace& trace) {
  std::optional<StepRange> all = SpanOf(trace);
  for (const uint32_t rank : trace.ranks()) {
    if (rank == trace.rank()) continue;
    const Result<Trace> peer = trace.OpenPeer(rank);
    const std::optional<StepRange> own = peer.ok() ? SpanOf(*peer) : std::nullopt;
    if (own) all = !all ? *own : StepRange{std::min(all->first, own->first), std::max(all->last, own->last)};
  }
  return all;
}

void Sweep(Trace& trace, const Resolution& resolution, std::span<const Tally> tallies,
           const ProgressCallback& progress) {
  Sweeper(trace, resolution, tallies, progress).Run();
}

}  // namespace steptape
