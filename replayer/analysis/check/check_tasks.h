#pragma once

#include "replayer/analysis/check/check.h"
#include "replayer/analysis/findings/table.h"

// A check's work on each rank.
namespace steptape {

STEPTAPE_WIRE(Finding, rule, place, summary, verdict, when)
STEPTAPE_WIRE(NotRecorded, rule, tensor, rank, first_step, steps, reason, of_stall)
STEPTAPE_WIRE(AttemptOutcome, rank, attempt, round, outcome, restarted, is_latest, time_ns, idle_seconds, position,
              ending)
STEPTAPE_WIRE(Fired, rank, trigger)
STEPTAPE_WIRE(Diagnosis::Measure, name, threshold, actual)
STEPTAPE_WIRE(Diagnosis, symptom, place, message, measures, when, out_of_bounds_in, until, cause, remedy,
              may_be_aftermath, received, ranks_needed, harmful, skipped_by_scaler, round, time_ns)
STEPTAPE_WIRE(RankSeries, symptom, set, place, samples)
STEPTAPE_WIRE(WeightFacts, place, set, value, is_constant, shared_gradient, applied_gradient, rate)
STEPTAPE_WIRE(WeightsInStep, weights, batch, splits_model, reduces_gradients, update_skipped, has_shards)

// One rank's share of a CheckReport.
struct RankFindings {
  std::vector<uint64_t> hit_counts;
  std::vector<uint8_t> evaluated;  // For each rule, whether it met a tensor.
  std::vector<Finding> hits;
  std::vector<Diagnosis> diagnoses;
  std::vector<std::string> notes;
  std::vector<NotRecorded> not_recorded;
  bool incomplete = false;
  uint64_t steps_checked = 0;
  uint64_t steps_rolled_up = 0;
  uint64_t steps_replaced = 0;
  std::vector<AttemptOutcome> outcomes;
  EarlierJobs earlier_jobs;
  std::vector<Fired> triggers;
  bool synthetic = false;
  std::vector<uint32_t> leaders = {};  // The first ranks of the meshes whose wholes the rules watch,
  std::vector<int64_t> steps = {};     // and if there are any, the steps that were asked about.
  std::vector<RankSeries> series = {};
};
STEPTAPE_WIRE(RankFindings, hit_counts, evaluated, hits, diagnoses, notes, not_recorded, incomplete, steps_checked,
              steps_rolled_up, steps_replaced, outcomes, earlier_jobs, triggers, synthetic, leaders, steps, series)

// Sets `ranks_needed`, if the finding is on one rank's part of a tensor and counts only if all parts have it.
void AskForTheOtherParts(Trace& trace, Diagnosis& diagnosis);

struct CheckRank {
  static constexpr std::string_view kName = "check";
  using Reply = RankFindings;
  std::vector<std::string> rules;
  std::string steps;
  uint64_t max_hits = 0;
  bool use_rollups = true;
  bool wholes = false;  // Split and partial tensors are judged whole, by the first rank of their mesh.

  Result<Reply> Run(const RankContext& context) const;
};
STEPTAPE_WIRE(CheckRank, rules, steps, max_hits, use_rollups, wholes)

struct ListWeights {
  static constexpr std::string_view kName = "weights";
  using Reply = WeightsInStep;
  int64_t step = 0;
  bool initial = false;

  Result<Reply> Run(const RankContext& context) const;
};

struct ReadOutcomes {
  static constexpr std::string_view kName = "outcomes";
  using Reply = std::vector<AttemptOutcome>;

  static Result<Reply> Run(const RankContext& context);
};

// Whether each of the rules watches a node of the rank. If one does not, and the rank has steps, it fails with
// kNotFound and the nearest names.
struct LookForWatched {
  static constexpr std::string_view kName = "look";
  using Reply = bool;
  std::vector<std::string> rules;
  bool with_task_id = false;

  Result<Reply> Run(const RankContext& context) const;
};
STEPTAPE_WIRE(LookForWatched, rules, with_task_id)

}  // namespace steptape
