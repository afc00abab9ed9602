#include <fmt/format.h>

#include <set>

#include "replayer/analysis/findings/graph_cut.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Parameters that an optimizer has and that the loss depends on, and that never get a gradient.
class NoGradientFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    is_studied_ &= !view.new_layout();
    if (!view.expects_updates() || !view.step().incomplete.empty() || view.step().facts.interrupted) return;
    states_.resize(view.parameters().size());
    if (!is_studied_) StudyLayout(view);
    for (const size_t i : without_gradient_) {
      State& state = states_[i];
      const Summary* value = view.SummaryOf(*view.parameters()[i].end);
      // Something else trains it, as a moving average does.
      state.is_trained |=
          value == nullptr ||
          std::exchange(state.fingerprint, value->fingerprint).value_or(value->fingerprint) != value->fingerprint;
      ++state.steps;
    }
  }

  void Skim(const RollUp& rollup, StepChoice& choice) override {
    choice.new_ops = true;
    if (without_gradient_.empty()) return;
    std::set<std::string_view> gradients;
    for (const RollUpRow& row : rollup.rows) {
      if (row.kind == Kind::kGradient) gradients.insert(row.name);
    }
    for (State& state : states_)
      state.is_trained |= state.found && gradients.contains(state.found->place.tensor + ".grad");
  }

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    std::vector<const State*> cut_off;
    for (const State& state : states_) {
      if (!state.is_trained && state.steps >= (run_has_ended ? kFewestSteps : kPatience)) cut_off.push_back(&state);
    }
    if (cut_off.empty()) return;
    const State& first = *cut_off.front();
    Diagnosis& diagnosis = found.diagnoses.emplace_back(*first.found);
    diagnosis.message = fmt::format(
        "It is in an optimizer, and in {} steps the loss depended on it, but it never got a gradient.{}{}{}",
        first.steps, diagnosis.message.empty() ? "" : " ", diagnosis.message, AndOthers(cut_off.size(), "parameter"));
    diagnosis.measures = {{"steps_ge", kFewestSteps, static_cast<double>(first.steps)}};
  }

 private:
  static constexpr size_t kFewestSteps = 3;
  static constexpr size_t kMostCutsLookedFor = 16;

  struct State {
    bool is_trained = false;
    std::optional<uint64_t> fingerprint;
    size_t steps = 0;
    std::optional<Diagnosis> found;
  };

  void StudyLayout(const StepView& view) {
    is_studied_ = true;
    without_gradient_.clear();
    std::optional<ForwardFlow> flow;
    for (size_t i = 0; i < states_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      State& state = states_[i];
      state.is_trained |= parameter.gradient != nullptr;
      if (state.is_trained || parameter.update == nullptr) continue;
      if (parameter.node().meaning.trainable != Flag::kYes || parameter.node().meaning.optimizer < 0) continue;
      if (!flow) flow.emplace(view);
      if (!flow->ReachesLoss(*parameter.entry)) continue;
      without_gradient_.push_back(i);
      if (state.found) continue;
      // Only the first that stays without a gradient is described.
      const ForwardFlow::Cut cut =
          without_gradient_.size() <= kMostCutsLookedFor ? flow->FindCut(*parameter.entry) : ForwardFlow::Cut();
      state.found = {Symptom::kNoGradient, view.At(*parameter.entry).place(), cut.sentence};
      state.found->remedy = cut.remedy;
      if (cut.op != nullptr) PointAt(*cut.op, view.step(), state.found->place);
    }
  }

  std::vector<State> states_;
  std::vector<size_t> without_gradient_;
  bool is_studied_ = false;
};

}  // namespace

std::unique_ptr<Finder> MakeNoGradientFinder() { return std::make_unique<NoGradientFinder>(); }

}  // namespace steptape
