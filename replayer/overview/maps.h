#pragma once

#include "core/selector.h"
#include "replayer/overview/layers.h"
#include "replayer/overview/sweep.h"

// The pictures of a run that people look at.
namespace steptape {

struct TensorFilter {
  Selector pattern;
  std::string scope = {};

  bool Picks(const std::string& name, uint32_t slot, Kind kind) const {
    return pattern.Matches(name, slot, kind) && IsUnder(name, scope);
  }
};

struct LayerMap {
  Grid layers;
  std::vector<std::string> scopes;  // Of its rows.
  Grid logged;  // A row for each of the first 64 logged names, and further losses. Losses come first.
};
LayerMap MapLayers(Trace& trace, const Resolution& resolution, const TensorFilter& filter, size_t most_rows,
                   const ProgressCallback& progress = {});

struct RankMap {
  Grid grid;
  std::vector<uint32_t> ranks;        // Of each of its tensors.
  std::vector<uint32_t> first_ranks;  // Of each row. If there are too many, neighbours share one.
};
// A cell is partial where one of its ranks has nothing.
RankMap MapRanks(const Trace& any, std::span<const uint32_t> ranks, const Resolution& resolution,
                 const TensorFilter& filter, size_t most_rows, const ProgressCallback& progress = {});

// One row, of NAME or NAME:SLOT over all its calls.
Grid HistoryOf(Trace& trace, const Resolution& resolution, std::string_view tensor,
               const ProgressCallback& progress = {});

// Something to point out on the axis of steps.
struct Landmark {
  enum Kind { kTrigger, kRestart, kEvicted, kGap };
  Kind kind;
  StepRange steps;
  std::string text;
  std::string tensor = {};
};
std::string_view Name(Landmark::Kind kind);
// Of the gaps in the numbering, only the longest 200.
std::vector<Landmark> LandmarksOf(const Trace& trace);

}  // namespace steptape
