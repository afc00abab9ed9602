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
    auto lines = FieldOf<std::optional<Texts>>(object, "lines");
    return lines ? std::apply(LastingSourceLine, *std::move(lines)) : nullptr;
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
      const char* source = SourceOf(result);
      results.push_back({FieldOf<int32_t>(result, "module"), FieldOf<int32_t>(result, "tensor"),
                         source != nullptr ? source : "", shape.has_value(),
                         ItemsOf(shapes_.emplace_back(shape.value_or(std::vector<int64_t>())))});
    }
    sites_.push_back({first_op, static_cast<int32_t>(ops_.size()) - first_op, FieldOf<bool>(site, "is_kernel"),
                      FieldOf<bool>(site, "writes_its_tensor"), ItemsOf(results)});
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

// One call of a graph, from its construction to `End`. It owns what the probe points to meanwhile.
class OpenGraph {
 public:
  OpenGraph(const GraphPlan& plan, const nb::bytes& training, std::vector<int64_t> sizes, int64_t node,
            bool is_backward, bool has_gradients, bool may_be_one_op, std::optional<std::string> why_one_op,
            std::optional<nb::bytes> description, nb::handle arguments)
      : training_(training),
        sizes_(std::move(sizes)),
        why_one_op_(std::move(why_one_op)),
        description_(std::move(description)) {
    const std::vector<probe::GraphValue> values = GraphValuesOf(arguments);
    probe::GraphCall call = plan.call();
    if (training.size() != call.modules.size) throw nb::value_error("each module needs a mode");
    call.training = {reinterpret_cast<const uint8_t*>(training.c_str()), training.size()};
    call.sizes = ItemsOf(sizes_);
    call.node = node;
    call.is_backward = is_backward;
    call.has_gradients = has_gradients;
    call.may_be_one_op = may_be_one_op;
    call.why_one_op = why_one_op_ ? why_one_op_->c_str() : nullptr;
    call.description = description_ ? description_->c_str() : nullptr;
    call.arguments = ItemsOf(values);
    const nb::gil_scoped_release no_gil;
    LoadedProbe()->begin_graph(&call);
  }

  static void End(const OpenGraph& /*self*/, bool raised, nb::handle results, size_t visible, nb::handle written) {
    const std::vector<probe::GraphValue> of_results = GraphValuesOf(results), of_written = GraphValuesOf(written);
    const probe::GraphEnd end = {raised, ItemsOf(of_results), visible, ItemsOf(of_written)};
    const nb::gil_scoped_release no_gil;
    LoadedProbe()->end_graph(&end);
  }

 private:
  const nb::bytes training_;
  const std::vector<int64_t> sizes_;
  const std::optional<std::string> why_one_op_;
  const std::optional<nb::bytes> description_;
};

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
  nb::class_<OpenGraph>(module, "OpenGraph")
      .def(nb::init<const GraphPlan&, const nb::bytes&, std::vector<int64_t>, int64_t, bool, bool, bool,
                    std::optional<std::string>, std::optional<nb::bytes>, nb::handle>(),
           "plan"_a, "training"_a, "sizes"_a, "node"_a, "is_backward"_a, "has_gradients"_a, "may_be_one_op"_a,
           "why_one_op"_a.none(), "description"_a.none(), "arguments"_a, nb::keep_alive<1, 2>())
      .def("end", OpenGraph::End);
  module.def("is_rerunnable", [] { return LoadedProbe() != nullptr && LoadedProbe()->is_rerunnable(); });
  module.def("begin_site", BeginSite);
  module.def("end_site", EndSite);
}

}  // namespace steptape::python
