#pragma once

#include <map>
#include <memory>
#include <set>

#include "replayer/analysis/check/rank_check.h"

namespace steptape {

// Checks the ranks of a trace again and again, each step once.
class LiveCheck {
 public:
  LiveCheck(std::string path, const CheckOptions& options, CheckReport& report)
      : path_(std::move(path)), options_(options), report_(report) {}

  // Adds the hits and diagnoses that are new to the report. Fails if the trace is gone.
  Status Poll();
  // Whether a rank is running, or none has begun.
  bool expects_more() const;
  // Adds all diagnoses, and what the trace lacks. Says for each rule whether it met a tensor.
  Result<std::vector<bool>> Finish();

  // Null until a rank has begun, for this reason.
  Trace* first_trace() { return ranks_.empty() ? nullptr : &ranks_.begin()->second->trace; }
  const Error& why_waiting() const { return why_waiting_; }

 private:
  using StepOfAttempt = std::pair<int64_t, uint32_t>;
  struct Rank {
    Rank(Trace opened, const CheckOptions& options, CheckReport& report)
        : trace(std::move(opened)), check(trace, options, report) {}

    Trace trace;
    RankCheck check;
    std::vector<StepOfAttempt> checked;  // Of those that the trace still has.
    std::vector<size_t> event_frames;    // That each had then.
    std::optional<StepOfAttempt> last_checked;
    std::optional<StepOfAttempt> newest_seen;
    std::vector<RankSeries> series;
    bool saw_a_restart = false;
    bool was_running = false;
  };
  Status FindRanks();
  // Says whether there was anything to check.
  Result<bool> CheckNews(Rank& rank);
  Status AddFindingsInDrafts(Rank& rank);
  void Diagnose(Rank& rank, std::vector<std::string>& notes);
  void CompareRanksSoFar();
  Status CheckNewSteps(Rank& rank, const std::vector<StepOfAttempt>& fresh);

  std::string path_;
  const CheckOptions& options_;
  CheckReport& report_;
  std::shared_ptr<TraceFiles> files_;  // Of all ranks. Null until there are some.
  std::map<uint32_t, std::unique_ptr<Rank>> ranks_;
  std::vector<Diagnosis> settled_;  // From evicted steps, and from attempts that have been left behind.
  std::set<std::tuple<Symptom, std::string, uint32_t, int64_t>> announced_;
  Error why_waiting_ = {ErrorCode::kNotFound, ""};
};

}  // namespace steptape
