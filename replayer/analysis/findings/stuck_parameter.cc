#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "core/text.h"
#include "replayer/analysis/findings/table.h"
#include "replayer/analysis/findings/update_fault.h"

namespace steptape {
namespace {

// Parameters that get a gradient and never move, and a model that has stopped moving.
class StuckParameterFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (!view.expects_updates()) return;
    const int64_t step = view.step().number;
    if (first_step_ == kNoStep) first_step_ = step;
    states_.resize(view.parameters().size());
    const double least = view.update_skipped() ? 0 : LargestGradient(view) * kNoiseRatio;
    bool any_moved = false;
    std::optional<size_t> first_pushed;
    for (size_t i = 0; i < states_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      if (parameter.entry == nullptr || parameter.node().meaning.trainable == Flag::kNo) continue;
      const std::optional<bool> moved = HasMoved(parameter, view, states_[i]);
      any_moved |= moved.value_or(false);
      if (!moved || *moved || least == 0 || !IsPushed(parameter, view, least)) continue;
      if (!first_pushed) first_pushed = i;
      if (!states_[i].has_moved) Count(parameter, view, states_[i].stall);
    }
    if (any_moved) {
      has_trained_ = true;
      halt_ = {};
    } else if (has_trained_ && first_pushed && view.parameters()[*first_pushed].update != nullptr) {
      Count(view.parameters()[*first_pushed], view, halt_);
    }
    highest_rate_ = std::max(highest_rate_, LoggedNumber(view.step(), "lr").value_or(0));
  }

  // A stuck parameter and a halted model stay so to the end of the run, so the first step of each roll-up shows them.
  void Skim(const RollUp& /*rollup*/, StepChoice& /*choice*/) override {}
  bool NeedsNextStep() const override { return halt_.steps > 0 && halt_.steps < kStepsOfHalt; }

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    std::vector<const Stall*> stuck;
    for (const State& state : states_) {
      const bool may_yet_move = !run_has_ended && state.stall.fault.cause == UpdateFault::kZeroRate;
      if (!state.has_moved && state.stall.steps >= (may_yet_move ? kPatience : kPersistence))
        stuck.push_back(&state.stall);
    }
    if (!stuck.empty()) {
      const Stall& first = **std::ranges::min_element(stuck, {}, [](const Stall* stall) { return stall->place.step; });
      const size_t alike =
          std::ranges::count(stuck, first.fault.cause, [](const Stall* stall) { return stall->fault.cause; });
      found.diagnoses.push_back(
          Describe(first, fmt::format("It had a gradient in {} steps and never changed.", first.steps), alike));
    } else if (halt_.steps >= (run_has_ended ? kStepsOfHalt : kPatience) &&
               halt_.fault.cause != UpdateFault::kRoundedAway &&
               10 * (halt_.last_step - halt_.place.step) >= halt_.last_step - first_step_) {
      found.diagnoses.push_back(
          Describe(halt_, fmt::format("From this step to step {}, no parameter changed.", halt_.last_step), 1));
    }
  }

 private:
  static constexpr size_t kPersistence = 3;
  static constexpr size_t kStepsOfHalt = 20;
  static constexpr double kNoiseRatio =
      1e-5;  // Some gradients are zero but for rounding, as that of a bias before a norm.

  // The steps in which a parameter had a gradient, and did not move.
  struct Stall {
    Place place;
    int64_t last_step = 0;
    size_t steps = 0;
    double rate = HUGE_VAL;
    UpdateFault fault;
  };
  struct State {
    std::optional<uint64_t> fingerprint;
    bool has_moved = false;
    Stall stall;
  };

  // Since the last step that was read. Nothing if that cannot be told.
  static std::optional<bool> HasMoved(const StepView::Parameter& parameter, const StepView& view, State& state) {
    // A copy in a narrow dtype may stand still for long, while its master weight moves.
    const bool by_master = parameter.master != nullptr && FollowsItsMaster(parameter, view);
    const Summary* value = view.SummaryOf(by_master ? *parameter.master : *parameter.end);
    if (value == nullptr || value->lacks(Summary::kChecksum) || value->count == 0) return std::nullopt;
    // A write after the update has no change of its own.
    if (!state.fingerprint && parameter.end != parameter.entry) {
      state.fingerprint = value->fingerprint;
      return std::nullopt;
    }
    const std::optional<Change>& change = view.At(*parameter.entry).row().change;
    const bool moved =
        std::exchange(state.fingerprint, value->fingerprint).value_or(value->fingerprint) != value->fingerprint ||
        (parameter.end == parameter.entry && change && change->abs_max > 0);
    if (moved && IsClearedBeforeUpdate(parameter, view)) return false;  // Only weight decay has moved it.
    state.has_moved |= moved;
    return moved;
  }

  // All backward passes count: where the trace does not say which its optimizer saw, that may be any.
  static bool IsPushed(const StepView::Parameter& parameter, const StepView& view, double least) {
    return parameter.gradient != nullptr && std::ranges::all_of(parameter.calls, [&](const Entry* call) {
             const Summary* push = view.SummaryOf(*call);
             return call->node->Has(Effect::kInPlace) || (push != nullptr && AbsMax(*push) > least);
           });
  }

  void Count(const StepView::Parameter& parameter, const StepView& view, Stall& stall) const {
    UpdateFault fault = WhyUnchanged(parameter, view, highest_rate_);
    const double rate = RateOf(view.step(), parameter.node()).value_or(0);
    const bool warms_up = rate > std::exchange(stall.rate, rate);
    if (warms_up && fault.cause == UpdateFault::kRoundedAway) {
      stall.steps = 0;
      return;
    }
    stall.last_step = view.step().number;
    if (stall.steps++ == 0) stall.place = view.At(*parameter.entry).place();
    // A schedule may begin or end at 0, and an optimizer may rest in some steps. The other steps tell more.
    if (stall.steps == 1 || fault.is_telling || !stall.fault.is_telling) stall.fault = std::move(fault);
  }

  static Diagnosis Describe(const Stall& stall, const std::string& what, size_t count) {
    Diagnosis found = {Symptom::kStuckParameter,
                       stall.place,
                       fmt::format("{} {}{}", what, stall.fault.sentence, AndOthers(count, "parameter")),
                       {{"steps_ge", kPersistence, static_cast<double>(stall.steps)}}};
    found.cause = stall.fault.cause;
    found.remedy = stall.fault.remedy;
    return found;
  }

  std::vector<State> states_;
  Stall halt_;  // Of the whole model, since it last moved.
  bool has_trained_ = false;
  int64_t first_step_ = kNoStep;
  double highest_rate_ = 0;
};

}  // namespace

std::unique_ptr<Finder> MakeStuckParameterFinder() { return std::make_unique<StuckParameterFinder>(); }

}  // namespace steptape
