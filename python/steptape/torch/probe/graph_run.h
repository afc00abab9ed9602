#pragma once

#include "step_memory.h"

namespace steptape::probe {

// A call of a compiled graph that is under way. It says where the graph's ops belong, since no hook runs inside it.
struct GraphRun {
  explicit GraphRun(const GraphCall& given) : call(given), of_module(given.modules.size) {}

  // Null for an op that is part of none, or of one without a name.
  const GraphModule* ModuleAt(int32_t index) const;
  // What says where `op` belongs.
  const GraphOp& Place() const { return op->module == GraphOp::kOfSubgraph && subgraph != nullptr ? *subgraph : *op; }
  // Gives the entry a name and a forward op. False if `op` says nothing of those.
  bool NameOp(std::string_view label, StepMemory& memory, Entry& named);
  // The entry of `op` has been recorded.
  void Note(const Producer& recorded, std::span<const Output> outputs, StepMemory& memory);
  uint32_t NoGradEffect(const Entry& of_op) const;
  // The recipe then has the graph as one instruction, and none of its ops.
  bool is_inductors() const { return call.description != nullptr || call.why_one_op != nullptr; }

  const GraphCall call;
  const GraphOp* op = nullptr;        // The one that is running,
  size_t depth = 0;                   // and how many scopes the thread was in when it began.
  const GraphOp* subgraph = nullptr;  // The one that runs the subgraph which the thread is in.
  bool op_has_entry = false;
  bool has_run_a_site = false;
  bool is_hiding = false;  // It has entered an opaque scope.
  Entry entry;             // Of the kernel that is running.
  Entry whole;             // Of the graph, in case it is recorded as one op.
  uint64_t replays = 0;
  std::optional<PendingGraph> pending;
  std::vector<OpCounts> of_module;
  ska::flat_hash_map<int32_t, OpCounts> of_forward_op;
};

}  // namespace steptape::probe
