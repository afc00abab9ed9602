#include <algorithm>
#include <array>
#include <map>

#include "core/errors.h"
#include "core/file_system.h"
#include "tools/convert/formats/graph.h"
#include "tools/convert/formats/naming.h"
#include "tools/synth/graph.h"

namespace steptape::synth {
namespace {

// What is no tensor of numbers stands as a float32 scalar, so that the slots after it keep their numbers.
Output OutputOf(const convert::GraphFile::Type& type) {
  Output output = {type.dtype == DType::kUnknown ? DType::kFloat32 : type.dtype, type.shape};
  std::ranges::replace_if(
      output.shape, [](int64_t size) { return size < 0; }, 1);
  return output;
}

// A file does not say which of its parameters are trained.
Kind KindOf(std::string_view parameter) {
  const auto ends_with = [&](std::string_view suffix) { return parameter.ends_with(suffix); };
  const bool trained = std::ranges::any_of(std::array{".weight", ".bias", ".gamma", ".beta"}, ends_with);
  return trained && !parameter.starts_with("moment") ? Kind::kParameter : Kind::kState;
}

}  // namespace

Result<Graph> ReadGraph(const std::string& name, const std::string& path) {
  constexpr uint64_t kLargestFile = uint64_t{1} << 30;
  STEPTAPE_ASSIGN(const std::string contents, ReadSmallFile(path, kLargestFile));
  const Result<convert::GraphFile> file = convert::ParseGraph(contents);
  if (!file.ok() || file->nodes.empty()) return Invalid("'{}' is not a MindSpore graph file", path);
  Graph graph = {name, {}};
  std::map<std::string, std::string> names;  // By what inputs refer to.
  for (const auto& [known_as, type] : file->parameters) {
    if (known_as.empty()) continue;
    names[known_as] = known_as;
    graph.nodes.push_back({.name = known_as, .kind = KindOf(known_as), .outputs = {OutputOf(type)}});
  }
  for (const auto& node : file->nodes) names[node.id] = node.name;
  for (const auto& node : file->nodes) {
    GraphNode& op = graph.nodes.emplace_back(
        GraphNode{.name = node.name, .type = node.type, .scope = node.scope, .phase = convert::PhaseOfOp(node.name)});
    std::ranges::transform(node.outputs, std::back_inserter(op.outputs), OutputOf);
    for (const std::string& input : node.inputs) {
      const auto source = names.find(input);  // Constants are left out.
      if (source != names.end()) op.inputs.push_back(source->second);
    }
  }
  return graph;
}

}  // namespace steptape::synth
