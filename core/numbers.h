#pragma once

#include <span>

#include "core/bytes.h"
#include "steptape/dtype.h"

namespace steptape {

constexpr bool IsFloating(DType dtype) { return dtype >= DType::kFloat16; }
constexpr bool IsUnsigned(DType dtype) {
  return dtype == DType::kBool || (dtype >= DType::kUInt8 && dtype <= DType::kUInt64);
}
constexpr bool IsPacked(DType dtype) { return dtype == DType::kFloat4E2M1FnX2; }
constexpr bool IsFloat4(DType dtype) { return dtype == DType::kFloat4E2M1Fn || IsPacked(dtype); }
constexpr bool HasNan(DType dtype) { return IsFloating(dtype) && !IsFloat4(dtype); }
constexpr bool HasInfinity(DType dtype) {
  return IsFloating(dtype) && dtype != DType::kFloat8E4M3Fn && dtype <= DType::kComplex128;
}

// Between a count of numbers and the bytes that hold them.
constexpr uint64_t BytesForNumbers(DType dtype, uint64_t numbers) {
  return numbers * ElementSize(dtype) / NumbersPerElement(dtype);
}
constexpr uint64_t NumbersInBytes(DType dtype, uint64_t bytes) {
  return bytes * NumbersPerElement(dtype) / ElementSize(dtype);
}

// Gives each of `count` packed numbers a byte of its own, which makes them float4_e2m1fn.
inline void UnpackFloat4(const uint8_t* packed, size_t count, uint8_t* out) {
  for (size_t i = 0; i < count; ++i) out[i] = i % 2 == 0 ? packed[i / 2] & 0xF : packed[i / 2] >> 4;
}

// The nearest numbers of a dtype, with ties to even. What is too large becomes an infinity, or where the dtype has none
// its limit. A NaN becomes 0 where the dtype has none. A complex or packed element takes two.
void FromDoubles(std::span<const double> numbers, DType dtype, Bytes& out);

}  // namespace steptape
