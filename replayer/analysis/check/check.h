#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "core/step_set.h"
#include "core/watch/rule.h"
#include "replayer/analysis/ending.h"
#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/ranks/pool.h"

namespace steptape {

struct CheckOptions {
  // Without rules it looks for every Symptom.
  std::vector<Rule> rules = {};
  StepSet steps = StepSet::All();
  // Without a rank it checks them all, and rules judge a split or partial tensor as a whole.
  TraceOptions trace = {};
  // Hits beyond this many are counted but not listed.
  uint64_t max_hits = 100'000;
  bool use_rollups = true;
  std::function<void(uint64_t steps_done, uint64_t steps)> progress = {};
  std::optional<Cluster> cluster = {};
};

struct Finding {
  size_t rule;  // In CheckReport::rules.
  Place place;
  Summary summary;
  Verdict verdict;
  int64_t when = 0;  // Its step, or for an initial state the step that began with it.
};

// In place of a rank.
inline constexpr uint32_t kAllRanks = ~uint32_t{0};

// Something that the check could not look at, gathered over steps.
struct NotRecorded {
  std::optional<size_t> rule;  // Empty if it concerns every rule.
  std::string tensor;          // Empty for whole steps or files. Without a rule, the first that has this reason.
  uint32_t rank = 0;
  std::optional<int64_t> first_step;
  uint64_t steps = 0;
  std::string reason;
  bool of_stall = false;
};

// The jobs that the folder holds beside the newest.
struct EarlierJobs {
  uint64_t count = 0;
  std::optional<uint32_t> latest_attempt;
};

struct Fired {
  uint32_t rank = 0;
  Pin trigger;
};

struct CheckReport {
  std::vector<Rule> rules;
  std::vector<uint64_t> hit_counts;  // For each rule.
  std::vector<Finding> hits;         // By step, then rank, then as a timeline orders them.
  // Without rules: one for each cause, gravest first, and sentences on what may look like trouble and is none.
  std::vector<Diagnosis> diagnoses;
  std::vector<std::string> notes;
  std::vector<NotRecorded> not_recorded;
  // Whether any of that is damage, or something that the user's own rules or steps name.
  bool incomplete = false;
  std::vector<uint32_t> ranks;
  uint64_t steps_checked = 0;    // By the rank that has the most.
  uint64_t steps_rolled_up = 0;  // Of those, the ones that roll-ups cleared without reading them.
  uint64_t steps_replaced = 0;   // Not among those: the steps that a later attempt replaced, which are checked too.
  std::vector<AttemptOutcome> outcomes;  // Of each attempt of the newest job, on each rank.
  JobEnding ending;
  EarlierJobs earlier_jobs;
  std::vector<Fired> triggers;  // Also those of steps that a later attempt replaced.

  uint64_t hit_count() const;
  // No rank is still running, or died.
  bool finished() const;
  // Whether places in it need their attempt to be told apart.
  bool has_several_attempts() const { return outcomes.size() > ranks.size(); }
};

// A rule's hit or a diagnosis, in the one form that programs get.
struct ListedHit {
  struct Param {
    std::string_view name;
    double value;
    bool hit;
    double actual_value;
  };
  const Place& place;
  std::string_view rule;
  std::string_view condition;
  int error_code = 0;
  std::vector<Param> params = {};
  std::string message = {};
  std::string_view cause = {};
};
// The first `most` of them. They point into the report.
std::vector<ListedHit> ListHits(const CheckReport& report, uint64_t most);

// Evaluates rules over a recorded run. A pattern that matches no tensor is an error.
Result<CheckReport> Check(const std::string& path, CheckOptions options);

struct Follower {
  // Gets a report whose hits and diagnoses are those that are new.
  std::function<void(const CheckReport&)> on_news;
  std::function<void(const std::string&)> warn;
  // Waits a moment. False to stop following.
  std::function<bool()> wait;
};
// Checks a run as it is recorded, until no rank is running. The trace need not exist yet. The final report counts
// all hits, and lists none.
Result<CheckReport> Follow(const std::string& path, CheckOptions options, const Follower& follower);

}  // namespace steptape
