#include "recorder/disk/live_judge.h"

#include <algorithm>
#include <cmath>

#include "judge/op_kinds.h"
#include "schema/implied.h"

namespace steptape {
namespace {

// A graph takes several times the memory of its step, so large ones are not kept side by side.
constexpr size_t kMaxGraphs = 4;
constexpr size_t kMaxNodesOfKeptGraphs = 100'000;

bool IsAllFinite(const CapturedStep& step) {
  const auto is_finite = [](const TensorRow& row) { return row.summary.nan + row.summary.inf() == 0; };
  const auto is_quiet = [](const Event& event) {
    return event.kind != EventKind::kOverflow && std::isfinite(event.value);
  };
  return std::ranges::all_of(step.tensors.rows, is_finite) && std::ranges::all_of(step.events, is_quiet);
}

}  // namespace

std::optional<Pin> LiveJudge::Judge(const CapturedStep& step, const Arrangement& arrangement) {
  const auto said = std::ranges::find(step.events, kUpdateSkipped, &Event::name);
  if (said != step.events.end() && said->value != 0) last_skipped_ = step.number;
  if (!judge_.is_clear() || !IsAllFinite(step)) return Ask(judge_, step, arrangement);
  const auto is_gradient = [](const CapturedNode& node) { return node.known->node.kind == Kind::kGradient; };
  judge_.PassOver(!step.facts.interrupted && std::ranges::any_of(step.nodes, is_gradient), said != step.events.end());
  return std::nullopt;
}

std::optional<Pin> LiveJudge::JudgeDraft(const CapturedStep& draft, const Arrangement& arrangement) {
  NonFiniteJudge copy = judge_;
  return Ask(copy, draft, arrangement);
}

std::optional<Pin> LiveJudge::JudgeLateEvent(int64_t step, const Event& event) {
  if (event.kind == EventKind::kOverflow && last_skipped_ != step)
    return Pin{.step = step, .reason = "overflow", .tensor = UnrecordedOpName(event), .harmful = true};
  if (event.kind != EventKind::kScalar || std::isfinite(event.value) || !NamesALoss(event.name)) return std::nullopt;
  return Pin{.step = step, .reason = std::isnan(event.value) ? "nan" : "inf", .tensor = event.name, .harmful = true};
}

const StepGraph* LiveJudge::GraphOf(const CapturedStep& step, const Arrangement& arrangement) {
  KnownGraph wanted = {{}, arrangement.order(), ScalarNames(step.events), nullptr};
  for (const Arrangement::ProgramSlice& program : arrangement.programs()) wanted.programs.push_back(program.id);
  for (const KnownGraph& known : graphs_) {
    if (known.programs == wanted.programs && known.order == wanted.order && known.scalars == wanted.scalars)
      return known.graph.get();
  }
  const auto is_large = [](const KnownGraph& known) {
    return known.graph->layout().all().size() > kMaxNodesOfKeptGraphs / kMaxGraphs;
  };
  std::erase_if(graphs_, is_large);
  if (graphs_.size() == kMaxGraphs) graphs_.pop_back();
  std::vector<std::shared_ptr<const Program>> programs;
  programs.reserve(arrangement.programs().size());
  for (const Arrangement::ProgramSlice& program : arrangement.programs())
    programs.push_back(std::make_shared<const Program>(ToProgram(program.nodes)));
  Result<std::shared_ptr<const Layout>> layout = Layout::Make(std::move(programs), wanted.order, wanted.scalars);
  if (!layout.ok()) return nullptr;
  wanted.graph = std::make_unique<StepGraph>(*std::move(layout));
  return graphs_.emplace_front(std::move(wanted)).graph.get();
}

std::optional<Pin> LiveJudge::Ask(NonFiniteJudge& judge, const CapturedStep& step, const Arrangement& arrangement) {
  const StepGraph* graph = GraphOf(step, arrangement);
  if (graph == nullptr) return std::nullopt;
  std::vector<TensorRow> rows = step.tensors.rows;
  AppendScalarRows(step.events, rows);
  const Overflows overflows = ResolveOverflows(graph->layout(), step.events);
  const std::optional<Birth> found =
      judge.Judge({step.number, {}, *graph, rows, overflows.positions, overflows.unmatched, step.facts.interrupted})
          .finding;
  if (!found) return std::nullopt;
  // A buffer may have been bad from the start, and do harm only now.
  return Pin{.step = step.number,
             .reason = std::string(ConditionOf(*found)),
             .tensor = found->place.tensor,
             .op_type = found->place.op_type,
             .source = found->place.source,
             .phase = found->place.phase,
             .harmful = found->harmful};
}

}  // namespace steptape
