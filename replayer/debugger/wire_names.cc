#include "replayer/debugger/wire_names.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <functional>
#include <unordered_set>

#include "core/text.h"

namespace steptape {
namespace {

constexpr std::string_view kHolderScope = "Parameters";

// The server refuses <, > and ", and renames what ends in a summary tag such as [:Scalar].
std::string Acceptable(std::string_view text) {
  std::string out = Printable(text);
  for (size_t i = 0; i < out.size(); ++i) {
    if (out[i] == '<') out[i] = '(';
    if (out[i] == '>') out[i] = ')';
    if (out[i] == '"') out[i] = '\'';
    if (out[i] == ':' && i > 0 && out[i - 1] == '[') out[i] = '.';
  }
  return out;
}

std::string WithoutEmptyScopes(std::string_view path) {
  std::string out;
  for (const std::string_view part : Split(path, "/"))
    out.append(out.empty() ? "" : "/").append(part.empty() ? "_" : part);
  return out;
}

std::string OperatorName(const WireNode& wire) {
  const Node& node = wire.node;
  std::string path = node.name;
  if (!path.starts_with("Default/") && !path.starts_with("Gradients/")) {
    std::string scope = node.scope;
    if (path.starts_with(scope + "/")) path.erase(0, scope.size() + 1);
    if (scope.find('/') == std::string::npos) std::ranges::replace(scope, '.', '/');
    path = fmt::format("{}/{}{}{}", node.kind == Kind::kLogged ? "Logged" : "Default", scope, scope.empty() ? "" : "/",
                       path);
  }
  if (node.phase == Phase::kBackward && !path.starts_with("Gradients/")) path.insert(0, "Gradients/");
  if (wire.call_in_graph > 0) path += fmt::format("#{}", wire.call_in_graph);
  return WithoutEmptyScopes(Acceptable(path));
}

// What makes the server take a parameter for a weight.
bool HasWeightSuffix(std::string_view name) { return name.ends_with(".weight") || name.ends_with(".bias"); }

std::string ParameterName(const Node& node, int variant) {
  std::string name = Acceptable(node.name);
  std::ranges::replace(name, '/', '.');
  if (ParseInteger(name)) name.insert(0, "_");  // Operators are referred to by number.
  if (variant > 1) name += fmt::format("~{}", variant);
  const bool weight = node.kind == Kind::kParameter;
  if (weight != HasWeightSuffix(Lowercase(name))) name += weight ? ".weight" : ".state";
  return name;
}

}  // namespace

std::string ScopeOf(std::string_view full_name) { return std::string(full_name.substr(0, full_name.rfind('/'))); }

std::string HolderName(size_t graph_number) { return fmt::format("{}/Hold-op{}", kHolderScope, graph_number); }

void NameForServer(std::vector<WireNode>& nodes) {
  std::unordered_set<std::string> taken;
  for (WireNode& wire : nodes) {
    for (int variant = 1; wire.is_parameter(); ++variant) {
      wire.name = ParameterName(wire.node, variant);
      if (taken.insert(wire.name).second) break;
    }
  }
  // An operator must not share its name with a scope, or with a parameter that the server has copied into its scope.
  for (WireNode& wire : nodes) {
    if (wire.is_parameter()) continue;
    wire.name = OperatorName(wire);
    // The server would copy these parameters under Gradients/, and then watch them as gradients.
    if (wire.name.starts_with("Gradients/")) {
      std::erase_if(wire.inputs, [&](uint32_t input) { return nodes[input].is_parameter(); });
    }
    for (size_t cut = wire.name.find('/'); cut != std::string::npos; cut = wire.name.find('/', cut + 1)) {
      taken.insert(wire.name.substr(0, cut));
    }
    for (const uint32_t input : wire.inputs) {
      if (nodes[input].is_parameter()) taken.insert(ScopeOf(wire.name) + "/" + nodes[input].name);
    }
  }
  for (WireNode& wire : nodes) {
    if (wire.is_parameter()) continue;
    const std::string wanted = wire.name;
    for (int variant = 2; !taken.insert(wire.name).second; ++variant) wire.name = fmt::format("{}~{}", wanted, variant);
  }
}

std::string PlainName(std::string_view text) {
  constexpr size_t kLongest = 80;
  std::string plain(text.substr(text.size() - std::min(text.size(), kLongest)));
  const auto is_plain = [](char c) {
    return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '.' || c == '-';
  };
  std::ranges::replace_if(plain, std::not_fn(is_plain), '_');
  if (plain.empty() || plain[0] == '.' || plain[0] == '-') plain.replace(0, 1, "_");
  return plain;
}

void NameForDump(std::vector<WireNode>& nodes) {
  const auto leaf_of = [](const WireNode& wire) {
    std::string leaf = PlainName(wire.is_parameter() ? wire.node.name : wire.name.substr(wire.name.rfind('/') + 1));
    if (wire.is_parameter() && ParseInteger(leaf)) leaf.insert(0, "_");
    return leaf;
  };
  std::unordered_set<std::string> own, taken;
  for (const WireNode& wire : nodes) own.insert(leaf_of(wire));
  for (size_t number = 0; WireNode & wire : nodes) {
    const std::string wanted = leaf_of(wire);
    std::string leaf = wanted;
    while (taken.contains(leaf) || (leaf != wanted && own.contains(leaf)))
      leaf = fmt::format("{}-op{}", wanted, number++);
    taken.insert(leaf);
    wire.name = wire.is_parameter() ? leaf : ScopeOf(wire.name) + "/" + leaf;
  }
}

std::string WireOpType(const Node& node) {
  // The server knows activations by a fixed list of types. One that it lacks is shown as its nearest relative.
  constexpr std::array<std::pair<std::string_view, std::string_view>, 12> kRelatives = {
      {{"silu", "HSwish"},
       {"siluactivation", "HSwish"},
       {"swish", "HSwish"},
       {"hardswish", "HSwish"},
       {"mish", "HSwish"},
       {"hardsigmoid", "HSigmoid"},
       {"hardtanh", "HSigmoid"},
       {"selu", "ELU"},
       {"celu", "ELU"},
       {"softplus", "ELU"},
       {"rrelu", "LeakyReLU"},
       {"log_softmax", "LogSoftmax"}}};
  // Types that the server gives a meaning of its own.
  constexpr std::array<std::string_view, 6> kReserved = {"parameter", "const",      "load",
                                                         "scope",     "name_scope", "aggregation_scope"};

  if (node.type.empty()) {
    std::string kind(node.kind == Kind::kOutput ? "op" : Name(node.kind));
    kind[0] = static_cast<char>(kind[0] - 'a' + 'A');
    return kind;
  }
  const std::string lower = Lowercase(node.type);
  for (const auto& [type, relative] : kRelatives) {
    if (lower == type) return std::string(relative);
  }
  if (lower.find("gelu") != std::string::npos && (lower.ends_with("activation") || lower.ends_with("tanh")))
    return "GeLU";
  std::string type = Acceptable(node.type);
  std::ranges::replace(type, '/', '.');  // It becomes the name of a scope when five siblings share it.
  return std::ranges::count(kReserved, lower) > 0 ? type + "Op" : type;
}

}  // namespace steptape
