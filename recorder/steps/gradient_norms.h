#pragma once

#include <vector>

#include "recorder/base/jobs.h"

namespace steptape {

// A scalar for each update in the step: the norm of its optimizer's gradients before clipping, without the loss scale.
// There is none for a name that the run has logged itself, or where this rank has only parts of the gradients.
std::vector<Event> GradientNormsOf(const CapturedStep& step);

}  // namespace steptape
