#pragma once

#include "replayer/trace/step.h"

namespace steptape::cli {

// A step on one screen: its passes, its layers, and what it logged.
void PrintOutline(const Step& step);

// A line for each pass of which calls were left out.
void PrintThinning(const Step& step);

}  // namespace steptape::cli
