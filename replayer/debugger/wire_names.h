#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "replayer/debugger/wire_graph.h"

// MindInsight reads structure and categories out of names: scopes from slashes, weights from a suffix, gradients from a
// top-level scope, activations from an operator's type. docs/debugger.md has the mapping.
namespace steptape {

// Gives each node a unique name that the server accepts, and removes the edges that would mislead it.
void NameForServer(std::vector<WireNode>& nodes);

// Follows NameForServer. Parameters get their own names back, as far as those are plain.
void NameForDump(std::vector<WireNode>& nodes);
// At most 80 letters, digits, dots, dashes and underscores, of which the first is no dot or dash.
std::string PlainName(std::string_view text);

// The text before the last slash.
std::string ScopeOf(std::string_view full_name);

// The operator that stands in as the user of parameters that nothing else uses. The server drops those.
std::string HolderName(size_t graph_number);

std::string WireOpType(const Node& node);

}  // namespace steptape
