#pragma once

#include <map>
#include <optional>
#include <vector>

#include "judge/judge.h"
#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// Words what the judge of NaN and Inf finds, and counts how often each finding recurs.
class NonFiniteFinder {
 public:
  void Add(const StepView& view, int64_t when);
  void Finish(std::vector<Diagnosis>& diagnoses);

  // Whether a tensor of this name has held an Inf that did no harm.
  bool IsKnownMask(std::string_view name) const { return masks_.contains(name); }
  // Where the gradients first overflowed in the last step, if a scaler skipped it for that.
  const std::optional<Place>& scaler_overflow() const { return scaler_overflow_; }

 private:
  struct Found {
    Diagnosis diagnosis;
    uint64_t repeats = 0;
    int64_t last_step = 0;
    bool ruined_parameters = false;
  };

  void Report(const Birth& birth, const StepView& view, int64_t when);

  NonFiniteJudge judge_;
  StringMap<bool> masks_;
  std::vector<Found> found_;
  std::map<std::tuple<Symptom, std::string, bool>, size_t> found_by_tensor_;
  size_t last_found_ = 0;
  std::optional<int64_t> last_step_;
  std::optional<Place> scaler_overflow_;
};

// "nan", "inf" or "overflow", as a symptom.
Symptom NonFiniteSymptom(std::string_view condition);

// For an op's overflow: a sentence, after a space, on the large inputs that led up to it. Empty if there were none.
std::string LeadUp(const Birth& birth, const StepView& view);

}  // namespace steptape
