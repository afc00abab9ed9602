#include "tools/convert/formats/graph.h"

#include <limits>

#include "core/text.h"
#include "tools/convert/formats/proto.h"

namespace steptape::convert {
namespace {

using proto::ForEach;
using proto::NumberOf;
using proto::TextOf;

// The field numbers are those of schema/debug_graph.proto.
std::string StringOf(std::string_view message, uint32_t field) { return ValidUtf8(TextOf(message, field)); }

GraphFile::Type ParseType(std::string_view type) {
  constexpr int64_t kBFloat16 = 46;
  const std::string_view tensor = TextOf(type, 2);
  const int64_t code = NumberOf(tensor.empty() ? type : tensor, 1);
  GraphFile::Type parsed;
  if (code > 0 && code <= static_cast<int>(DType::kFloat64)) parsed.dtype = static_cast<DType>(code);
  if (code == kBFloat16) parsed.dtype = DType::kBFloat16;
  ForEach(TextOf(tensor, 2), 1, [&](std::string_view dimension) { parsed.shape.push_back(NumberOf(dimension, 1)); });
  return parsed;
}

std::vector<GraphFile::Type> ParseOutputs(std::string_view type) {
  if (type.data() == nullptr) return {};
  const std::string_view sequence = TextOf(type, 3);
  if (sequence.data() == nullptr) return {ParseType(type)};
  std::vector<GraphFile::Type> outputs;
  ForEach(sequence, 1, [&](std::string_view element) { outputs.push_back(ParseType(element)); });
  return outputs;
}

// Its lines are like "# In file train.py:48, 32~42/ code/", or before 1.6 "# In file train.py(48)/ code/".
std::string ParseSource(std::string_view stack) {
  constexpr std::string_view kLead = "In file ";
  std::string innermost;
  for (std::string_view line : Split(stack, "\n")) {
    const size_t lead = line.find(kLead);
    if (lead == std::string_view::npos) continue;
    line.remove_prefix(lead + kLead.size());
    const size_t suffix = line.find(".py");
    if (suffix == std::string_view::npos || line.size() < suffix + 5) continue;
    const std::string_view file = line.substr(0, suffix + 3), rest = line.substr(suffix + 4);
    std::string source = fmt::format("{}:{}", file, rest.substr(0, rest.find_first_not_of("0123456789")));
    if (file.find("-packages/mindspore/") == std::string_view::npos) return source;
    if (innermost.empty()) innermost = std::move(source);
  }
  return innermost;
}

GraphFile::Node ParseNode(std::string_view message) {
  GraphFile::Node node = {.id = StringOf(message, 2),
                          .name = StringOf(message, 8),
                          .type = StringOf(message, 3),
                          .scope = StringOf(message, 4),
                          .source = ValidUtf8(ParseSource(TextOf(message, 9))),
                          .inputs = {},
                          .outputs = ParseOutputs(TextOf(message, 6))};
  if (node.name.empty())
    node.name = fmt::format("{}/{}-op{}", node.scope.empty() ? "Default" : node.scope, node.type, node.id);
  ForEach(message, 1, [&](std::string_view input) { node.inputs.push_back(StringOf(input, 1)); });
  return node;
}

GraphFile::Constant ParseConstant(std::string_view message) {
  constexpr int64_t kAbsent = std::numeric_limits<int64_t>::min();
  const std::string key = StringOf(message, 1), full_name = StringOf(message, 3);
  const size_t leaf = full_name.rfind("data-");
  const int64_t integer = NumberOf(TextOf(message, 2), 3, kAbsent);
  return {key, leaf == std::string::npos ? key : full_name.substr(leaf),
          integer == kAbsent ? std::nullopt : std::optional(integer)};
}

}  // namespace

Result<GraphFile> ParseGraph(std::string_view bytes) {
  return proto::Guarded("MindSpore graph file", [&]() -> Result<GraphFile> {
    const std::string_view message = bytes.starts_with('\x0a') ? bytes : TextOf(bytes, 4);
    GraphFile graph = {StringOf(message, 2), {}, {}, {}};
    ForEach(message, 1, [&](std::string_view node) { graph.nodes.push_back(ParseNode(node)); });
    ForEach(message, 3, [&](std::string_view parameter) {
      graph.parameters.push_back({StringOf(parameter, 1), ParseType(TextOf(parameter, 2))});
    });
    ForEach(message, 5, [&](std::string_view constant) { graph.constants.push_back(ParseConstant(constant)); });
    if (graph.nodes.empty() && graph.name.empty()) return Invalid("it is no MindSpore graph file");
    return graph;
  });
}

}  // namespace steptape::convert
