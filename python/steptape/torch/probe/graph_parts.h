// What Python has worked out about a compiled graph, for the probe. steptape/torch/_compiled/plan.py makes it.
#pragma once

#include "recipe_parts.h"

namespace steptape::probe {

using recipe::Items;

// A fused kernel, or for one that works for several modules the share of one. At a site that is no kernel, it only says
// where the ops that go through the dispatcher belong.
struct GraphOp {
  static constexpr int32_t kOfSubgraph = -2;  // As its `module`: it has the place of the site that runs its subgraph.

  int32_t module;   // Which of the graph's module calls it is part of, or -1 for the module that runs the graph.
  int32_t forward;  // In a backward graph, the op of the forward graph that it differentiates, or -1.
  const char* source;
  const char* arguments;
  uint32_t effects;
  bool is_partly_written;
  // These three count the tensors of its site. What no recorded op wrote is recorded as an input, if it is `given`.
  Items<int32_t> reads, given, writes;
  Items<int32_t> follows;  // What it reads of the same kernel: pairs of an earlier op and its slot.
};

// One of a site's tensors, which is what a module returns.
struct ModuleResult {
  int32_t module;
  int32_t tensor;  // -1 if the result was fused away.
  const char* source;
  bool is_reshaped;
  Items<int64_t> shape;  // -1 stands for what is left over, and -2 - N for the Nth symbolic size.
};

// A statement of the graph's code that launches something.
struct GraphSite {
  int32_t first_op;
  int32_t op_count;
  bool is_kernel;
  bool writes_its_tensor;  // It is given `out`, and may fill that without the dispatcher.
  bool runs_subgraph;
  Items<ModuleResult> results;
};

struct GraphModule {
  const char* name;  // Empty for a module that has none in the trace.
  const char* scope;
  const char* type;
};

// An argument or a result of a graph. With neither a tensor nor a number it stands for None.
struct GraphValue {
  void* tensor;
  recipe::Operand number;
};

// One call of a graph. All that it points to must last until the call has ended.
struct GraphCall {
  uint64_t code;  // The graph's code names its sites by this number plus their own.
  Items<GraphSite> sites;
  Items<GraphOp> ops;
  int32_t first_result;  // The op that writes the first result that has a gradient, or -1.
  Items<GraphModule> modules;
  Items<uint8_t> training;  // For each of those.
  Items<int64_t> sizes;     // The values of the symbolic sizes.
  int64_t node;             // The number of the autograd node that this is the forward or the backward of, or -1.
  bool is_backward;
  bool has_gradients;
  bool may_be_one_op;       // Its sites may not run. It is then recorded whole, unless a CUDA graph has recorded it.
  const char* why_one_op;   // If that is certain, else null.
  const char* description;  // For a rerun, if the graph is Inductor's. Otherwise it is null.
};

struct GraphEnd {
  bool raised;
  Items<GraphValue> results;  // Only for a recipe, or with `may_be_one_op`. So are the arguments.
  size_t visible;             // The results after these are only saved for the backward pass.
  Items<GraphValue> written;  // The arguments that it has written to.
};

}  // namespace steptape::probe
