#include "replayer/analysis/findings/parallelism.h"

#include <algorithm>
#include <map>
#include <set>

#include "schema/run_facts.h"

namespace steptape {
namespace {

// What one group of ranks exchanges in a step.
struct Traffic {
  bool in_forward = false;
  bool reduces_in_forward = false;
  uint64_t gradients_sent = 0, gradients_received = 0;
};

std::map<std::string, Traffic> TrafficOf(const StepView& view) {
  constexpr uint64_t kLargestMetric = 8;
  std::map<std::string, Traffic> by_ranks;
  const std::span<const Entry> ops = view.step().layout->ops();
  uint32_t first_total = UINT32_MAX;
  for (const StepView::Trained& trained : view.trained())
    first_total = std::min(first_total, trained.gradient->position);
  for (const CollectiveOp& collective : view.step().tensors.collectives) {
    if (collective.position >= ops.size()) continue;
    const Entry& op = ops[collective.position];
    uint64_t numbers = 0;
    for (uint32_t slot = 0; slot < op.node->outputs; ++slot) numbers += view.At(op, slot).row().summary.count;
    const bool reduces = op.node->Has(Effect::kReduction);
    Traffic& traffic = by_ranks[collective.ranks];
    if (op.node->phase == Phase::kBackward || op.node->phase == Phase::kOptimizer || op.position > first_total) {
      if (reduces) (collective.completed ? traffic.gradients_received : traffic.gradients_sent) += numbers;
    } else if (numbers > kLargestMetric && !IsSidePass(*op.graph)) {
      traffic.in_forward = true;
      traffic.reduces_in_forward |= reduces;
    }
  }
  return by_ranks;
}

}  // namespace

Parallelism ParallelismOf(const StepView& view) {
  std::set<const Placement*> placements;
  uint64_t numbers = 0;
  for (const StepView::Parameter& parameter : view.parameters()) {
    if (parameter.gradient == nullptr) continue;
    placements.insert(view.At(*parameter.entry).placement());
    numbers += view.At(*parameter.entry).row().summary.count;
  }
  const auto all = [&](auto is) {
    return !placements.empty() &&
           std::ranges::all_of(placements, [&](const Placement* one) { return one != nullptr && is(*one); });
  };
  const bool is_cut =
      std::ranges::any_of(placements, [](const Placement* one) { return one != nullptr && one->is_cut(); });
  Parallelism found;
  for (const auto& [ranks, traffic] : TrafficOf(view)) {
    found.splits_model |= traffic.in_forward;
    found.reduces_gradients |= traffic.gradients_sent > 0;
    // FSDP gathers weights in the forward pass, and scatters the sum of their gradients.
    const bool averages = is_cut ? !traffic.reduces_in_forward && traffic.gradients_sent > traffic.gradients_received
                                 : !traffic.in_forward;
    if (averages && numbers > 0 && 2 * traffic.gradients_sent >= numbers) found.data_ranks = ranks;
  }
  // Those of DDP, and those of ZeRO and FSDP1.
  if (all([](const Placement& one) { return !one.is_cut(); }) ||
      all([](const Placement& one) { return one.Has(MeshAxis::Role::kFlat); }))
    found.data_ranks = (*placements.begin())->ranks().text();
  return found;
}

uint64_t BatchDigest(std::span<const Entry* const> inputs, const StepView& view) {
  constexpr uint64_t kFewestIntegers = 8;
  uint64_t digest = 0;
  bool is_distinctive = false;
  for (const Entry* input : inputs) {
    const Summary* summary = view.SummaryOf(*input);
    if (summary == nullptr || summary->lacks(Summary::kChecksum)) return 0;
    digest = WithBatchTensor(digest, *summary);
    is_distinctive |=
        summary->min < summary->max && (summary->count >= kFewestIntegers || IsFloating(view.At(*input).row().dtype));
  }
  return is_distinctive ? digest : 0;
}

}  // namespace steptape
