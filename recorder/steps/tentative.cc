#include "recorder/steps/tentative.h"

#include <algorithm>
#include <utility>

namespace steptape {
namespace {

// Masks must not use up the room for the stretch that matters.
constexpr uint32_t kMostStretchesKeptForMasks = 8;
constexpr uint32_t kMostStretchesKept = 32;

}  // namespace

void TentativeOps::Begin(const CapturedStep& step, uint32_t positions) {
  if (start_) return;
  const TensorTable& table = step.tensors;
  start_ = {step.nodes.size(),
            table.dimensions.size(),
            table.arguments.size(),
            table.collectives.size(),
            static_cast<uint32_t>(table.rows.size()),
            positions};
}

TentativeOps::Badness TentativeOps::NewsUpTo(size_t end, const CapturedStep& step) {
  Badness worst = Badness::kFinite;
  for (; scanned_ < end; ++scanned_) {
    const CapturedNode& captured = step.nodes[scanned_];
    const Node& node = captured.known->node;
    for (const TensorRow& row : std::span(step.tensors.rows).subspan(captured.first_row, node.outputs)) {
      const Summary& summary = row.summary;
      if (summary.nan + summary.inf() == 0) continue;
      const Badness badness = summary.nan > 0            ? Badness::kNan
                              : summary.positive_inf > 0 ? Badness::kPositiveInf
                                                         : Badness::kNegativeInf;
      // A dropped stretch may have handed on the NaN that a kept one shows.
      if (node.Is(TensorRole::kOperand) && has_kept_grave_ && badness > Badness::kNegativeInf) continue;
      // All inputs of a call have one line, and no module.
      const std::string_view what = node.Is(TensorRole::kBatch) ? node.name : node.type;
      if (seen_.emplace(what, node.scope, node.source, badness).second) worst = std::max(worst, badness);
    }
  }
  return worst;
}

TentativeOps::Outcome TentativeOps::End(CapturedStep& step, std::string_view pass) {
  const Start start = *std::exchange(start_, std::nullopt);
  NewsUpTo(start.nodes, step);
  const Badness news = NewsUpTo(step.nodes.size(), step);
  const auto is_lasting = [&](const CapturedNode& captured) {
    const Node& node = captured.known->node;
    if (IsSidePass(pass) && !IsSidePass(captured.known->graph)) return true;  // Another thread is training.
    return (node.kind != Kind::kOutput && node.kind != Kind::kInput) || node.Is(TensorRole::kLaterWrite);
  };
  // The writer may already have the values of a kept row.
  if (std::ranges::any_of(std::span(step.nodes).subspan(start.nodes), is_lasting) ||
      std::ranges::any_of(step.kept_rows, [&](uint32_t row) { return row >= start.rows; }))
    return Outcome::kKept;
  const bool is_grave = news > Badness::kNegativeInf;
  if (news != Badness::kFinite && kept_ < (is_grave ? kMostStretchesKept : kMostStretchesKeptForMasks)) {
    ++kept_;
    has_kept_grave_ |= is_grave;
    return Outcome::kKept;
  }
  CutBack(start, step);
  scanned_ = start.nodes;
  return is_grave ? Outcome::kDroppedWithNews : Outcome::kDropped;
}

void TentativeOps::CutBack(const Start& start, CapturedStep& step) {
  TensorTable& table = step.tensors;
  step.nodes.resize(start.nodes);
  table.rows.resize(start.rows);
  table.dimensions.resize(start.dimensions);
  table.arguments.resize(start.arguments);
  table.collectives.resize(start.collectives);
  std::erase_if(table.skip_reasons, [&](const auto& reason) { return reason.first >= start.rows; });
  std::erase_if(step.suspects, [&](const Suspect& suspect) { return suspect.row >= start.rows; });
}

}  // namespace steptape
