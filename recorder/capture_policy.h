#pragma once

#include <vector>

#include "core/selector.h"
#include "core/step_set.h"
#include "steptape/recorder.h"

namespace steptape {

struct CapturedStep;

// Which steps are recorded, which tensors are read, and which values are kept.
class CapturePolicy {
 public:
  // Checks every option, not only those that it uses.
  static Result<CapturePolicy> Make(const RecorderOptions& options);

  bool Records(int64_t step) const { return step % every_ == 0; }
  // The initial state's values are kept with those of `start_step`, whose previous values they are.
  bool KeepsValuesIn(int64_t step) const;
  bool Keeps(const std::string& name, uint32_t slot, Kind kind) const;
  bool filters() const { return !include_.empty() || !exclude_.empty(); }
  bool Reads(const std::string& name, uint32_t slot, Kind kind) const;
  // A line for each pattern that matches nothing in `step`. A typing error should show now, not on the bad day.
  std::vector<std::string> WarnOfIdlePatterns(const CapturedStep& step) const;

 private:
  std::vector<Selector> keep_;
  std::vector<Selector> include_;
  std::vector<Selector> exclude_;
  StepSet keep_steps_;
  int64_t every_ = 1;
  int64_t start_step_ = 0;
};

}  // namespace steptape
