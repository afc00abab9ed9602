#pragma once

#include <string>
#include <vector>

#include "debug_graph.pb.h"
#include "replayer/debugger/wire_graph.h"

namespace steptape {

// In the order of their numbers on the wire. There is at least one.
std::vector<std::string> GraphNames(const WireGraph& graph);

// A serialized GraphProto for each graph of the trace. Servers before 2.0 read source lines in another form.
std::vector<std::string> DescribeGraphs(const WireGraph& graph, bool old_server);

// The file holds a GraphProto, or a ModelProto as MindSpore dumps it.
Result<debugger::GraphProto> ReadGraphFile(const std::string& path);
// The same for "[NAME=]FILE" arguments, serialized.
Result<std::vector<std::string>> ReadGraphFiles(const std::vector<std::string>& arguments);

}  // namespace steptape
