#pragma once

#include "replayer/trace/step.h"

namespace steptape::cli {

// Bars over the finite numbers, in bins of equal width as NumPy makes them. Requires a summary.
Status PrintHistogram(const Tensor& tensor, size_t bins);

}  // namespace steptape::cli
