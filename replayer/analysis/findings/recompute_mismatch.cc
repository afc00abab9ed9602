#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <unordered_set>

#include "core/magnitude.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Activation checkpointing that gives the backward pass other values than the forward pass had.
class RecomputeMismatchFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.new_layout()) StudyLayout(view);
    fingerprints_.clear();
    // By position: whether an entry differs from the forward pass, and the mismatch that this goes back to.
    std::vector<std::pair<bool, const Entry*>> differences;
    for (const Recomputed& op : recomputed_) {
      const Entry* forward = MismatchOf(op, view);
      if (forward == nullptr) continue;
      differences.resize(view.step().layout->all().size());
      auto& [differs, origin] = differences[op.entry->position];
      bool reads_gradient = false;  // A reversible network or an implicit layer runs modules on other inputs.
      bool reads_the_same = true;
      for (const auto& [input, slot] : view.InputsOf(*op.entry)) {
        if (origin == nullptr) origin = differences[input->position].second;
        reads_gradient |= input->node->phase == Phase::kBackward;
        reads_the_same &= !differences[input->position].first;
      }
      differs = true;
      const Tensor again = view.At(*op.entry), first = view.At(*forward);
      if (origin == nullptr && !reads_gradient &&
          ((reads_the_same && DrawsAnew(again, first)) || IsBeyondRounding(again, first)))
        origin = op.entry;
      if (origin != nullptr && matters_[op.entry->position]) return Report(*origin, view);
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
  static constexpr size_t kFewCalls = 32;

  using Entries = std::vector<const Entry*>;
  // Outside modules an op has another name when it is recomputed, and autocast's cache may shift the numbers. So it
  // may stand for any forward op of its type and line.
  struct Recomputed {
    const Entry* entry;
    std::span<const Entry* const> same_name;
    const Entries* same_line;
  };

  static bool IsOriginal(const Entry& op) { return op.node->phase == Phase::kForward && op.node->outputs > 0; }

  void StudyLayout(const StepView& view) {
    const Layout& layout = *view.step().layout;
    recomputed_.clear();
    by_line_.clear();
    for (const Entry& entry : layout.ops()) {
      const Node& node = *entry.node;
      if (node.phase == Phase::kRecompute && node.kind == Kind::kOutput && node.outputs > 0 &&
          !node.Has(Effect::kCollective))
        recomputed_.push_back({&entry, layout.Calls(node.name), &by_line_[{node.type, node.source}]});
    }
    for (const Entry& entry : recomputed_.empty() ? std::span<const Entry>() : layout.ops()) {
      const auto line = IsOriginal(entry) ? by_line_.find({entry.node->type, entry.node->source}) : by_line_.end();
      if (line != by_line_.end()) line->second.push_back(&entry);
    }
    // A running statistic that is updated twice changes no gradient.
    matters_.assign(recomputed_.empty() ? 0 : layout.all().size(), false);
    for (const Entry& entry : recomputed_.empty() ? std::span<const Entry>() : layout.ops()) {
      if (entry.node->Has(Effect::kModule)) matters_[entry.position] = true;
      if (entry.node->phase != Phase::kBackward || entry.node->outputs == 0) continue;
      for (const auto& [input, slot] : view.InputsOf(entry)) matters_[input->position] = true;
    }
  }

  // The forward op that is most like it, or null if it equals one or has none.
  const Entry* MismatchOf(const Recomputed& op, const StepView& view) {
    constexpr size_t kMostCandidates = 1024;
    const Tensor tensor = view.At(*op.entry);
    if (tensor.summary() == nullptr || !tensor.summary()->all_finite()) return nullptr;
    const auto fingerprint = [&](const Entry& entry) { return view.At(entry).row().summary.fingerprint; };
    const auto equals = [&](const Entry* call) {
      return IsOriginal(*call) && fingerprint(*call) == fingerprint(*op.entry);
    };
    if (op.same_name.size() <= kFewCalls && std::ranges::any_of(op.same_name, equals)) return nullptr;
    for (const Entry& entry : fingerprints_.empty() ? view.step().layout->ops() : std::span<const Entry>()) {
      if (IsOriginal(entry)) fingerprints_.insert(fingerprint(entry));
    }
    if (fingerprints_.contains(fingerprint(*op.entry))) return nullptr;
    if (op.same_name.size() + op.same_line->size() > kMostCandidates)
      return Draws(tensor.node()) ? Nearest(tensor, op.same_name.first(1), view) : nullptr;
    const Entry *named = Nearest(tensor, op.same_name, view), *on_line = Nearest(tensor, *op.same_line, view);
    if (named == nullptr || on_line == nullptr) return named != nullptr ? named : on_line;
    return Distance(tensor, view.At(*on_line)) < Distance(tensor, view.At(*named)) ? on_line : named;
  }

  static const Entry* Nearest(const Tensor& tensor, std::span<const Entry* const> candidates, const StepView& view) {
    const Entry* nearest = nullptr;
    for (const Entry* op : candidates) {
      if (!IsOriginal(*op) || view.SummaryOf(*op) == nullptr ||
          !std::ranges::equal(view.At(*op).shape(), tensor.shape()))
        continue;
      if (nearest == nullptr || Distance(tensor, view.At(*op)) < Distance(tensor, view.At(*nearest))) nearest = op;
    }
    return nearest;
  }

  static double Distance(const Tensor& a, const Tensor& b) {
    const Summary &x = *a.summary(), &y = *b.summary();
    const double apart = std::max(std::abs(x.min - y.min), std::abs(x.max - y.max)) / std::max(AbsMax(x), AbsMax(y));
    return std::max(apart, std::abs(x.abs_mean - y.abs_mean) / std::max(x.abs_mean, y.abs_mean));
  }

  static bool Draws(const Node& node) { return node.meaning.effects.HasAny({Effect::kRandom, Effect::kDropout}); }

  // For two results of the same inputs that differ.
  static bool DrawsAnew(const Tensor& recomputed, const Tensor& forward) {
    const Node& node = recomputed.node();
    return Draws(node) && (node.Has(Effect::kPrimitive) || recomputed.summary()->zero != forward.summary()->zero);
  }

  // A kernel that is not deterministic, or another kernel without autograd, rounds differently.
  static bool IsBeyondRounding(const Tensor& recomputed, const Tensor& forward) {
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

  std::vector<Recomputed> recomputed_;
  std::map<std::pair<std::string_view, std::string_view>, Entries> by_line_;  // The forward ops, by type and source.
  std::unordered_set<uint64_t> fingerprints_;  // Of the step's forward ops, once they are needed.
  std::vector<bool> matters_;                  // By position: it is a module's output, or the backward pass reads it.
  std::optional<Diagnosis> found_;
  int64_t last_step_ = kNoStep;
};

}  // namespace

std::unique_ptr<Finder> MakeRecomputeMismatchFinder() { return std::make_unique<RecomputeMismatchFinder>(); }

}  // namespace steptape
