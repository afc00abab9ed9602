#pragma once

#include "replayer/analysis/why/why.h"

namespace steptape {

// If a NaN or Inf was born in a fused kernel, this adds the op inside it to the chain. That takes a trace that can
// recompute. Otherwise it adds a sentence on how to find that op.
void LookInsideKernel(Trace& trace, Explanation& found);

}  // namespace steptape
