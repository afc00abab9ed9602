#include "replayer/rerun/plan.h"

#include <algorithm>

#include "core/errors.h"
#include "core/strided.h"
#include "core/text.h"

namespace steptape {
namespace {

// As the step ended.
std::optional<StateKey> KeyOfHeld(const Step* step, const std::string& name) {
  const std::span<const Entry* const> calls =
      step != nullptr ? step->layout->Calls(name) : std::span<const Entry* const>();
  if (calls.empty() || !IsHeld(calls.back()->node->kind)) return std::nullopt;
  const Tensor tensor(*step, step->layout->EndOf(*calls.back()), 0);
  return tensor.summary() != nullptr ? std::optional(KeyOf(tensor)) : std::nullopt;
}

// Whether any is new.
bool GatherKept(const std::shared_ptr<const Step>& step, RerunPlan& plan) {
  const size_t had = plan.kept.size();
  for (const Entry& entry : step->layout->all().subspan(step->layout->ops().size())) {
    const Tensor tensor(*step, entry, 0);
    const bool is_state = entry.node->kind != Kind::kRerun || entry.node->Is(TensorRole::kSnapshot);
    if (is_state && tensor.is_kept()) plan.kept.try_emplace(KeyOf(tensor), OwnedTensor{step, tensor});
  }
  return plan.kept.size() > had;
}

// A step that could be the first to execute, and the state that it lacks for that.
struct Candidate {
  int64_t number;
  ptrdiff_t at_hand;  // How many of its tensors the caller has.
  std::vector<StartingTensor> missing;
};

// Whether executing `step` gives all that the step after it lacks.
bool Provides(const Step& step, const std::vector<StartingTensor>& start, const Candidate& next) {
  std::set<StateKey> began_with;
  for (const StartingTensor& tensor : start) began_with.insert(tensor.key);
  return std::ranges::all_of(next.missing, [&](const StartingTensor& wanted) {
    const std::optional<StateKey> ended_as = KeyOfHeld(&step, wanted.name);
    return ended_as ? ended_as == wanted.key : began_with.contains(wanted.key);
  });
}

std::string Obstacle(const std::vector<Candidate>& candidates) {
  const Candidate &wanted = candidates.front(),
                  &nearest = *std::ranges::max_element(candidates, {}, &Candidate::at_hand);
  const size_t others = nearest.missing.size() - 1;
  return fmt::format(
      "the state that step {} began with is not at hand: {} lacks {}{}. Give --state a checkpoint of the model and its "
      "optimizer from just before {}",
      wanted.number, &nearest == &wanted ? "it" : fmt::format("step {}, which comes nearest,", nearest.number),
      nearest.missing.front().name, others > 0 ? " and " + Counted(others, "other tensor") : "",
      candidates.size() > 1 ? fmt::format("one of steps {}-{}", candidates.back().number, wanted.number) : "that step");
}

}  // namespace

Result<Recipe> LoadRecipe(const Step& step) {
  const std::string context = fmt::format("step {} cannot be rerun", FormatStep(step.number));
  const std::span<const Entry* const> calls = step.layout->Calls(kRecipeName);
  if (calls.empty() || calls.back()->node->kind != Kind::kRerun) {
    return MakeError(ErrorCode::kNotRecorded, "{}: {}", context,
                     step.incomplete.empty()
                         ? "it was not recorded with rerunnable=True or --rerunnable, or it replays a CUDA graph"
                         : step.incomplete);
  }
  const Tensor tensor(step, *calls.back(), 0);
  if (!step.incomplete.empty() || !tensor.is_kept()) {
    const std::string& why = step.incomplete.empty() ? step.why_removed : step.incomplete;
    return MakeError(ErrorCode::kNotRecorded, "{}: {}", context, why.empty() ? "its recipe was dropped" : why);
  }
  const Result<Bytes> bytes = tensor.ReadValues();
  Result<Recipe> recipe = bytes.ok() ? DecodeRecipe(*bytes) : bytes.error();
  if (!recipe.ok()) return Within(context, recipe.error());
  for (size_t i = 0; i < recipe->instructions.size(); ++i) {
    const recipe::Action action = recipe->instructions[i].action;
    if (action != recipe::Action::kLoad && action != recipe::Action::kGraph) continue;
    STEPTAPE_ASSIGN(const Tensor loaded, TensorOf(step, *recipe, i));
    if (!loaded.is_kept()) {
      return MakeError(ErrorCode::kNotRecorded, "{}: the values of {}, which entered it from outside, were dropped",
                       context, loaded.name());
    }
  }
  return recipe;
}

Result<Tensor> TensorOf(const Step& step, const Recipe& recipe, size_t instruction) {
  const std::string& name = recipe.texts[recipe.instructions[instruction].subject];
  if (recipe.instructions[instruction].action == recipe::Action::kGraph) return TensorInRecipe(step, name, 0, 0);
  return TensorInRecipe(step, name, recipe.OperandsOf(instruction)[1].number, recipe.OperandsOf(instruction)[2].number);
}

Result<Tensor> TensorInRecipe(const Step& step, const std::string& name, uint64_t call, uint64_t slot) {
  const std::span<const Entry* const> calls = step.layout->Calls(name);
  const bool held = !calls.empty() && IsHeld(calls.back()->node->kind);
  const Entry* entry = held ? calls.back() : call < calls.size() ? calls[call] : nullptr;
  if (entry != nullptr && slot < entry->node->outputs) return Tensor(step, *entry, slot);
  return MakeError(ErrorCode::kDamaged, "the recipe of step {} names {}, which the step lacks", step.number, name);
}

Result<std::vector<int64_t>> ChooseStepsToRerun(Trace& trace, const std::optional<std::string>& wanted) {
  const auto check = [&](int64_t number) -> Status {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
    STEPTAPE_TRY(LoadRecipe(*step));
    return {};
  };
  for (const Pin& pin : wanted ? std::vector<Pin>() : trace.pins()) {
    if (trace.AttemptOf(pin.step) == pin.attempt && check(pin.step).ok()) return std::vector{pin.step};
  }
  STEPTAPE_ASSIGN(const StepSet set,
                  StepSet::Parse(wanted.value_or(trace.steps().empty() ? "0" : FormatStep(trace.steps().back()))));
  STEPTAPE_ASSIGN(const std::vector<int64_t> steps, trace.Select(set));
  for (const int64_t step : steps) STEPTAPE_TRY(check(step));
  return steps;
}

StateKey KeyOf(const Tensor& tensor) {
  return {tensor.row().dtype, tensor.row().summary.count, tensor.own_fingerprint()};
}

Result<std::vector<StartingTensor>> StartingState(Trace& trace, const Step& step, const Recipe& recipe) {
  std::vector<StartingTensor> state;
  for (size_t i = 0; i < recipe.instructions.size(); ++i) {
    if (recipe.instructions[i].action != recipe::Action::kState) continue;
    const std::string& name = recipe.texts[recipe.instructions[i].subject];
    const recipe::View& view = recipe.views[recipe.OperandsOf(i)[0].number];
    const recipe::Operand& fingerprint = recipe.OperandsOf(i)[1];
    const auto dtype = static_cast<DType>(view.dtype);
    std::optional<StateKey> key =
        StateKey{dtype, ElementCount(recipe.shape(view)).value_or(0) * NumbersPerElement(dtype),
                 static_cast<uint64_t>(fingerprint.number)};
    if (fingerprint.tag == recipe::Tag::kNone) {
      const Entry* snapshot = step.layout->LastOwned(name, TensorRole::kSnapshot);
      key = snapshot != nullptr ? KeyOfHeld(&step, snapshot->node->name) : std::nullopt;
    }
    if (!key) key = KeyOfHeld(trace.LoadPrevious(step).get(), name);
    if (!key) {
      return MakeError(ErrorCode::kNotRecorded, "step {} cannot be rerun: what {} began it as is not recorded",
                       step.number, name);
    }
    state.push_back({name, *key});
  }
  return state;
}

Result<RerunPlan> PlanRerun(Trace& trace, int64_t number, const std::set<StateKey>& at_hand) {
  RerunPlan plan;
  std::vector<Candidate> candidates;  // The latest first.
  const auto is_complete = [&](Candidate& candidate) {
    std::erase_if(candidate.missing, [&](const StartingTensor& tensor) {
      return at_hand.contains(tensor.key) || plan.kept.contains(tensor.key);
    });
    return candidate.missing.empty();
  };
  const auto begin_at = [&](std::vector<Candidate>::iterator first) {
    for (auto next = first + 1; next != candidates.begin();) plan.steps.push_back((--next)->number);
    return plan;
  };
  STEPTAPE_ASSIGN(std::shared_ptr<const Step> step, trace.Load(number));
  for (; step != nullptr; step = trace.LoadPrevious(*step)) {
    if (GatherKept(step, plan)) {
      const auto complete = std::ranges::find_if(candidates, is_complete);
      if (complete != candidates.end()) return begin_at(complete);
    }
    const Result<Recipe> recipe = LoadRecipe(*step);
    Result<std::vector<StartingTensor>> start = recipe.ok() ? StartingState(trace, *step, *recipe) : recipe.error();
    if (candidates.empty()) STEPTAPE_TRY(start);
    if (!start.ok() || (!candidates.empty() && !Provides(*step, *start, candidates.back()))) break;
    const auto is_at_hand = [&](const StartingTensor& tensor) { return at_hand.contains(tensor.key); };
    const ptrdiff_t matches = std::ranges::count_if(*start, is_at_hand);
    candidates.push_back({step->number, matches, *std::move(start)});
    if (is_complete(candidates.back())) return begin_at(candidates.end() - 1);
  }
  plan.obstacle = Obstacle(candidates);
  return plan;
}

}  // namespace steptape
