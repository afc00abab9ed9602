#pragma once

#include <algorithm>
#include <cfloat>

#include "core/summary/summary.h"
#include "steptape/dtype.h"

namespace steptape {

// The largest magnitude among the finite numbers, or NaN if there are none.
inline double AbsMax(const Summary& summary) { return std::max(-summary.min, summary.max); }

// The largest finite number of a floating dtype, or 0.
inline double LimitOf(DType dtype) {
  switch (NumberType(dtype)) {
    case DType::kFloat16:
      return 65504;
    case DType::kBFloat16:
      return 0x1.FEp127;
    case DType::kFloat32:
      return FLT_MAX;
    case DType::kFloat64:
      return DBL_MAX;
    default:
      return 0;  // That goes for fp8 and fp4 too, whose tensors are scaled to fill their range.
  }
}

}  // namespace steptape
