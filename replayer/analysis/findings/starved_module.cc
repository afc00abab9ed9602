#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/magnitude.h"
#include "core/text.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// The part of a parameter's name up to a number, such as "layers.0.mlp.experts.3", and what its siblings begin with.
struct Numbered {
  std::string_view path;
  std::string_view stem;
};

std::vector<Numbered> NumberedPartsOf(std::string_view name) {
  std::vector<Numbered> parts;
  for (size_t dot = name.find('.'); dot != std::string_view::npos; dot = name.find('.', dot + 1)) {
    const std::string_view path = name.substr(0, dot), stem = path.substr(0, path.find_last_not_of("0123456789") + 1);
    if (stem.size() < path.size()) parts.push_back({path, stem});
  }
  return parts;
}

// Experts that a router no longer chooses. Such an expert has no gradient, while its siblings do.
class StarvedModuleFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.update_skipped() || !view.step().incomplete.empty() || LargestGradient(view) == 0) return;
    states_.resize(view.parameters().size());
    Families families;
    for (size_t i = 0; i < states_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      if (parameter.entry == nullptr || parameter.node().meaning.trainable == Flag::kNo) continue;
      State& state = states_[i];
      if (!IsIdle(parameter, view) && IdleSlicesOf(parameter, view) == 0) {
        // A stray token now and then does not feed an expert.
        if (state.idle > 0 && (10 * ++state.busy > state.idle || ++state.busy_in_a_row == 3)) state = {};
        continue;
      }
      state.busy_in_a_row = 0;
      if (state.idle++ == 0) state.since = view.step().number;
      // The router may not have run in this step, so it is looked for again now and then.
      const size_t rounds = state.idle / kFewestSteps;
      if (!state.found && state.idle % kFewestSteps == 0 && (rounds & (rounds - 1)) == 0)
        state.found = Examine(parameter, view, state.since, families);
    }
  }

  // Only an expert that is still without tokens at the end counts, so the first step of each roll-up shows it.
  void Skim(const RollUp& /*rollup*/, StepChoice& /*choice*/) override {}
  bool NeedsNextStep() const override {
    return std::ranges::any_of(
        states_, [](const State& state) { return state.idle > 1 && state.idle < kFewestSteps && state.busy == 0; });
  }

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    std::map<std::string_view, const State*> starved;
    for (const State& state : states_) {
      if (state.found && state.idle >= (run_has_ended ? kFewestSteps : kPatience))
        starved.try_emplace(state.found->place.scope, &state);
    }
    if (starved.empty()) return;
    const State& first =
        *std::ranges::min_element(starved, {}, [](const auto& one) { return one.second->since; })->second;
    Diagnosis& diagnosis = found.diagnoses.emplace_back(*first.found);
    diagnosis.message += fmt::format(" That held in {} of the {} steps that were read from here on.{}", first.idle,
                                     first.idle + first.busy, AndOthers(starved.size(), "module"));
    diagnosis.measures = {{"steps_ge", kFewestSteps, static_cast<double>(first.idle)}};
  }

 private:
  static constexpr size_t kFewestSteps = 20;

  struct State {
    size_t idle = 0, busy = 0, busy_in_a_row = 0;
    int64_t since = 0;
    std::optional<Diagnosis> found;
  };
  struct Router {
    std::string name;
    const Entry* op;
    uint64_t tokens;
  };

  static bool IsIdle(const StepView::Parameter& parameter, const StepView& view) {
    const Summary* gradient = parameter.gradient != nullptr ? view.SummaryOf(*parameter.gradient) : nullptr;
    return parameter.gradient == nullptr || (gradient != nullptr && gradient->count > 0 && IsAllZero(*gradient));
  }

  // Transformers keeps all experts of a layer in one tensor, and the gradient has zeros for each that was not used.
  static uint64_t IdleSlicesOf(const StepView::Parameter& parameter, const StepView& view) {
    if (parameter.gradient == nullptr) return 0;
    const Tensor gradient = view.At(*parameter.gradient);
    const Summary* summary = gradient.summary();
    if (summary == nullptr || summary->zero == 0 || gradient.shape().size() != 3 || gradient.is_part()) return 0;
    const uint64_t slice = summary->count / static_cast<uint64_t>(std::max<int64_t>(gradient.shape()[0], 1));
    // Zeros that are scattered over all experts, as after a ReLU, do not add up to whole slices.
    const uint64_t idle = slice > 0 && summary->zero % slice <= slice / 50 ? summary->zero / slice : 0;
    return idle > 0 && Lowercase(parameter.node().name).find("expert") != std::string::npos ? idle : 0;
  }

  // A layer near the experts that runs before them, and has an output for each.
  static std::optional<Router> FindRouter(std::string_view experts, std::string_view block, int64_t count,
                                          const StepView& view) {
    std::optional<Router> router;
    for (const Entry& op : view.step().layout->ops()) {
      if (!IsInForwardPass(op)) continue;
      for (const auto& [input, slot] : view.InputsOf(op)) {
        const Node& weight = *input->node;
        if (weight.kind != Kind::kParameter) continue;
        if (weight.name.starts_with(experts) && op.node->outputs > 0) return router;
        const Span<int64_t> shape = view.At(*input).whole_shape();
        const Summary* scores = view.SummaryOf(op);
        if (shape.size() != 2 || (shape[0] != count && shape[1] != count) || !IsWithin(weight.name, block) ||
            op.node->Has(Effect::kLookup) || scores == nullptr)
          continue;
        const Span<int64_t> result = view.At(op).shape();
        if (!result.empty() && result.back() == count && count > 0)
          router = {weight.scope.empty() ? weight.name : weight.scope, &op, scores->count / count};
      }
    }
    return std::nullopt;
  }

  // Numbered modules of one stem, such as the experts of a layer.
  struct Family {
    std::map<std::string_view, bool> is_busy;
    std::optional<std::optional<Router>> router;  // Once it has been looked for.
  };
  using Families = std::map<std::string_view, Family>;

  static Families FamiliesIn(const StepView& view) {
    Families families;
    for (const StepView::Parameter& parameter : view.parameters()) {
      if (parameter.entry == nullptr) continue;
      for (const auto& [path, stem] : NumberedPartsOf(parameter.node().name))
        families[stem].is_busy[path] |= !IsIdle(parameter, view);
    }
    return families;
  }

  // `families` is empty until a call in this step needs it.
  static std::optional<Diagnosis> Examine(const StepView::Parameter& parameter, const StepView& view, int64_t since,
                                          Families& families) {
    const auto describe = [&](std::string_view module, const Router& router, const std::string& who) {
      Place place =
          PlaceIn(view.step(), view.step().layout->Calls(module).empty() ? parameter.node().name : std::string(module));
      place.step = since;
      place.scope = module;
      PointAt(*router.op, view.step(), place);
      return Diagnosis{
          Symptom::kStarvedModule, std::move(place),
          fmt::format("The router {} sends none of its {} tokens to {}.", router.name, router.tokens, who)};
    };
    if (!IsIdle(parameter, view)) {
      const int64_t count = view.At(*parameter.gradient).shape()[0];
      const std::optional<Router> router =
          FindRouter(parameter.node().name, ParentPath(parameter.node().scope), count, view);
      // With fewer tokens, some expert or other is idle in most steps.
      if (!router || router->tokens < 8 * static_cast<uint64_t>(count)) return std::nullopt;
      return describe(
          parameter.node().scope, *router,
          fmt::format("{} of the {} experts in {}", IdleSlicesOf(parameter, view), count, parameter.node().name));
    }
    if (families.empty()) families = FamiliesIn(view);
    for (const auto& [path, stem] : NumberedPartsOf(parameter.node().name)) {
      auto& [is_busy, router] = families[stem];
      if (is_busy[path]) continue;
      if (!router) {
        const bool any_is_busy = std::ranges::any_of(is_busy, [](const auto& sibling) { return sibling.second; });
        router = any_is_busy ? FindRouter(stem, ParentPath(ParentPath(ParentPath(path))), std::ssize(is_busy), view)
                             : std::nullopt;
      }
      if (*router && (*router)->tokens >= 2 * is_busy.size())
        return describe(path, **router, fmt::format("{}, one of {} experts", path, is_busy.size()));
    }
    return std::nullopt;
  }

  std::vector<State> states_;
};

}  // namespace

std::unique_ptr<Finder> MakeStarvedModuleFinder() { return std::make_unique<StarvedModuleFinder>(); }

}  // namespace steptape
