#pragma once

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// A call without gradients, in training mode, whose output is scored: by a loss, or by a comparison with labels. That
// leaves out sampling, Monte Carlo dropout and the recalibration of batch norm.
std::optional<Diagnosis> FindValidationInTrainingMode(const StepView& view);

}  // namespace steptape
