#pragma once

#include <optional>
#include <string>
#include <vector>

#include "replayer/trace/attempt.h"

// How a job ended, from how each attempt of each rank did.
namespace steptape {

// Ordered from the best to the worst.
enum class Outcome { kFinished, kInterrupted, kExited, kRunning, kStalled, kDied, kException };
// "finished", "interrupted", "exited", "running", "stalled", "died" or "exception".
std::string_view Name(Outcome outcome);

struct AttemptOutcome {
  uint32_t rank = 0;
  uint32_t attempt = 0;
  uint32_t round = 0;
  Outcome outcome = Outcome::kFinished;
  bool restarted = false;  // A later attempt resumes or restarts it.
  bool is_latest = true;   // Of its rank.
  int64_t time_ns = 0;     // Of its last sign of life.
  int64_t idle_seconds = 0;
  std::optional<Cell> position = {};
  std::optional<Ending> ending = {};

  bool follows_peer() const { return ending && ending->follows_peer; }
};

AttemptOutcome OutcomeOf(const Attempt& attempt);

// For each of one rank's attempts at a job, a number that orders them alike on all ranks: odd for the attempts that
// several ranks made together, and even for those of a single process, which other ranks lack.
std::vector<uint32_t> RoundsOf(const std::vector<const Attempt*>& job);

struct JobEnding {
  Outcome outcome = Outcome::kFinished;
  // The first says how the job ended. Others follow for the other ranks, and for attempts that were restarted.
  std::vector<std::string> sentences = {};

  std::string Describe() const;
};

JobEnding SummarizeEndings(std::vector<AttemptOutcome> outcomes, bool several_ranks);

// Whether the attempt's exception only reports a failure that another rank has of its own.
bool FollowsFromAnother(const AttemptOutcome& outcome, const std::vector<AttemptOutcome>& all);

}  // namespace steptape
