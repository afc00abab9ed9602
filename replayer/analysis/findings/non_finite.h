#pragma once

#include <map>
#include <optional>

#include "core/hash.h"
#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/lineage.h"

namespace steptape {

// Finds where NaN and Inf are born, and tells them from masks, from what later ops discard, and from consequences.
class NonFiniteFinder {
 public:
  void Add(const StepView& view, int64_t when);
  void Finish(std::vector<Diagnosis>& diagnoses);

  // Whether a tensor of this name has held an Inf that did no harm.
  bool IsKnownMask(std::string_view name) const { return masks_.contains(name); }
  // Where the gradients first overflowed in the last step, if a scaler skipped it for that.
  const std::optional<Place>& routine_overflow() const { return routine_overflow_; }

 private:
  struct Found {
    Diagnosis diagnosis;
    uint64_t repeats = 0;
    int64_t last_step = 0;
    bool ruined_parameters = false;
  };
  void Report(const Birth& birth, const StepView& view, int64_t when);
  // Returns the first held tensor that has turned bad.
  std::optional<Birth> FollowHeldTensors(const StepView& view, bool explained);

  StringMap<Birth> held_;  // Those that were not finite when the last step ended.
  bool ruined_ = false;    // Whether that includes a parameter, after which all else is a consequence.
  StringMap<bool> masks_;
  std::vector<Found> found_;
  std::map<std::pair<Symptom, std::string>, size_t> found_by_tensor_;
  size_t last_found_ = 0;
  std::optional<int64_t> last_step_;
  std::optional<Place> routine_overflow_;
};

}  // namespace steptape
