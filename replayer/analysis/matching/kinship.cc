#include "replayer/analysis/matching/kinship.h"

#include <algorithm>
#include <unordered_set>

namespace steptape {
namespace {

using Nodes = std::vector<const Node*>;

Nodes ForwardNodesOf(const Layout& layout, bool only_modules) {
  Nodes nodes;
  for (const Entry& entry : layout.ops()) {
    const Node& node = *entry.node;
    if (node.kind == Kind::kOutput && node.phase == Phase::kForward && (!only_modules || node.Has(Effect::kModule)))
      nodes.push_back(&node);
  }
  return nodes;
}

// Whether `other` has at least half of the nodes.
Kinship KinshipTo(const Nodes& nodes, const Nodes& other) {
  std::unordered_set<std::string_view, Hasher> names, sources, texts;
  for (const Node* node : other) {
    names.insert(node->name);
    if (!node->source.empty()) sources.insert(node->source);
    if (!node->lines.text.empty()) texts.insert(node->lines.text);
  }
  size_t named = 0, coded = 0;
  for (const Node* node : nodes) {
    const bool has_name = names.contains(node->name), lacks_text = texts.empty() || node->lines.text.empty();
    named += has_name ? 1 : 0;
    coded += sources.contains(node->source) || (lacks_text ? has_name : texts.contains(node->lines.text)) ? 1 : 0;
  }
  return 2 * coded >= nodes.size()   ? Kinship::kOneProgram
         : 2 * named >= nodes.size() ? Kinship::kNamesakes
                                     : Kinship::kStrangers;
}

}  // namespace

bool IsCompiled(const Layout& layout) {
  return std::ranges::any_of(layout.ops(), [](const Entry& entry) { return entry.node->Has(Effect::kCompiled); });
}

Kinship KinshipOf(const Layout& a, const Layout& b) {
  const bool only_modules = IsCompiled(a) != IsCompiled(b);
  const Nodes ours = ForwardNodesOf(a, only_modules), theirs = ForwardNodesOf(b, only_modules);
  if (std::ranges::equal(ours, theirs, {}, &Node::type, &Node::type)) return Kinship::kOneProgram;
  return std::min(KinshipTo(ours, theirs), KinshipTo(theirs, ours));
}

}  // namespace steptape
