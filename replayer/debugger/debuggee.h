#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "debug_grpc.pb.h"
#include "replayer/debugger/wire_graph.h"
#include "replayer/timeline/timeline.h"

namespace steptape {

// Plays the training process: it carries out the debugger's commands on a timeline, and knows nothing of the network.
class Debuggee {
 public:
  using Hits = std::vector<debugger::WatchpointHit>;
  using Notify = std::function<void(const std::string& message)>;

  // With `stops_inside_steps`, a run by step stops at the first op that hits, as MindSpore does on a GPU.
  Debuggee(Trace& trace, const WireGraph& graph, bool stops_inside_steps, Notify notify);

  Timeline& timeline() { return timeline_; }
  // Steps that have begun, which makes it one more than the step's number.
  int32_t wire_step() const;
  std::string wire_node() const;
  uint64_t steps_skipped() const { return steps_skipped_; }

  void Apply(const debugger::SetCMD& command);
  // Requires that the timeline is not at its end, unless the command is a recheck.
  Hits Run(const debugger::RunCMD& command);
  // Nothing if the trace lacks it, or if its op has not run yet.
  std::optional<Tensor> Find(const debugger::TensorProto& request);

 private:
  struct Watch {
    debugger::WatchCondition condition;
    std::map<uint32_t, std::string> names;                      // Of its nodes. A hit must echo the server's name.
    std::set<std::pair<uint32_t, uint32_t>> told_not_recorded;  // By node and slot.

    debugger::WatchpointHit ToMessage(int id, uint32_t node, uint32_t slot, const Verdict& verdict) const;
  };
  Hits Advance(bool one_op);
  Hits ToWire(const std::vector<Hit>& hits);
  void ReportLosses(const Step& step, Hits& messages);

  Trace& trace_;
  const WireGraph& graph_;
  const bool stops_inside_steps_;
  Notify notify_;
  Timeline timeline_;
  std::map<int, Watch> watches_;
  std::shared_ptr<const Step> viewed_;  // Keeps the last result of Find valid.
  uint64_t steps_skipped_ = 0;
};

}  // namespace steptape
