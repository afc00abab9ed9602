#pragma once

#include <map>
#include <set>

#include "replayer/trace/trace.h"
#include "schema/recipe.h"

// Finds what a step needs in order to be executed again.
namespace steptape {

// Fails with kNotRecorded, saying why, unless the step is rerunnable.
Result<Recipe> LoadRecipe(const Step& step);
// The one that a kLoad, kCheck or kGraph instruction names.
Result<Tensor> TensorOf(const Step& step, const Recipe& recipe, size_t instruction);
Result<Tensor> TensorInRecipe(const Step& step, const std::string& name, uint64_t call, uint64_t slot);

// Held tensors are told apart by their contents, so it does not matter where, or under which name, they are found.
struct StateKey {
  DType dtype;
  uint64_t numbers;
  uint64_t fingerprint;
  auto operator<=>(const StateKey&) const = default;
};
// The tensor must have a summary.
StateKey KeyOf(const Tensor& tensor);

struct StartingTensor {
  std::string name;
  StateKey key;
};
// One for each of the recipe's kState instructions. A fingerprint that a device kept from the recipe is that of
// NAME.before, or else that of NAME in the step before.
Result<std::vector<StartingTensor>> StartingState(Trace& trace, const Step& step, const Recipe& recipe);

// The steps that `wanted` names, each of which has a recipe. By default the step of the first trigger that has one, or
// else the last step.
Result<std::vector<int64_t>> ChooseStepsToRerun(Trace& trace, const std::optional<std::string>& wanted);

struct RerunPlan {
  // The steps to execute, from the latest whose state is at hand up to the one asked for. Empty if there is none.
  std::vector<int64_t> steps;
  std::map<StateKey, OwnedTensor> kept;  // The held tensors with values that lie on the way.
  std::string obstacle;                  // Why there are no steps.
};
// The caller has the values of `at_hand`, from a checkpoint or an earlier rerun.
Result<RerunPlan> PlanRerun(Trace& trace, int64_t number, const std::set<StateKey>& at_hand = {});

}  // namespace steptape
