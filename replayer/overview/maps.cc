#include "replayer/overview/maps.h"

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "replayer/analysis/roles.h"
#include "schema/implied.h"

namespace steptape {
namespace {

constexpr size_t kMostLogged = 64;
constexpr size_t kMostHoles = 200;

// From the run's two ends, so that rows stay where they are as one zooms.
std::vector<Layers::Named> SampleOf(Trace& trace, const TensorFilter& filter) {
  std::vector<Layers::Named> sample;
  if (trace.steps().empty()) return sample;
  for (const int64_t number : {trace.steps().front(), trace.steps().back()}) {
    const Result<std::shared_ptr<const Step>> step = trace.Load(number);
    for (const Entry& entry : step.ok() ? (*step)->layout->entries() : std::span<const Entry>()) {
      const Node& node = *entry.node;
      if (node.outputs > 0 && filter.Picks(node.name, 0, node.kind))
        sample.push_back({node.name, node.kind, node.owner});
    }
  }
  // Gradients come last layer first.
  const auto is_gradient = [](const Layers::Named& tensor) { return tensor.kind == Kind::kGradient; };
  if (std::ranges::all_of(sample, is_gradient)) std::ranges::reverse(sample);
  return sample;
}

void AddHoles(const Trace& trace, std::vector<Landmark>& marks) {
  const std::vector<int64_t>& steps = trace.steps();
  const int64_t every = EveryOf(trace);
  std::vector<StepRange> holes;
  for (size_t i = 1; i < steps.size(); ++i) {
    if (steps[i] - steps[i - 1] <= every) continue;
    const auto evicted = std::ranges::lower_bound(trace.evicted(), steps[i - 1], {}, &StepRange::last);
    if (evicted == trace.evicted().end() || evicted->first > steps[i])
      holes.push_back({steps[i - 1] + 1, steps[i] - 1});
  }
  std::ranges::stable_sort(holes, {}, [](const StepRange& hole) { return hole.first - hole.last; });
  holes.resize(std::min(holes.size(), kMostHoles));
  for (const StepRange& hole : holes) marks.push_back({Landmark::kGap, hole, "Not recorded"});
}

}  // namespace

LayerMap MapLayers(Trace& trace, const Resolution& resolution, const TensorFilter& filter, size_t most_rows,
                   const ProgressCallback& progress) {
  LayerMap map = {{resolution.columns}, {}, {resolution.columns}};
  Layers layers(SampleOf(trace, filter), filter.scope, most_rows);
  const auto catch_up = [&] {
    for (const auto& [label, scope] : std::span(layers.rows()).subspan(map.scopes.size())) {
      map.layers.rows.push_back({label});
      map.scopes.push_back(scope == filter.scope ? "" : scope);
    }
  };
  catch_up();
  const auto layer_of = [&](const std::string& name, uint32_t slot, Kind kind) -> std::optional<size_t> {
    if (!filter.Picks(name, slot, kind)) return std::nullopt;
    const size_t row = layers.RowOf({name, kind});
    catch_up();
    return row;
  };
  const auto series_of = [&](const std::string& name, uint32_t, Kind kind) -> std::optional<size_t> {
    if (kind != Kind::kLogged || map.logged.rows.size() >= (NamesALoss(name) ? 2 : 1) * kMostLogged)
      return std::nullopt;
    map.logged.rows.push_back({name});
    return map.logged.rows.size() - 1;
  };
  Sweep(trace, resolution, std::array{Tally{map.layers, layer_of}, Tally{map.logged, series_of}}, progress);
  std::ranges::stable_sort(map.logged.rows, std::greater(), [](const Grid::Row& row) { return NamesALoss(row.label); });
  return map;
}

RankMap MapRanks(const Trace& any, std::span<const uint32_t> ranks, const Resolution& resolution,
                 const TensorFilter& filter, size_t most_rows, const ProgressCallback& progress) {
  RankMap map = {{resolution.columns}, {}, {}};
  const size_t band = (ranks.size() + most_rows - 1) / most_rows;
  for (size_t i = 0; i < ranks.size(); ++i) {
    if (i % band == 0) {
      map.first_ranks.push_back(ranks[i]);
      const uint32_t last = ranks[std::min(i + band, ranks.size()) - 1];
      map.grid.rows.push_back(
          {last == ranks[i] ? fmt::format("rank {}", last) : fmt::format("ranks {}-{}", ranks[i], last),
           std::vector<Extent>(resolution.columns.count)});
    }
    const auto row_of = [&](const std::string& name, uint32_t slot, Kind kind) {
      return filter.Picks(name, slot, kind) ? std::optional(i / band) : std::nullopt;
    };
    const auto advance = [&](uint64_t, uint64_t) {
      if (progress) progress(i, ranks.size());
    };
    std::vector<uint64_t> samples;
    for (const Extent& cell : map.grid.rows.back().cells) samples.push_back(cell.samples);
    if (Result<Trace> peer = any.OpenPeer(ranks[i]); peer.ok())
      Sweep(*peer, resolution, std::array{Tally{map.grid, row_of}}, advance);
    for (size_t column = 0; Extent & cell : map.grid.rows.back().cells)
      cell.skipped += cell.samples == samples[column++] ? 1 : 0;
    map.ranks.resize(map.grid.tensors.size(), ranks[i]);
  }
  return map;
}

Grid HistoryOf(Trace& trace, const Resolution& resolution, std::string_view tensor, const ProgressCallback& progress) {
  Grid grid = {resolution.columns, {{std::string(tensor)}}};
  const NameAndSlot split = SplitSlot(tensor).value_or(NameAndSlot{tensor, 0});
  const auto row_of = [&](const std::string& name, uint32_t slot, Kind) {
    const bool is_it = (name == tensor && slot == 0) || (name == split.name && slot == split.slot);
    return is_it ? std::optional<size_t>(0) : std::nullopt;
  };
  Sweep(trace, resolution, std::array{Tally{grid, row_of}}, progress);
  return grid;
}

std::string_view Name(Landmark::Kind kind) {
  constexpr std::array<std::string_view, 4> kNames = {"trigger", "restart", "evicted", "gap"};
  return kNames.at(kind);
}

std::vector<Landmark> LandmarksOf(const Trace& trace) {
  std::vector<Landmark> marks;
  for (const StepRange& range : trace.evicted())
    marks.push_back({Landmark::kEvicted, range, "Removed to stay within the budget. Roll-ups stand in for them"});
  AddHoles(trace, marks);
  for (const Gap& gap : trace.gaps()) {
    if (!gap.steps.empty() && !trace.IsReplaced(gap))
      marks.push_back({Landmark::kGap, {gap.steps.front(), gap.steps.back()}, "Damaged: " + gap.cause});
  }
  for (const Attempt& attempt : trace.attempts()) {
    if (&attempt == trace.attempts().data() || !attempt.first_step) continue;
    marks.push_back({Landmark::kRestart,
                     {*attempt.first_step, *attempt.first_step},
                     fmt::format("Restarted, as attempt {}", attempt.number)});
  }
  for (const Pin& pin : trace.pins()) {
    const bool replaced = trace.AttemptOf(pin.step) != pin.attempt;
    const std::string where = replaced ? fmt::format(" in attempt {}, which is replaced here", pin.attempt) : "";
    marks.push_back({Landmark::kTrigger,
                     {pin.step, pin.step},
                     fmt::format("Trigger '{}' fired{}", pin.reason, where),
                     replaced ? "" : pin.tensor});
  }
  return marks;
}

}  // namespace steptape
