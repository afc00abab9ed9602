#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/magnitude.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Updates that use a gradient which an earlier update has used too.
class StaleGradientsFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    states_.resize(view.parameters().size());
    if (view.new_layout()) StudyLayout(view);
    const bool follows = std::exchange(last_step_, view.step().number) == view.step().facts.previous;
    const bool is_skipped = view.update_skipped();
    bool any = false;
    for (size_t i = 0; i < states_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      State& state = states_[i];
      // What the steps in between did is not known, unless its optimizer steps in all of them.
      if (!follows) state.is_used.fill(state.always_updates && state.updates > 0);
      if (parameter.gradient == nullptr) continue;
      state.always_updates &= parameter.update != nullptr;
      any |= Follow(parameter, view, is_skipped, state);
    }
    stale_steps_ += any ? 1 : 0;
    if (any) last_stale_step_ = last_step_;
  }

  // The op that adds to a gradient is new in the first step that does so.
  void Skim(const RollUp& /*rollup*/, StepChoice& choice) override { choice.new_ops = true; }
  bool NeedsNextStep() const override {
    return stale_steps_ > 0 && stale_steps_ < kFewestSteps && last_step_ == last_stale_step_;
  }

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    if (stale_steps_ < kFewestSteps) return;
    const size_t stale = std::ranges::count(states_, true, &State::was_stale);
    const size_t updated = std::ranges::count_if(states_, [](const State& state) { return state.updates > 0; });
    found.diagnoses.push_back(
        {Symptom::kStaleGradients,
         *first_,
         fmt::format("The backward pass added to the gradient that the last update had already used, because nothing "
                     "cleared it in between. "
                     "That goes for {}, and happened in {} of the steps that were read, last in step {}.",
                     stale == updated ? "all parameters" : fmt::format("{} of {} parameters", stale, updated),
                     stale_steps_, last_stale_step_),
         {{"steps_ge", kFewestSteps, static_cast<double>(stale_steps_)}}});
  }

 private:
  static constexpr size_t kFewestSteps = 3;

  // How a call of a gradient came about. With neither an op nor a carried gradient, it began anew.
  struct Accumulation {
    const Entry* sum = nullptr;   // The op that added to what the gradient held,
    StepView::Input addend = {};  // and what it added.
    const Entry* carried = nullptr;
    bool repeats = false;  // This call records the previous call's gradient again, perhaps all-reduced or clipped.
  };
  struct State {
    std::vector<Accumulation> calls;
    // Whether the gradient holds something that an update has used. FSDP adds up its reduced gradients apart.
    std::array<bool, 2> is_used = {};
    bool always_updates = true;
    bool was_stale = false;
    size_t updates = 0;
  };

  void StudyLayout(const StepView& view) {
    for (size_t i = 0; i < states_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      states_[i].calls.clear();
      const Entry* carried = nullptr;
      for (const Entry* owned : parameter.gradient != nullptr ? view.step().layout->OwnedBy(parameter.node().name)
                                                              : std::span<const Entry* const>()) {
        if (owned->node->Is(TensorRole::kCarriedGradient)) carried = owned;
        if (owned->node->name != parameter.gradient->node->name) continue;
        states_[i].calls.push_back(FromOps(*owned, view));
        states_[i].calls.back().carried = std::exchange(carried, nullptr);
      }
    }
  }

  static Accumulation FromOps(const Entry& call, const StepView& view) {
    const std::span<const StepView::Input> writers = view.InputsOf(call);
    if (call.node->Has(Effect::kInPlace) || writers.size() != 1) return {.repeats = call.node->Has(Effect::kInPlace)};
    const Entry& op = *writers[0].entry;
    if (op.node->kind == Kind::kGradient) return {.repeats = true};
    const std::span<const StepView::Input> inputs = view.InputsOf(op);
    if (!op.node->Has(Effect::kAdd) || !op.node->Has(Effect::kInPlace) || inputs.empty()) return {};
    // Autograd also adds up the terms of one pass in place. What a gradient held before its step has no edge.
    const Node& held = *inputs.front().entry->node;
    const bool adds_to_gradient = inputs.size() == 1 || held.kind == Kind::kGradient ||
                                  held.phase != Phase::kBackward || op.node->owner == call.node->owner;
    return adds_to_gradient ? Accumulation{&op, inputs.back()} : Accumulation();
  }

  // Whether the gradient held anything but zeros when this was added to it.
  static bool AddsToSomething(const Accumulation& how, const StepView& view) {
    if (const Summary* carried = how.carried != nullptr ? view.SummaryOf(*how.carried) : nullptr)
      return !IsAllZero(*carried);
    if (how.sum == nullptr) return false;
    const Summary *sum = view.SummaryOf(*how.sum), *addend = view.SummaryOf(*how.addend.entry, how.addend.slot);
    if (sum == nullptr || addend == nullptr || sum->count != addend->count || !sum->all_finite()) return false;
    // A sum in another dtype, or in another order, may differ a little.
    const double tolerance =
        view.At(*how.sum).row().dtype == view.At(*how.addend.entry, how.addend.slot).row().dtype ? 1e-5 : 1e-2;
    return std::abs(sum->abs_mean - addend->abs_mean) > tolerance * addend->abs_mean;
  }

  // Goes through the parameter's gradients and updates in order. Says whether an update got a stale gradient.
  bool Follow(const StepView::Parameter& parameter, const StepView& view, bool is_skipped, State& state) {
    const std::span<const Entry* const> updates =
        parameter.update != nullptr ? view.step().layout->updates() : std::span<const Entry* const>();
    bool is_stale = false;
    const Entry* added = nullptr;  // The first call since the last update that added to what that had used.
    size_t call = 0;
    const auto go_to = [&](uint32_t position) {
      for (; call < state.calls.size() && parameter.calls[call]->position < position; ++call) {
        if (state.calls[call].repeats && state.calls[call].carried == nullptr) continue;
        const bool is_reduced = view.At(*parameter.calls[call]).row().placement > 0;
        bool& is_used = state.is_used.at(is_reduced ? 1 : 0);
        is_used = is_used && AddsToSomething(state.calls[call], view);
        if (is_used && added == nullptr) added = parameter.calls[call];
        if (!is_used && added != nullptr && (view.At(*added).row().placement > 0) == is_reduced) added = nullptr;
      }
    };
    for (const Entry* update : updates) {
      if (update->node->meaning.optimizer != parameter.update->node->meaning.optimizer) continue;
      go_to(update->position);
      if (added != nullptr && !is_skipped) {
        is_stale = state.was_stale = true;
        if (!first_) PointAt(*update, view.step(), first_.emplace(view.At(*added).place()));
      }
      added = nullptr;
      state.is_used.fill(true);
      ++state.updates;
    }
    go_to(UINT32_MAX);
    return is_stale;
  }

  std::vector<State> states_;
  std::optional<Place> first_;
  size_t stale_steps_ = 0;
  int64_t last_step_ = kNoStep, last_stale_step_ = kNoStep;
};

}  // namespace

std::unique_ptr<Finder> MakeStaleGradientsFinder() { return std::make_unique<StaleGradientsFinder>(); }

}  // namespace steptape
