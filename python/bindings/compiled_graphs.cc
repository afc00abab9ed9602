// Hands compiled graphs to the probe. steptape/torch/_compiled/plan.py has the fields, and graph_parts.h their meaning.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>
#include <deque>

#include "python/bindings/bindings.h"
#include "python/bindings/probe.h"
#include "python/bindings/source_lines.h"

namespace steptape::python {
namespace {

using namespace nb::literals;

template <typename T>
recipe::Items<T> ItemsOf(const std::vector<T>& all) {
  return {all.data(), all.size()};
}

template <typename T>
T FieldOf(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

// A graph's sites, for the modules of one recording.
class GraphPlan {
 public:
  GraphPlan(uint64_t code, nb::handle sites, std::vector<std::tuple<std::string, std::string, std::string>> modules,
            int32_t first_result)
      : names_(std::move(modules)) {
    for (const auto& [name, scope, type] : names_) modules_.push_back({name.c_str(), scope.c_str(), type.c_str()});
    for (const nb::handle site : sites) AddSite(site);
    call_ = {};
    call_.code = code;
    call_.sites = ItemsOf(sites_);
    call_.ops = ItemsOf(ops_);
    call_.first_result = first_result;
    call_.modules = ItemsOf(modules_);
  }
  GraphPlan(const GraphPlan&) = delete;

  const probe::GraphCall& call() const { return call_; }

 private:
  static const char* SourceOf(nb::handle object) {
    using Texts = std::tuple<std::string, std::string, std::string, std::string, std::string>;
    return std::apply(LastingSourceLine, FieldOf<Texts>(object, "lines"));
  }
  recipe::Items<int32_t> Indices(nb::handle op, const char* name) {
    return ItemsOf(indices_.emplace_back(FieldOf<std::vector<int32_t>>(op, name)));
  }

  void AddSite(nb::handle site) {
    const auto first_op = static_cast<int32_t>(ops_.size());
    for (const nb::handle op : site.attr("ops")) {
      ops_.push_back({FieldOf<int32_t>(op, "module"), FieldOf<int32_t>(op, "forward"), SourceOf(op),
                      texts_.emplace_back(FieldOf<std::string>(op, "arguments")).c_str(),
                      FieldOf<uint32_t>(op, "effects"), FieldOf<bool>(op, "is_partly_written"), Indices(op, "reads"),
                      Indices(op, "given"), Indices(op, "writes"), Indices(op, "follows")});
    }
    std::vector<probe::ModuleResult>& results = results_.emplace_back();
    for (const nb::handle result : site.attr("results")) {
      const auto shape = FieldOf<std::optional<std::vector<int64_t>>>(result, "shape");
      results.push_back({FieldOf<int32_t>(result, "module"), FieldOf<int32_t>(result, "tensor"), SourceOf(result),
                         shape.has_value(), ItemsOf(shapes_.emplace_back(shape.value_or(std::vector<int64_t>())))});
    }
    sites_.push_back({first_op, static_cast<int32_t>(ops_.size()) - first_op, FieldOf<bool>(site, "is_kernel"),
                      FieldOf<bool>(site, "writes_its_tensor"), FieldOf<bool>(site, "runs_subgraph"),
                      ItemsOf(results)});
  }

  const std::vector<std::tuple<std::string, std::string, std::string>> names_;
  std::vector<probe::GraphModule> modules_;
  std::vector<probe::GraphSite> sites_;
  std::vector<probe::GraphOp> ops_;
  std::deque<std::vector<probe::ModuleResult>> results_;
  std::deque<std::vector<int32_t>> indices_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<std::string> texts_;
  probe::GraphCall call_;
};

std::vector<probe::GraphValue> GraphValuesOf(nb::handle values) {
  using recipe::Tag;
  std::vector<probe::GraphValue> given;
  for (const nb::handle value : values) {
    recipe::Operand number = {0, Tag::kNone};
    if (nb::isinstance<nb::int_>(value)) number = {nb::cast<int64_t>(value), Tag::kInteger};
    if (nb::isinstance<nb::float_>(value)) number = {std::bit_cast<int64_t>(nb::cast<double>(value)), Tag::kFloat};
    given.push_back({HandleIfTensor(value), number});
  }
  return given;
}

// `arguments` is None if the probe has no use for the graph's arguments and results.
nb::object RunGraph(nb::handle launch, const GraphPlan& plan, const nb::bytes& training,
                    const std::vector<int64_t>& sizes, int64_t node, bool is_backward, bool has_gradients,
                    bool may_be_one_op, const std::optional<std::string>& why_one_op,
                    const std::optional<nb::bytes>& description, nb::handle arguments, const nb::list& written,
                    std::optional<size_t> visible) {
  const bool has_values = !arguments.is_none();
  const std::vector<probe::GraphValue> given = has_values ? GraphValuesOf(arguments) : GraphValuesOf(nb::tuple());
  const std::vector<probe::GraphValue> overwritten = GraphValuesOf(written);
  probe::GraphCall call = plan.call();
  if (training.size() != call.modules.size) throw nb::value_error("each module needs a mode");
  call.training = {reinterpret_cast<const uint8_t*>(training.c_str()), training.size()};
  call.sizes = ItemsOf(sizes);
  call.node = node;
  call.is_backward = is_backward;
  call.has_gradients = has_gradients;
  call.may_be_one_op = may_be_one_op;
  call.why_one_op = why_one_op ? why_one_op->c_str() : nullptr;
  call.description = description ? description->c_str() : nullptr;
  const auto end = [&](bool raised, const std::vector<probe::GraphValue>& results) {
    const probe::GraphEnd ending = {raised, ItemsOf(results), visible.value_or(results.size()), ItemsOf(overwritten)};
    const nb::gil_scoped_release no_gil;
    LoadedProbe()->end_graph(&ending);
  };
  {
    const nb::gil_scoped_release no_gil;
    LoadedProbe()->begin_graph(&call, ItemsOf(given));
  }
  nb::object results;
  std::vector<probe::GraphValue> returned;
  try {
    if (has_values) arguments.attr("clear")();  // A graph frees its inputs as it goes.
    results = launch();
    if (has_values && (nb::isinstance<nb::tuple>(results) || nb::isinstance<nb::list>(results)))
      returned = GraphValuesOf(results);
  } catch (...) {
    end(true, {});
    throw;
  }
  end(false, returned);
  return results;
}

void BeginSite(uint64_t site) {
  const nb::gil_scoped_release no_gil;
  LoadedProbe()->begin_site(site);
}

void EndSite(uint64_t site, const nb::args& values) {
  std::vector<probe::GivenTensor> tensors;
  tensors.reserve(values.size());
  for (const nb::handle value : values) tensors.push_back({HandleIfTensor(value), {}, nullptr});
  const nb::gil_scoped_release no_gil;
  LoadedProbe()->end_site(site, {tensors.data(), tensors.size()});
}

}  // namespace

void BindCompiledGraphs(nb::module_& module) {
  nb::class_<GraphPlan>(module, "GraphPlan")
      .def(nb::init<uint64_t, nb::handle, std::vector<std::tuple<std::string, std::string, std::string>>, int32_t>());
  module.def("run_graph", RunGraph, "launch"_a, "plan"_a, "training"_a, "sizes"_a, "node"_a, "is_backward"_a,
             "has_gradients"_a, "may_be_one_op"_a, "why_one_op"_a.none(), "description"_a.none(), "arguments"_a.none(),
             "written"_a, "visible"_a.none());
  module.def("is_rerunnable", [] { return LoadedProbe() != nullptr && LoadedProbe()->is_rerunnable(); });
  module.def("begin_site", BeginSite);
  module.def("end_site", EndSite);
}

}  // namespace steptape::python
