#pragma once

#include <string>
#include <vector>

#include "replayer/trace/step.h"

namespace steptape {

// What a check without rules looks for. Findings are listed in this order of gravity, the first three counting as one.
// A NaN or Inf that does no harm comes after an exception. Faults of the program come before the trends that they
// cause. table.cc has a row for each.
enum class Symptom {
  kOverflow,
  kInf,
  kNan,
  kException,
  kLossScaleCollapse,
  kZeroLoss,
  kReplicaDrift,
  kRecomputeMismatch,
  kNoGradient,
  kStaleGradients,
  kWrongMode,
  kRepeatedBatch,
  kNearDTypeLimit,
  kExplodingGradients,
  kLossSpike,
  kStarvedModule,
  kDeadActivation,
  kSaturatedActivation,
  kVanishingGradients,
  kStuckParameter,
  kMemoryGrowth,
};
std::string_view Name(Symptom symptom);
// For a sentence.
std::string_view Title(Symptom symptom);
constexpr bool IsNonFinite(Symptom symptom) { return symptom <= Symptom::kNan; }

// One cause of trouble, at the place where it began.
struct Diagnosis {
  struct Measure {
    std::string name;
    double threshold;
    double actual;
  };

  Symptom symptom;
  Place place;
  std::string message;  // Sentences, which do not repeat the place.
  std::vector<Measure> measures = {};
  int64_t when = place.step;        // Its step, or for an initial state the step that began with it.
  int64_t out_of_bounds_in = when;  // For a spike that built up, this comes later.
  int64_t until = when;             // For a spike or an explosion: the last step that was out of bounds.
  std::string cause = {};           // For programs, where a symptom has several.
  std::string remedy = {};          // In place of the symptom's usual one.
  bool may_be_aftermath = false;    // If so, an earlier NaN or Inf explains it.
  bool received = false;            // It came from other ranks, so a NaN or Inf that one of those made explains it.
  uint32_t ranks_needed = 1;        // It counts only if this many ranks find the same.
  bool harmful = true;              // For a NaN or Inf: it reached a loss, a gradient, a weight or a model's output.
  bool skipped_by_scaler = false;
  uint32_t round = 0;   // Orders the attempts of a job alike on all its ranks. See RoundsOf.
  int64_t time_ns = 0;  // For an exception: when it was noted.
};

// The message, and then a sentence on what usually mends it.
std::string MessageWithRemedy(const Diagnosis& found);

}  // namespace steptape
