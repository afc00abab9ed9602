#pragma once

#include "replayer/ranks/pool.h"

// The state of a job as a whole: where each rank is, and what keeps them from going on.
namespace steptape {

// A collective that a rank has started.
struct Started {
  std::string group;
  std::string ranks;
  int64_t sequence = 0;
  int64_t step = kInitialStep;
  std::string type;
  std::string source;
};

struct RankState {
  uint32_t rank = 0;
  RunState state = RunState::kDied;
  bool interrupted = false;     // An error ended its last step.
  int64_t step = kInitialStep;  // The last that it began.
  std::vector<Cell> threads = {};
  std::optional<int64_t> idle_seconds = {};
  std::optional<Ending> ending = {};
  std::string write_error = {};
  std::vector<Pin> pins = {};
  std::vector<Started> started = {};   // The latest few.
  bool may_have_started_more = false;  // In steps that were not recorded. Its journal, which had those, is gone.
  std::string unreadable = {};         // Why nothing else is known.
};

// A collective on which the ranks of its group do not agree.
struct Standoff {
  struct Side {
    std::string type;  // Empty for the ranks that have not started it.
    std::string source;
    RankList ranks;
  };
  std::string group;
  int64_t sequence = 0;
  int64_t step = kInitialStep;
  std::vector<Side> sides;  // The largest first, and those that have not started last.

  std::string Describe() const;
};

struct JobState {
  Roster roster;
  std::vector<std::string> problems;
  std::vector<RankState> ranks;  // Empty if there is only one.
  int64_t step = kInitialStep;   // The furthest that any has begun.
  RankList dead;
  RankList lagging;
  // Only for a job that has stopped moving without finishing. One that the others wait for comes first.
  std::vector<Standoff> standoffs;
};

// What its journal and its ledger say.
RankState StateOf(const Attempt& attempt, bool interrupted);

Result<JobState> SurveyJob(const std::string& path, const TraceOptions& options, const ProgressCallback& progress = {});

}  // namespace steptape
