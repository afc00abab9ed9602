#pragma once

#include "replayer/analysis/findings/step_view.h"

// Why a step's update left a parameter as it was.
namespace steptape {

struct UpdateFault {
  static constexpr std::string_view kNoOptimizer = "no_optimizer", kZeroRate = "zero_rate",
                                    kRoundedAway = "rounded_away", kNotWritten = "not_written";
  std::string_view cause;
  std::string sentence;
  std::string_view remedy;
  bool is_telling = true;  // If not, a healthy run has such steps too.
};

// For a parameter that has a gradient. `highest_rate` is that of the run so far.
UpdateFault WhyUnchanged(const StepView::Parameter& parameter, const StepView& view, double highest_rate);

// Whether it is what its master weight rounds to, as far as summaries show.
bool FollowsItsMaster(const StepView::Parameter& parameter, const StepView& view);
// Whether its optimizer got zeros, although a backward pass had left a gradient.
bool IsClearedBeforeUpdate(const StepView::Parameter& parameter, const StepView& view);

}  // namespace steptape
