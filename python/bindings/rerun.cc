// Both ends of a rerun: what asks a worker, and what the worker reads. steptape/torch/_rerun/recipe.py has the fields.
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
        AppendTensor(ValueOf(TensorOf(*step_, recipe_, i)), operands);
      } else {
        while (!rest_.empty()) operands.append(Next());
      }
      instructions.append(nb::make_tuple(static_cast<int>(action), texts_[subject], operands, nb::list()));
    }
    for (size_t storage = 0; storage < last_use.size() && !recipe_.instructions.empty(); ++storage) {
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

  void AppendTensor(const Tensor& tensor, nb::list& operands) const {
    operands.append(OwnedTensor{step_, tensor});
    operands.append(tensor.summary() != nullptr ? nb::object(KeyTuple(KeyOf(tensor))) : nb::none());
    operands.append(IsHeld(tensor.node().kind));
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

// The rest use a trace and a worker of their own, so other threads may run meanwhile.
template <typename Work>
auto WithoutGil(const Work& work) {
  const nb::gil_scoped_release no_gil;
  return ValueOf(work());
}

nb::bytes ToBytes(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::bytes Rerun(const Source& source, const std::optional<std::string>& wanted, const std::string& dtype) {
  return ToBytes(WithoutGil([&]() -> Result<Bytes> {
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(source.path, source.options));
    STEPTAPE_ASSIGN(const std::vector<int64_t> steps, ChooseStepsToRerun(trace, wanted));
    return Worker(source.worker).Rerun(trace.rank(), source.options.attempt, steps, dtype);
  }));
}

nb::tuple ExtractSteps(Source source, std::string_view steps, const nb::bytes& output) {
  const std::string path = TextOf(output);
  source.options.value_source = MakeRecomputer(source.worker);
  const Extraction file = WithoutGil([&]() -> Result<Extraction> {
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(source.path, source.options));
    STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(steps));
    return Extract(trace, wanted, path);
  });
  return nb::make_tuple(file.steps, file.bytes, file.why_not_rerunnable, file.discloses);
}

nb::bytes ExtractOp(const Source& source, const OwnedTensor& output, const nb::bytes& script) {
  const std::string path = TextOf(script);
  ValueOf(LoadRecipe(*output.step));
  return ToBytes(WithoutGil([&] { return Worker(source.worker).WriteScript(output.tensor, path); }));
}

}  // namespace

void BindRerun(nb::module_& module) {
  module.def("read_recipe", ReadRecipe);
  module.def("plan_rerun", Plan);
  module.def("rerun", Rerun, "source"_a, "steps"_a.none(), "dtype"_a);
  module.def("extract", ExtractSteps);
  module.def("extract_op", ExtractOp);
}

}  // namespace steptape::python
