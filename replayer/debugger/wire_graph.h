#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "replayer/trace/trace.h"

namespace steptape {

// A node of the graph that the debugger shows. Held tensors become its parameters, and all else its operators.
struct WireNode {
  struct Output {
    DType dtype;
    std::vector<int64_t> shape;  // As it was first seen.
  };
  Node node;
  std::string graph;
  uint32_t call_in_graph = 0;
  std::string source;
  std::vector<Output> outputs;
  std::vector<uint32_t> inputs;  // Indices of other wire nodes.
  std::string name;              // An operator's full name, or a parameter's name without a scope.

  bool is_parameter() const { return IsHeld(node.kind); }
};

enum class Naming {
  kForServer,  // Names that the server accepts, and from which it can tell weights and gradients.
  kForDump,  // Those, with last parts that are unique and fit into file names, by which a dump's reader finds tensors.
  kAsRecorded  // For a graph that the user supplies, whose names the trace already has.
};

// Every node that occurs anywhere in a trace, with a name on the wire for each. The protocol wants whole graphs before
// the first step, so programs that differ from step to step are merged.
class WireGraph {
 public:
  WireGraph(Trace& trace, Naming naming);

  const std::vector<WireNode>& nodes() const { return nodes_; }
  std::optional<uint32_t> IndexOf(const Entry& entry) const;
  // Looks up a name from the server, which puts each parameter into the scopes that use it.
  std::optional<uint32_t> IndexOf(const std::string& wire_name, bool is_parameter) const;
  // Where a node runs in `step`, or null.
  const Entry* EntryOf(uint32_t index, const Step& step) const;

 private:
  using Key =
      std::tuple<std::string, std::string, uint32_t, bool>;  // Name, graph, call in that graph, and whether it is held.
  void AddNodesOf(const Step& step);

  std::vector<WireNode> nodes_;
  std::map<Key, uint32_t, std::less<>> by_key_;
  StringMap<uint32_t> operators_;
  StringMap<uint32_t> parameters_;
};

}  // namespace steptape
