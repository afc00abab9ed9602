#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "debug_grpc.pb.h"
#include "replayer/debugger/faults.h"
#include "replayer/debugger/replay.h"
#include "replayer/debugger/wire_graph.h"
#include "replayer/timeline/timeline.h"

namespace steptape {

// Plays the training process: it carries out the debugger's commands on a timeline, and knows nothing of the network.
class Debuggee {
 public:
  using Hits = std::vector<debugger::WatchpointHit>;

  // The trace, the graph and the options must outlive it.
  Debuggee(Trace& trace, const WireGraph& graph, Faults faults, const ReplayOptions& options);

  Trace& trace() { return trace_; }
  const Timeline& timeline() const { return timeline_; }
  const Faults& faults() const { return faults_; }
  // Steps that have begun, which makes it one more than the step's number.
  int32_t wire_step() const;
  std::string wire_node() const;
  uint64_t steps_skipped() const { return steps_skipped_; }

  // Whether it is to send heartbeats. Thread-safe.
  bool has_pulse() const { return has_pulse_; }
  // The fault that cut the last run short.
  const std::optional<Faults::Breakdown>& breakdown() const { return breakdown_; }

  Status StartBefore(int64_t step);
  void Apply(const debugger::SetCMD& command);
  void ForgetWatchpoints();
  // Requires that the timeline is not at its end, unless the command is a recheck.
  Hits Run(const debugger::RunCMD& command);
  // Gives the hits that a run would have had in that step so far.
  Result<Hits> JumpTo(Moment moment);

  struct Found {
    std::optional<Tensor> tensor;        // Nothing if the trace lacks it, or if its op has not run yet.
    std::optional<uint64_t> false_size;  // In bytes, for a fault.
  };
  Found Find(const debugger::TensorProto& request);

 private:
  struct Watch {
    debugger::WatchCondition condition;
    std::map<uint32_t, std::string> names;                      // Of its nodes. A hit must echo the server's name.
    std::set<std::pair<uint32_t, uint32_t>> told_not_recorded;  // By node and slot.

    debugger::WatchpointHit ToMessage(int id, uint32_t node, uint32_t slot, const Verdict& verdict) const;
  };
  Hits Advance(bool one_op);
  // Takes the time that the next step is to take, unless a fault keeps it from running.
  bool BeginNextStep();
  Hits Arrive(const std::vector<Hit>& hits);
  std::optional<Tensor> Lookup(const debugger::TensorProto& request);
  Hits ToWire(const std::vector<Hit>& hits);
  void ReportLosses(const Step& step, Hits& messages);

  Trace& trace_;
  const WireGraph& graph_;
  const ReplayOptions& options_;
  Faults faults_;
  Timeline timeline_;
  std::map<int, Watch> watches_;
  std::shared_ptr<const Step> viewed_;  // Keeps the last result of Find valid.
  uint64_t steps_skipped_ = 0;
  std::atomic<bool> has_pulse_ = true;
  std::optional<Faults::Breakdown> breakdown_;
};

}  // namespace steptape
