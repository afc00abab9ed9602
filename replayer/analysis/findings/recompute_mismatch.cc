#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Activation checkpointing that gives the backward pass other values than the forward pass had.
class RecomputeMismatchFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.new_layout()) StudyLayout(view);
    std::vector<const Entry*> origins;  // By position: the mismatch from which an entry differs.
    for (const auto& [entry, calls] : recomputed_) {
      const Entry* forward = MismatchOf(*entry, calls, view);
      if (forward == nullptr) continue;
      origins.resize(view.step().layout->all().size());
      const Entry*& origin = origins[entry->position];
      bool reads_gradient = false;  // A reversible network or an implicit layer runs modules on other inputs.
      for (const auto& [input, slot] : view.InputsOf(*entry)) {
        if (origin == nullptr) origin = origins[input->position];
        reads_gradient |= input->node->phase == Phase::kBackward;
      }
      if (origin == nullptr && !reads_gradient && IsBeyondRounding(view.At(*entry), view.At(*forward))) origin = entry;
      if (origin != nullptr && matters_[entry->position]) return Report(*origin, view);
    }
  }

  // Such a fault belongs to the code, so it comes with new ops and shows in every step that has them.
  void Skim(const RollUp& /*rollup*/, StepChoice& choice) override { choice.new_ops = true; }

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    if (!found_) return;
    Diagnosis& mismatch = found.diagnoses.emplace_back(*found_);
    if (last_step_ > mismatch.when) mismatch.message += fmt::format(" It recurs, last in step {}.", last_step_);
  }

 private:
  void StudyLayout(const StepView& view) {
    const Layout& layout = *view.step().layout;
    recomputed_.clear();
    for (const Entry& entry : layout.ops()) {
      const Node& node = *entry.node;
      if (node.phase == Phase::kRecompute && node.kind == Kind::kOutput && node.outputs > 0 &&
          !node.Has(Effect::kCollective))
        recomputed_.emplace_back(&entry, layout.Calls(node.name));
    }
    // A running statistic that is updated twice changes no gradient.
    matters_.assign(recomputed_.empty() ? 0 : layout.all().size(), false);
    for (const Entry& entry : recomputed_.empty() ? std::span<const Entry>() : layout.ops()) {
      if (entry.node->Has(Effect::kModule)) matters_[entry.position] = true;
      if (entry.node->phase != Phase::kBackward || entry.node->outputs == 0) continue;
      for (const auto& [input, slot] : view.InputsOf(entry)) matters_[input->position] = true;
    }
  }

  // The latest forward op that it should equal, or null if it equals one or has none. Outside modules an op has another
  // name when it is recomputed, and autocast's cache may shift the numbers. So any op of its type and line will do.
  static const Entry* MismatchOf(const Entry& entry, std::span<const Entry* const> calls, const StepView& view) {
    const Tensor tensor = view.At(entry);
    if (tensor.summary() == nullptr || !tensor.summary()->all_finite()) return nullptr;
    const auto is_forward = [&](const Entry& op) {
      return op.node->phase == Phase::kForward && op.node->outputs > 0 && op.position < entry.position &&
             op.node->type == entry.node->type;
    };
    const auto equals = [&](const Entry& op) {
      return is_forward(op) && view.At(op).row().summary.fingerprint == tensor.summary()->fingerprint;
    };
    if (std::ranges::any_of(calls, [&](const Entry* call) { return equals(*call); })) return nullptr;
    const Entry* nearest = nullptr;
    for (const Entry& op : view.step().layout->ops().first(entry.position)) {
      if (!is_forward(op)) continue;
      if (equals(op)) return nullptr;
      const Tensor other = view.At(op);
      const bool is_counterpart = op.node->name == entry.node->name || op.node->source == entry.node->source;
      if (!is_counterpart || other.summary() == nullptr || !std::ranges::equal(other.shape(), tensor.shape())) continue;
      if (nearest == nullptr || Distance(tensor, other) < Distance(tensor, view.At(*nearest))) nearest = &op;
    }
    return nearest;
  }

  static double Distance(const Tensor& a, const Tensor& b) {
    const Summary &x = *a.summary(), &y = *b.summary();
    const double apart = std::max({std::abs(x.min - y.min), std::abs(x.max - y.max)}) / std::max(AbsMax(x), AbsMax(y));
    return std::max(apart, std::abs(x.abs_mean - y.abs_mean) / std::max(x.abs_mean, y.abs_mean));
  }

  static bool Draws(const Node& node) { return node.meaning.effects.HasAny({Effect::kRandom, Effect::kDropout}); }

  // A kernel that is not deterministic, or another kernel without autograd, rounds differently.
  static bool IsBeyondRounding(const Tensor& recomputed, const Tensor& forward) {
    if (Draws(recomputed.node()) && recomputed.node().Has(Effect::kPrimitive)) return true;
    if (Draws(recomputed.node()) && recomputed.summary()->zero != forward.summary()->zero) return true;
    return recomputed.row().dtype != forward.row().dtype ||
           Distance(recomputed, forward) > std::max(1e-3, 4 * EpsilonOf(recomputed.row().dtype));
  }

  void Report(const Entry& origin, const StepView& view) {
    last_step_ = view.step().number;
    if (found_) return;
    const bool draws = Draws(*origin.node);
    found_ = {Symptom::kRecomputeMismatch, view.At(origin).place(),
              fmt::format("When checkpointing ran it again, it {} than in the forward pass. So the gradients belong to "
                          "another computation than the loss.",
                          draws ? "drew other random numbers" : "gave another result")};
    if (draws)
      found_->remedy =
          "Leave preserve_rng_state=True, and draw from PyTorch's default generator inside the checkpointed code.";
  }

  std::vector<std::pair<const Entry*, std::span<const Entry* const>>> recomputed_;  // Each with the calls of its name.
  std::vector<bool> matters_;  // By position: it is a module's output, or the backward pass reads it.
  std::optional<Diagnosis> found_;
  int64_t last_step_ = kNoStep;
};

}  // namespace

std::unique_ptr<Finder> MakeRecomputeMismatchFinder() { return std::make_unique<RecomputeMismatchFinder>(); }

}  // namespace steptape
