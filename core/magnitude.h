#pragma once

#include <algorithm>
#include <cfloat>

#include "core/summary/summary.h"
#include "steptape/dtype.h"

namespace steptape {

// The largest magnitude among the finite numbers, or NaN if there are none.
inline double AbsMax(const Summary& summary) { return std::max(-summary.min, summary.max); }

// An empty tensor counts too.
inline bool IsAllZero(const Summary& summary) { return summary.zero == summary.count; }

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

// Whether the tensor holds about the lowest number of its dtype, as an additive attention mask does.
inline bool HoldsMask(const Summary& summary, DType dtype) {
  return LimitOf(dtype) > 0 && summary.min <= -0.99 * LimitOf(dtype);
}

// The gap between 1 and the next number of a floating dtype, or 0. For fp8 and fp4 it is that of the coarsest.
inline double EpsilonOf(DType dtype) {
  switch (NumberType(dtype)) {
    case DType::kFloat16:
      return 0x1p-10;
    case DType::kBFloat16:
      return 0x1p-7;
    case DType::kFloat32:
      return FLT_EPSILON;
    case DType::kFloat64:
      return DBL_EPSILON;
    default:
      return dtype >= DType::kFloat16 ? 0.5 : 0;
  }
}

}  // namespace steptape
