#include <algorithm>
#include <array>
#include <map>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/debugger/graph_messages.h"
#include "tools/synth/graph.h"

namespace steptape::synth {
namespace {

// What is no tensor of numbers stands as a float32 scalar, so that the slots after it keep their numbers.
Output OutputOf(const debugger::TypeProto& type) {
  const int code = type.has_tensor_type() ? type.tensor_type().elem_type() : type.data_type();
  Output output;
  if (code >= debugger::DT_BOOL && code <= debugger::DT_FLOAT64) output.dtype = static_cast<DType>(code);
  for (const auto& dimension : type.tensor_type().shape().dim())
    output.shape.push_back(dimension.size() < 0 ? 1 : dimension.size());
  return output;
}

std::vector<Output> OutputsOf(const debugger::NodeProto& node) {
  if (!node.has_output_type()) return {};
  if (!node.output_type().has_sequence_type()) return {OutputOf(node.output_type())};
  std::vector<Output> outputs;
  for (const auto& type : node.output_type().sequence_type().elem_types()) outputs.push_back(OutputOf(type));
  return outputs;
}

std::string NameOf(const debugger::NodeProto& node) {
  if (!node.full_name().empty()) return ValidUtf8(node.full_name());
  return ValidUtf8(
      fmt::format("{}/{}-op{}", node.scope().empty() ? "Default" : node.scope(), node.op_type(), node.name()));
}

// A file does not say which of its parameters are trained.
Kind KindOf(std::string_view parameter) {
  const auto ends_with = [&](std::string_view suffix) { return parameter.ends_with(suffix); };
  const bool trained = std::ranges::any_of(std::array{".weight", ".bias", ".gamma", ".beta"}, ends_with);
  return trained && !parameter.starts_with("moment") ? Kind::kParameter : Kind::kState;
}

}  // namespace

Result<Graph> ReadGraph(const std::string& name, const std::string& path) {
  STEPTAPE_ASSIGN(const debugger::GraphProto file, ReadGraphFile(path));
  Graph graph = {name, {}};
  std::map<std::string, std::string> names;  // By what inputs refer to.
  for (const auto& parameter : file.parameters()) {
    const std::string& known_as = names[parameter.name()] = ValidUtf8(parameter.name());
    if (known_as.empty()) continue;
    graph.nodes.push_back({.name = known_as, .kind = KindOf(known_as), .outputs = {OutputOf(parameter.type())}});
  }
  for (const auto& node : file.node()) names[node.name()] = NameOf(node);
  for (const auto& node : file.node()) {
    GraphNode& op = graph.nodes.emplace_back(GraphNode{.name = NameOf(node),
                                                       .type = ValidUtf8(node.op_type()),
                                                       .scope = ValidUtf8(node.scope()),
                                                       .outputs = OutputsOf(node)});
    if (op.name.find("/optimizer-") != std::string::npos) op.phase = Phase::kOptimizer;
    if (op.name.starts_with("Gradients/")) op.phase = Phase::kBackward;
    for (const auto& input : node.input()) {
      const auto source = names.find(input.name());  // Constants are left out.
      if (source != names.end() && !source->second.empty()) op.inputs.push_back(source->second);
    }
  }
  return graph;
}

}  // namespace steptape::synth
