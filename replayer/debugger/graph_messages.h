#pragma once

#include <string>
#include <vector>

#include "replayer/debugger/wire_graph.h"

// Serialized GraphProtos.
namespace steptape {

// One for each graph of the trace. Servers before 2.0 read source lines in another form.
std::vector<std::string> DescribeGraphs(const WireGraph& graph, bool old_server);

// Reads "[NAME=]FILE" arguments. Each file holds a GraphProto, or a ModelProto as MindSpore dumps it.
Result<std::vector<std::string>> ReadGraphFiles(const std::vector<std::string>& arguments);

}  // namespace steptape
