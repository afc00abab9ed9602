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

// `types` is steptape/torch/_rerun/recipe.py, whose named tuples are made here by the names of their fields.
nb::object MakeKey(nb::handle types, const StateKey& key) {
  return types.attr("Key")("dtype"_a = static_cast<int>(key.dtype), "numbers"_a = key.numbers,
                           "fingerprint"_a = key.fingerprint);
}

nb::tuple TupleOf(Span<int64_t> numbers) { return nb::tuple(nb::cast(std::vector(numbers.begin(), numbers.end()))); }

// Turns a recipe into Python's objects.
class RecipeReader {
 public:
  RecipeReader(std::shared_ptr<const Step> step, const Recipe& recipe, nb::handle types)
      : step_(std::move(step)), recipe_(recipe), types_(types) {
    for (const std::string& text : recipe.texts) texts_.emplace_back(text.data(), text.size());
    for (const recipe::View& view : recipe.views) {
      const auto dtype = static_cast<DType>(view.dtype);
      const auto offset =
          (view.offset - recipe.storages[view.storage].begin) / static_cast<int64_t>(ElementSize(dtype));
      views_.append(types_.attr("View")("number"_a = views_.size(), "storage"_a = view.storage, "dtype"_a = Name(dtype),
                                        "offset"_a = offset, "shape"_a = TupleOf(recipe.shape(view)),
                                        "strides"_a = TupleOf(recipe.strides(view)), "device"_a = texts_[view.device],
                                        "signs"_a = view.signs));
    }
  }

  nb::object Read(const std::vector<StartingTensor>& state) {
    std::vector<size_t> last_use(recipe_.storages.size());
    std::vector<int64_t> sizes;
    sizes.reserve(recipe_.storages.size());
    for (const auto& [begin, end] : recipe_.storages) sizes.push_back(end - begin);
    nb::list instructions;
    auto starting = state.begin();
    for (size_t i = 0; i < recipe_.instructions.size(); ++i) {
      rest_ = recipe_.OperandsOf(i);
      for (const recipe::Operand& operand : rest_) {
        if (operand.tag == Tag::kView) last_use[recipe_.views[operand.number].storage] = i;
      }
      instructions.append(Instruction(i, starting));
    }
    std::vector<std::vector<size_t>> finished(recipe_.instructions.size());
    for (size_t storage = 0; storage < last_use.size() && !finished.empty(); ++storage)
      finished[last_use[storage]].push_back(storage);
    return types_.attr("Recipe")("step"_a = step_->number, "attempt"_a = step_->segment.attempt,
                                 "framework"_a = recipe_.framework, "settings"_a = recipe_.settings,
                                 "storage_sizes"_a = sizes, "views"_a = views_, "instructions"_a = instructions,
                                 "finished"_a = finished);
  }

 private:
  // schema/recipe_parts.h has the order of each action's operands.
  nb::object Instruction(size_t index, std::vector<StartingTensor>::const_iterator& starting) {
    const nb::str& subject = texts_[recipe_.instructions[index].subject];
    std::vector<nb::object> operands;
    while (!rest_.empty()) operands.push_back(Next());
    switch (recipe_.instructions[index].action) {
      case Action::kState:
        return types_.attr("State")("name"_a = subject, "view"_a = operands.at(0),
                                    "key"_a = MakeKey(types_, starting++->key));
      case Action::kLoad:
        return types_.attr("Load")("view"_a = operands.at(0),
                                   "recorded"_a = OwnedTensor{step_, ValueOf(TensorOf(*step_, recipe_, index))});
      case Action::kCheck: {
        const Tensor tensor = ValueOf(TensorOf(*step_, recipe_, index));
        return types_.attr("Check")("name"_a = subject, "view"_a = operands.at(0),
                                    "recorded"_a = OwnedTensor{step_, tensor},
                                    "key"_a = tensor.summary() != nullptr ? MakeKey(types_, KeyOf(tensor)) : nb::none(),
                                    "held"_a = IsHeld(tensor.node().kind) || tensor.node().Is(TensorRole::kLaterWrite));
      }
      case Action::kCall:
        return types_.attr("Call")("op"_a = subject, "arguments"_a = operands.at(0), "results"_a = operands.at(1),
                                   "written"_a = operands.at(2));
      case Action::kSkip:
        return types_.attr("Skip")("op_type"_a = subject, "reason"_a = operands.at(0));
      case Action::kSeed:
        return types_.attr("Seed")("device"_a = subject, "size"_a = operands.at(0), "words"_a = operands.at(1));
      case Action::kMode:
        return types_.attr("Mode")("grad"_a = operands.at(0), "cpu_autocast"_a = operands.at(1),
                                   "cuda_autocast"_a = operands.at(2));
      case Action::kChanged:
        return types_.attr("Changed")("name"_a = subject);
      case Action::kGraph:
        return types_.attr("Graph")("description"_a = OwnedTensor{step_, ValueOf(TensorOf(*step_, recipe_, index))},
                                    "arguments"_a = operands.at(0), "results"_a = operands.at(1),
                                    "written"_a = operands.at(2), "tensors"_a = TensorsOfGraph(operands.at(3)));
      case Action::kRaise:
        break;
    }
    return types_.attr("Raise")("op"_a = subject, "arguments"_a = operands.at(0));
  }

  nb::list TensorsOfGraph(nb::handle listed) {
    nb::list tensors;
    for (const nb::handle item : listed) {
      const auto [name, call, slot, op, slot_of_op] =
          nb::cast<std::tuple<std::string, int64_t, int64_t, int64_t, uint32_t>>(item);
      const Tensor tensor = ValueOf(TensorInRecipe(*step_, name, call, slot));
      tensors.append(types_.attr("GraphTensor")(
          "op"_a = op, "slot"_a = slot_of_op, "recorded"_a = OwnedTensor{step_, tensor},
          "key"_a = tensor.summary() != nullptr ? MakeKey(types_, KeyOf(tensor)) : nb::none()));
    }
    return tensors;
  }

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

  std::shared_ptr<const Step> step_;
  const Recipe& recipe_;
  nb::handle types_;
  std::vector<nb::str> texts_;
  nb::list views_;
  std::span<const recipe::Operand> rest_;
};

nb::object ReadRecipe(Trace& trace, int64_t number, nb::handle types) {
  const std::shared_ptr<const Step> step = ValueOf(trace.Load(number));
  const Recipe recipe = ValueOf(LoadRecipe(*step));
  return RecipeReader(step, recipe, types).Read(ValueOf(StartingState(trace, *step, recipe)));
}

nb::object Plan(Trace& trace, int64_t number, const nb::list& at_hand, nb::handle types) {
  std::set<StateKey> keys;
  for (const nb::handle key : at_hand) {
    keys.insert({static_cast<DType>(nb::cast<uint8_t>(key.attr("dtype"))), nb::cast<uint64_t>(key.attr("numbers")),
                 nb::cast<uint64_t>(key.attr("fingerprint"))});
  }
  const RerunPlan plan = ValueOf(PlanRerun(trace, number, keys));
  nb::dict kept;
  for (const auto& [key, held] : plan.kept) kept[MakeKey(types, key)] = OwnedTensor{held.step, held.tensor};
  return types.attr("Plan")("steps"_a = plan.steps, "kept"_a = kept, "obstacle"_a = plan.obstacle);
}

// The rest use a trace and a worker of their own, so other threads may run meanwhile.
template <typename Work>
auto ValueWithoutGil(const Work& work) {
  const nb::gil_scoped_release no_gil;
  return ValueOf(work());
}

nb::bytes ToBytes(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::bytes Rerun(const Source& source, const std::optional<std::string>& wanted, const std::string& dtype) {
  return ToBytes(ValueWithoutGil([&]() -> Result<Bytes> {
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(source.path, source.options));
    STEPTAPE_ASSIGN(const std::vector<int64_t> steps, ChooseStepsToRerun(trace, wanted));
    return Worker(source.worker).Rerun(trace.rank(), source.options.attempt, steps, dtype);
  }));
}

nb::tuple ExtractSteps(Source source, std::string_view steps, const nb::bytes& output, bool with_source) {
  const std::string path = TextOf(output);
  source.options.value_source = MakeRecomputer(source.worker);
  const Extraction file = ValueWithoutGil([&]() -> Result<Extraction> {
    STEPTAPE_ASSIGN(Trace trace, Trace::Open(source.path, source.options));
    STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(steps));
    return Extract(trace, wanted, path, with_source);
  });
  return nb::make_tuple(file.steps, file.bytes, file.why_not_rerunnable, file.discloses);
}

nb::bytes ExtractOp(const Source& source, const OwnedTensor& output, const nb::bytes& script) {
  const std::string path = TextOf(script);
  ValueOf(LoadRecipe(*output.step));
  return ToBytes(ValueWithoutGil([&] { return Worker(source.worker).WriteScript(output.tensor, path); }));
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
