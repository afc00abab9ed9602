#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "replayer/timeline/moment.h"
#include "replayer/watch/engine.h"

namespace steptape {

// A position in a recorded run, which moves as a live run would and checks watchpoints on the way. It stands at the
// start, after an op, or at the end of a step. Logged values count as ops. Every debugger drives one of these.
//
// Hits come in execution order: ops as they ran and then held tensors, each by slot and then by watchpoint id.
class Timeline {
 public:
  // Stands at the start. The trace must outlive it.
  Timeline(Trace& trace, PreviousValues previous_values);

  WatchEngine& watchpoints() { return engine_; }

  // The step that it stands in or at the end of. At the start that is the initial state, or null if none was recorded.
  const std::shared_ptr<const Step>& step() const { return step_; }
  // The op that has just run, or null at the start and at the end of a step.
  const Entry* current_op() const;
  bool at_start() const { return at_start_; }
  // The step that runs after this one, or nothing after the last.
  std::optional<int64_t> next_step() const;
  bool at_end() const { return !inside_step_ && !next_step(); }

  Moment now() const;
  // These three move without checking anything. What follows is as if it had run there with the present watchpoints.
  void SeekToStart();
  Status Seek(Moment moment);
  // To where `step` is the next to run: the end of the recorded step before it.
  Status SeekBefore(int64_t step);

  // Each of these requires !at_end(). If the next step cannot be read, it fails and moves past that step.
  //
  // Runs one op, or after the last op ends the step.
  Result<std::vector<Hit>> RunOp();
  // Runs to the end of the step, whatever hits on the way.
  Result<std::vector<Hit>> RunStep();
  // The same for any step, without reading the one before it. For callers that pass over steps.
  Result<std::vector<Hit>> RunWholeStep(int64_t step);

  // Seeks by running the moment's step from its beginning, and returns the hits on the way.
  Result<std::vector<Hit>> RunUpTo(Moment moment);

  // Evaluates the watchpoints again on what is visible here. At the start only tensor_initialization is evaluated.
  std::vector<Hit> Recheck();

  // The step whose held tensors are visible here. Inside a step these are the values that it began with. Null if they
  // are not recorded.
  std::shared_ptr<const Step> held_state() const;
  // The ops of this step that have run.
  std::span<const Entry> ops_done() const;
  bool HasRun(const Entry& op) const { return op.position < ops_done().size(); }
  // The step that has the previous values of held tensors, or of ops. Null if those are not recorded.
  std::shared_ptr<const Step> previous_state(bool held) const;

 private:
  Status EnterNextStep();
  void EndStep(std::vector<Hit>& hits);

  Trace& trace_;
  WatchEngine engine_;
  std::shared_ptr<const Step> step_;
  size_t next_index_ = 0;  // In trace_.steps().
  size_t ops_done_ = 0;
  bool inside_step_ = false;
  bool at_start_ = true;
};

}  // namespace steptape
