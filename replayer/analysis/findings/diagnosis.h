#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

#include "replayer/trace/step.h"

namespace steptape {

// What a check without rules looks for. Findings are listed in this order of gravity, the first three counting as one.
// A NaN or Inf that does no harm comes after an exception.
enum class Symptom {
  kOverflow,
  kInf,
  kNan,
  kException,
  kLossScaleCollapse,
  kNearDTypeLimit,
  kExplodingGradients,
  kLossSpike,
  kDeadActivation,
  kSaturatedActivation,
  kVanishingGradients,
  kStuckParameter,
};
inline constexpr std::array<std::string_view, 12> kSymptomNames = {"overflow",
                                                                   "inf",
                                                                   "nan",
                                                                   "exception",
                                                                   "loss_scale_collapse",
                                                                   "near_dtype_limit",
                                                                   "exploding_gradients",
                                                                   "loss_spike",
                                                                   "dead_activation",
                                                                   "saturated_activation",
                                                                   "vanishing_gradients",
                                                                   "stuck_parameter"};
constexpr std::string_view Name(Symptom symptom) { return kSymptomNames.at(static_cast<size_t>(symptom)); }
// For a sentence.
constexpr std::string_view Title(Symptom symptom) {
  constexpr std::array<std::string_view, kSymptomNames.size()> kTitles = {"an overflow",
                                                                          "Inf",
                                                                          "NaN",
                                                                          "an exception",
                                                                          "a collapse of the loss scale",
                                                                          "growth towards a dtype's limit",
                                                                          "exploding gradients",
                                                                          "a loss spike",
                                                                          "a dead activation",
                                                                          "a saturated activation",
                                                                          "vanishing gradients",
                                                                          "a parameter that never moves"};
  return kTitles.at(static_cast<size_t>(symptom));
}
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
  int64_t when = place.step;      // Its step, or for an initial state the step that began with it.
  bool may_be_aftermath = false;  // If so, an earlier NaN or Inf explains it.
  bool received = false;          // It came from other ranks, so a NaN or Inf that one of those made explains it.
  uint32_t ranks_needed = 1;      // It counts only if this many ranks find the same.
  bool harmful = true;            // For a NaN or Inf: it reached a loss, a gradient, a weight or a model's output.
  bool skipped_by_scaler = false;
  uint32_t round = 0;   // Orders the attempts of a job alike on all its ranks. See RoundsOf.
  int64_t time_ns = 0;  // For an exception: when it was noted.
};

}  // namespace steptape
