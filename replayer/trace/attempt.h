#pragma once

#include <optional>
#include <string>
#include <vector>

#include "core/step_set.h"
#include "schema/journal.h"
#include "schema/model.h"

namespace steptape {

enum class RunState {
  kRunning,
  kFinished,  // Its recorder was closed.
  kDied,      // Or this is a copy that was made while it ran.
  kUnknown,   // Running or died: the file system has no locks, and the trace is too old to have a heartbeat.
};
std::string_view Name(RunState state);

// What the attempts of ranks that were started together have in common. Their numbers may differ.
struct Launch {
  std::string run_id = {};
  uint32_t world_size = 0;
  int64_t start_step = 0;
  bool run_id_from_scheduler = false;

  // The components of a scheduler's heterogeneous job have different ids.
  bool operator==(const Launch& other) const {
    return (run_id == other.run_id || (run_id_from_scheduler && other.run_id_from_scheduler)) &&
           world_size == other.world_size && start_step == other.start_step;
  }
};
Launch LaunchOf(const SegmentInfo& info);

// How long a running attempt must have been idle, at least, to count as stalled.
inline constexpr int64_t kIdleSecondsOfAHang = 3;

// One process's recording of one rank.
struct Attempt {
  uint32_t number = 0;
  std::optional<SegmentInfo> info = {};
  RunState state = RunState::kDied;
  std::vector<int64_t> steps = {};         // All that it still has, including those that a later attempt replaces.
  std::vector<StepRange> evicted = {};     // Where the ring has removed its steps.
  std::optional<int64_t> first_step = {};  // Even if that is gone. It replaces earlier attempts from here on.
  bool lost_in_recovery = false;           // This is a recovered copy, and whole files of it were gone.

  std::vector<int64_t> drafts = {};  // The steps that never ended, and of which it has a draft.
  uint32_t job = 0;                  // The first attempt of its job.
  bool continues = false;            // It resumes or restarts an earlier attempt.
  std::optional<Ending> ending = {};
  uint64_t unjudged_steps = 0;

  // These come from its journal, which an attempt that finished well does not leave.
  std::vector<Cell> threads = {};      // What each did last, the most recent first.
  std::vector<Cell> collectives = {};  // The latest that it started.
  std::optional<int64_t> last_active_ns = {};
  std::string write_error = {};
  std::optional<Cell> heartbeat = {};
  std::optional<Cell> unjudged = {};

  bool finished() const { return state == RunState::kFinished; }
  bool may_be_running() const { return state == RunState::kRunning || state == RunState::kUnknown; }
  int64_t every() const { return info ? std::max<int64_t>(info->every, 1) : 1; }
  // The last step that it wrote, even if that has been evicted. kInitialStep if there is none.
  int64_t LastWritten() const;
  // The steps that ended, by its journal, and that its process did not live to write.
  std::optional<StepRange> Unwritten() const;
  // Whole seconds since an attempt that may be running last began or finished an op.
  std::optional<int64_t> IdleSeconds() const;
  // Whether that is far longer than any pause that it has made before.
  bool IsStalled() const;
  void TakeJournal(const Journal& journal);
};

// "step_began", "inside_op", "after_op" or "step_ended".
std::string_view NameOfPosition(Mark mark);
// Like "in step 12, inside fc/mm-0 (mm, forward phase, at train.py:9)".
std::string DescribePosition(const Cell& last);

}  // namespace steptape
