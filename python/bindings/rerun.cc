// Both ends of a rerun: what asks a worker, and what the worker reads. steptape/torch/rerun/recipe.py names the fields.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "core/errors.h"
#include "core/text.h"
#include "python/bindings/reader.h"
#include "replayer/rerun/extract.h"
#include "replayer/rerun/plan.h"
#include "replayer/rerun/recomputer.h"

namespace steptape::python {
namespace {

using namespace nb::literals;
using recipe::Action;
using recipe::Tag;
using KeyFields = std::tuple<uint8_t, uint64_t, uint64_t>;

nb::tuple KeyTuple(const StateKey& key) {
  return nb::make_tuple(static_cast<int>(key.dtype), key.numbers, key.fingerprint);
}
nb::tuple TupleOf(Span<int64_t> numbers) { return nb::tuple(nb::cast(std::vector(numbers.begin(), numbers.end()))); }

// Turns a recipe into Python's tuples and lists.
class RecipeReader {
 public:
  RecipeReader(std::shared_ptr<const Step> step, const Recipe& recipe) : step_(std::move(step)), recipe_(recipe) {
    for (const std::string& text : recipe.texts) texts_.emplace_back(text.data(), text.size());
    for (const recipe::View& view : recipe.views) {
      const auto dtype = static_cast<DType>(view.dtype);
      const auto offset =
          (view.offset - recipe.storages[view.storage].begin) / static_cast<int64_t>(ElementSize(dtype));
      views_.append(nb::make_tuple(views_.size(), view.storage, Name(dtype), offset, TupleOf(recipe.shape(view)),
                                   TupleOf(recipe.strides(view)), texts_[view.device], view.signs));
    }
  }

  nb::tuple Read(const std::vector<StartingTensor>& state) {
    std::vector<size_t> last_use(recipe_.storages.size());
    std::vector<int64_t> sizes;
    sizes.reserve(recipe_.storages.size());
    for (const auto& [begin, end] : recipe_.storages) sizes.push_back(end - begin);
    nb::list instructions;
    auto starting = state.begin();
    for (size_t i = 0; i < recipe_.instructions.size(); ++i) {
      const Action action = recipe_.instructions[i].action;
      const uint32_t subject = recipe_.instructions[i].subject;
      rest_ = recipe_.OperandsOf(i);
      for (const recipe::Operand& operand : rest_) {
        if (operand.tag == Tag::kView) last_use[recipe_.views[operand.number].storage] = i;
      }
      nb::list operands;
      if (action == Action::kState || action == Action::kLoad || action == Action::kCheck) operands.append(Next());
      if (action == Action::kState) {
        operands.append(KeyTuple(starting++->key));
      } else if (action == Action::kLoad || action == Action::kCheck) {
        AppendTensor(recipe_.texts[subject], rest_[0].number, rest_[1].number, operands);
      } else {
        while (!rest_.empty()) operands.append(Next());
      }
      instructions.append(nb::make_tuple(static_cast<int>(action), texts_[subject], operands, nb::list()));
    }
    for (size_t storage = 0; storage < last_use.size() && instructions.size() > 0; ++storage) {
      nb::cast<nb::list>(instructions[last_use[storage]][3]).append(storage);
    }
    return nb::make_tuple(step_->number, step_->segment.attempt, recipe_.framework, recipe_.settings, sizes, views_,
                          instructions);
  }

 private:
  nb::object Next() {
    const auto [number, tag] = rest_.front();
    rest_ = rest_.subspan(1);
    switch (tag) {
      case Tag::kNone:
        return nb::none();
      case Tag::kBool:
        return nb::bool_(number != 0);
      case Tag::kInteger:
      case Tag::kDType:
        return nb::int_(number);
      case Tag::kFloat:
        return nb::float_(std::bit_cast<double>(number));
      case Tag::kComplex: {
        const auto real = nb::cast<double>(Next());
        return nb::steal(PyComplex_FromDoubles(real, nb::cast<double>(Next())));
      }
      case Tag::kText:
      case Tag::kDevice:
        return texts_[number];
      case Tag::kView:
        return views_[number];
      case Tag::kList:
        break;
    }
    nb::list items;
    for (int64_t i = 0; i < number; ++i) items.append(Next());
    return items;
  }

  // The tensor, its key or None, and whether it is held.
  void AppendTensor(const std::string& name, uint64_t call, uint64_t slot, nb::list& operands) const {
    const std::span<const Entry* const> calls = step_->layout->Calls(name);
    const bool held = !calls.empty() && IsHeld(calls.back()->node->kind);
    const Entry* entry = held ? calls.back() : call < calls.size() ? calls[call] : nullptr;
    if (entry == nullptr || slot >= entry->node->outputs) {
      throw Failure{
          MakeError(ErrorCode::kDamaged, "the recipe of step {} names {}, which the step lacks", step_->number, name)};
    }
    const Tensor tensor(*step_, *entry, slot);
    operands.append(OwnedTensor{step_, tensor});
    operands.append(tensor.summary() != nullptr ? nb::object(KeyTuple(KeyOf(tensor))) : nb::none());
    operands.append(held);
  }

  std::shared_ptr<const Step> step_;
  const Recipe& recipe_;
  std::vector<nb::str> texts_;
  nb::list views_;
  std::span<const recipe::Operand> rest_;
};

nb::tuple ReadRecipe(Trace& trace, int64_t number) {
  const std::shared_ptr<const Step> step = ValueOf(trace.Load(number));
  const Recipe recipe = ValueOf(LoadRecipe(*step));
  return RecipeReader(step, recipe).Read(ValueOf(StartingState(trace, *step, recipe)));
}

nb::tuple Plan(Trace& trace, int64_t number, const std::vector<KeyFields>& at_hand) {
  std::set<StateKey> keys;
  for (const auto& [dtype, numbers, fingerprint] : at_hand)
    keys.insert({static_cast<DType>(dtype), numbers, fingerprint});
  const RerunPlan plan = ValueOf(PlanRerun(trace, number, keys));
  nb::dict kept;
  for (const auto& [key, held] : plan.kept) kept[KeyTuple(key)] = OwnedTensor{held.step, held.tensor};
  return nb::make_tuple(plan.steps, kept, plan.obstacle);
}

nb::bytes ToBytes(Result<Bytes> answer) {
  const Bytes bytes = ValueOf(std::move(answer));
  return nb::bytes(bytes.data(), bytes.size());
}

nb::bytes Rerun(const Source& source, const std::optional<std::string>& wanted, const std::string& dtype) {
  Trace trace = ValueOf(Trace::Open(source.path, source.options));
  const std::vector<int64_t> steps = ValueOf(ChooseStepsToRerun(trace, wanted));
  return ToBytes(Worker(source.worker).Rerun(trace.rank(), source.options.attempt, steps, dtype));
}

nb::tuple ExtractSteps(Source source, std::string_view steps, const nb::bytes& output) {
  source.options.value_source = MakeRecomputer(source.worker);
  Trace trace = ValueOf(Trace::Open(source.path, source.options));
  const Extraction file = ValueOf(Extract(trace, ValueOf(StepSet::Parse(steps)), {output.c_str(), output.size()}));
  return nb::make_tuple(file.steps, file.bytes, file.why_not_rerunnable, file.discloses);
}

}  // namespace

void BindRerun(nb::module_& module) {
  module.def("read_recipe", ReadRecipe);
  module.def("plan_rerun", Plan);
  module.def("rerun", Rerun, "source"_a, "steps"_a.none(), "dtype"_a);
  module.def("extract", ExtractSteps);
  module.def("extract_op", [](const Source& source, const OwnedTensor& output, const nb::bytes& path) {
    ValueOf(LoadRecipe(*output.step));
    return ToBytes(Worker(source.worker).WriteScript(output.tensor, {path.c_str(), path.size()}));
  });
}

}  // namespace steptape::python
