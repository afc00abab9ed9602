#pragma once

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "core/step_set.h"
#include "replayer/timeline/timeline.h"

namespace steptape {

// Something that stops a move: an op that has just run, the end of a step, or a rule's hit.
struct Breakpoint {
  std::string text;
  std::variant<Selector, StepSet, Rule> what;
  bool enabled = true;
};

// Where a move ended, and why.
struct Stop {
  enum class Reason { kArrived, kBreakpoint, kStart, kEnd, kInterrupted };
  Reason reason = Reason::kArrived;
  // These two depend on the place alone, not on the way there.
  std::vector<int> breakpoints = {};  // The ids of those on ops and steps that stand here.
  std::vector<Hit> hits = {};
  // Sentences on what could not be looked at on the way.
  std::vector<std::string> not_recorded = {};
};
// "arrived", "breakpoint", "start", "end" or "interrupted".
std::string_view Name(Stop::Reason reason);

enum class Direction { kForward, kBackward };

// Moves a timeline as a debugger does: forwards and backwards, until something stops it. Rules give the hits that
// `check` gives. A move passes over damaged steps.
class Navigator {
 public:
  // Called between the steps of a move. False interrupts it.
  using Proceed = std::function<bool(uint64_t steps_done, uint64_t steps)>;

  // Stands at the start. The trace must outlive it.
  explicit Navigator(Trace& trace, Proceed proceed = {});

  const Timeline& timeline() const { return timeline_; }

  // Each of these returns a new id, or fails if nothing in the trace could meet it.
  //
  // Takes a pattern of names, an op's type, or FILE:LINE.
  Result<int> BreakAtOp(std::string_view pattern);
  Result<int> BreakAtStep(std::string_view steps);
  Result<int> Watch(std::string_view rule);

  const std::map<int, Breakpoint>& breakpoints() const { return breakpoints_; }
  Status Delete(int id);
  Status Enable(int id, bool enabled);

  // The end of a step counts as an op.
  Stop MoveByOps(Direction direction, uint64_t count);
  // To the end of a step. From inside a step, one forwards is its own end, and one backwards that of the step before.
  Stop MoveBySteps(Direction direction, uint64_t count);
  // To the `count`th stop. After a rule on the initial state was added, the start is one that lies ahead.
  Stop Continue(Direction direction, uint64_t count = 1);
  // Nothing stops it on the way.
  Result<Stop> GoTo(Moment moment);

  // The hits of this step so far, and what could not be looked at in it.
  Stop StepSoFar();

 private:
  // What the breakpoints find in one whole step.
  struct Scan {
    int64_t step = kNoStep;
    std::map<uint32_t, Stop> stops;  // By Moment::ops.
    std::vector<Hit> undecided;
    std::vector<std::string> losses;
  };
  class Omissions;

  int Add(Breakpoint breakpoint);
  Status CheckKnown(int id) const;
  void Rearm();
  bool CouldStopIn(StepRange range) const;
  bool NeedsReading(int64_t step) const { return CouldStopIn({step, step}); }
  Result<const Scan*> ScanOf(int64_t step);
  void FindOps(const Step& step, Scan& scan);
  // `at_limit` is the reason to give if nothing stops it before `limit`.
  Stop Move(Direction direction, Moment limit, Stop::Reason at_limit, Omissions& omissions);
  Result<Stop> Arrive(Moment moment, Omissions& omissions);
  void TellLosses(const Scan& scan, Omissions& omissions);
  std::optional<Moment> FirstStopIn(int64_t step, Direction direction, Moment limit, Omissions& omissions);

  Trace& trace_;
  Proceed proceed_;
  Timeline timeline_;
  Timeline scout_;  // Has the watchpoints, and runs whole steps ahead of the other.
  std::map<int, Breakpoint> breakpoints_;
  int next_id_ = 1;
  Scan scan_;
  int64_t losses_told_ = kNoStep;  // So that moves within a step do not repeat them.
  bool start_is_news_ = false;
  std::shared_ptr<const Layout> matched_layout_;
  std::vector<std::pair<uint32_t, int>> matched_ops_;  // Of that layout: Moment::ops and a breakpoint's id.
};

}  // namespace steptape
