#pragma once

#include <span>

#include "core/bytes.h"
#include "steptape/dtype.h"

namespace steptape {

constexpr bool IsFloating(DType dtype) { return dtype >= DType::kFloat16; }
constexpr bool IsUnsigned(DType dtype) {
  return dtype == DType::kBool || (dtype >= DType::kUInt8 && dtype <= DType::kUInt64);
}

// The nearest numbers of a dtype, with ties to even. What is too large becomes an infinity, or where the dtype has none
// its limit. A complex element takes two.
void FromDoubles(std::span<const double> numbers, DType dtype, Bytes& out);

}  // namespace steptape
