#pragma once

#include "thread_state.h"

namespace steptape::probe {

// Records the fused kernels and the module outputs of compiled graphs. A graph's other ops go through the dispatcher,
// and so to OpObserver. See Probe::begin_graph.
class GraphObserver {
 public:
  explicit GraphObserver(ThreadState& thread) : thread_(thread) {}

  void Begin(const GraphCall& call, Items<GraphValue> arguments);
  void BeginSite(uint64_t number);
  void EndSite(uint64_t number, TensorHandles tensors);
  void End(const GraphEnd& end);

 private:
  // Null if it is no site of the graph that is running.
  const GraphSite* SiteOf(uint64_t number);
  void Hide(GraphRun& run, bool on);
  void RecordStartOfBackward(StepMemory& memory, Entry& entry);
  void RecordKernel(GraphRun& run, const GraphSite& site, TensorHandles tensors, StepMemory& memory);
  void RecordResult(GraphRun& run, const GraphSite& site, const ModuleResult& result, TensorHandles tensors,
                    StepMemory& memory);
  void RecordWhole(GraphRun& run, const GraphEnd& end, StepMemory& memory);

  ThreadState& thread_;
};

}  // namespace steptape::probe
