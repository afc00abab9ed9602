#include "replayer/analysis/findings/table.h"

#include <algorithm>
#include <array>

namespace steptape {
namespace {

constexpr std::array kFindingKinds = std::to_array<FindingKind>({
    {Symptom::kOverflow, "overflow", "an overflow", "Run this op in a wider dtype, or scale its inputs down."},
    {Symptom::kInf, "inf", "Inf",
     "Keep this op's inputs within its range, as with a clamp or an epsilon, or use a wider dtype."},
    {Symptom::kNan, "nan", "NaN", "Guard the op that made it, as with a clamp or an epsilon.", MakeNonFiniteFinder},
    {Symptom::kException, "exception", "an exception", "Mend the line that raised it, or the input that it was given."},
    {Symptom::kLossScaleCollapse, "loss_scale_collapse", "a collapse of the loss scale",
     "Run the op that overflows in float32, or train in bfloat16.", MakeLossScaleCollapseFinder},
    {Symptom::kZeroLoss, "zero_loss", "a loss of exactly 0",
     "Check the labels, masks and weights that go into the loss.", MakeZeroLossFinder},
    {Symptom::kReplicaDrift, "replica_drift", "replicas that drift apart",
     "Give every replica the same start, gradients and update.", MakeReplicaDriftFinder, CompareReplicas},
    {Symptom::kRecomputeMismatch, "recompute_mismatch", "a recomputation that differs from the forward pass",
     "Make the checkpointed code depend only on its arguments, and not on state that changes before the backward pass.",
     MakeRecomputeMismatchFinder},
    {Symptom::kNoGradient, "no_gradient", "a parameter that gets no gradient",
     "Remove what cuts the graph, or set requires_grad=False if the parameter is meant to be frozen.",
     MakeNoGradientFinder},
    {Symptom::kStaleGradients, "stale_gradients", "gradients that are carried across an update",
     "Clear it between each update and the next backward pass, as with optimizer.zero_grad().",
     MakeStaleGradientsFinder},
    {Symptom::kWrongMode, "wrong_mode", "a module in the wrong mode", "Call model.train() after each validation.",
     MakeWrongModeFinder},
    {Symptom::kRepeatedBatch, "repeated_batch", "a batch that comes again",
     "Check how the data is seeded, and how it is split between workers.", MakeRepeatedBatchFinder, CompareBatches},
    {Symptom::kNearDTypeLimit, "near_dtype_limit", "growth towards a dtype's limit",
     "Normalise or clamp this tensor, or use a wider dtype.", MakeNearDTypeLimitFinder},
    {Symptom::kExplodingGradients, "exploding_gradients", "exploding gradients",
     "Clip the gradients, or lower the learning rate.", MakeExplodingGradientsFinder},
    {Symptom::kLossSpike, "loss_spike", "a loss spike",
     "Ask steptape why for its cause: a bad batch can be dropped, and a bad update needs a lower rate or clipping.",
     MakeLossSpikeFinder},
    {Symptom::kStarvedModule, "starved_module", "an expert that gets no tokens",
     "Add a load-balancing loss for the router, or give it more weight.", MakeStarvedModuleFinder, nullptr,
     /*needs_all_parts=*/true},
    {Symptom::kDeadActivation, "dead_activation", "a dead activation",
     "Lower the learning rate, check the initialisation of the layer before it, or use a leaky activation.",
     MakeDeadActivationFinder, nullptr, /*needs_all_parts=*/true},
    {Symptom::kSaturatedActivation, "saturated_activation", "a saturated activation",
     "Normalise its input, or initialise the layer before it with smaller weights.", MakeSaturatedActivationFinder,
     nullptr, /*needs_all_parts=*/true},
    {Symptom::kVanishingGradients, "vanishing_gradients", "vanishing gradients",
     "Add normalisation or residual connections after this layer, or check the initialisation.",
     MakeVanishingGradientsFinder, nullptr, /*needs_all_parts=*/true},
    {Symptom::kStuckParameter, "stuck_parameter", "a parameter that does not move",
     "Check that an optimizer updates this very tensor.", MakeStuckParameterFinder, nullptr, /*needs_all_parts=*/true},
    {Symptom::kMemoryGrowth, "memory_growth", "memory that grows",
     "Look for a list or a cache that gains something in every step, and store detach() or item() of a tensor.",
     MakeMemoryGrowthFinder},
});
static_assert(kFindingKinds.size() == static_cast<size_t>(Symptom::kMemoryGrowth) + 1 &&
              std::ranges::is_sorted(kFindingKinds, {}, &FindingKind::symptom));

}  // namespace

std::span<const FindingKind> FindingKinds() { return kFindingKinds; }
std::string_view Name(Symptom symptom) { return KindOf(symptom).name; }
std::string_view Title(Symptom symptom) { return KindOf(symptom).title; }

std::string MessageWithRemedy(const Diagnosis& found) {
  const char* gap = found.message.find('\n') == std::string::npos ? " " : "\n";
  return found.message + gap + std::string(found.remedy.empty() ? KindOf(found.symptom).remedy : found.remedy);
}

}  // namespace steptape
