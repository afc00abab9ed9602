#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <type_traits>

#include "steptape/api.h"

namespace steptape {

// The numbers are stored in traces and used by the C API.
enum class DType : uint8_t {
  kUnknown = 0,
  kBool = 1,
  kInt8 = 2,
  kInt16 = 3,
  kInt32 = 4,
  kInt64 = 5,
  kUInt8 = 6,
  kUInt16 = 7,
  kUInt32 = 8,
  kUInt64 = 9,
  kFloat16 = 10,
  kFloat32 = 11,
  kFloat64 = 12,
  kBFloat16 = 13,
  kFloat8E4M3Fn = 14,  // The finite variant: no infinities, one NaN of each sign.
  kFloat8E5M2 = 15,
  kComplex64 = 16,
  kComplex128 = 17,
  kFloat8E4M3FnUz = 18,  // No infinities, and the one NaN is where -0 would be.
  kFloat8E5M2FnUz = 19,  // Likewise.
  kFloat8E8M0Fnu = 20,   // A power of two, or NaN.
  kFloat4E2M1Fn = 21,    // In the low half of a byte. It has no NaN and no infinities.
  kFloat4E2M1FnX2 = 22,  // Two of those in a byte, the first in its low half.
};
inline constexpr DType kLastDType = DType::kFloat4E2M1FnX2;

inline constexpr uint8_t kElementSizes[] = {0, 1, 1, 2, 4, 8, 1, 2, 4, 8, 2, 4, 8, 2, 1, 1, 8, 16, 1, 1, 1, 1, 1};
static_assert(sizeof(kElementSizes) == static_cast<size_t>(kLastDType) + 1);

// Bytes per element; 0 for kUnknown and for numbers outside the enum.
constexpr size_t ElementSize(DType dtype) {
  return dtype <= kLastDType ? kElementSizes[static_cast<size_t>(dtype)] : 0;
}

// The name that NumPy and PyTorch use, such as "bfloat16".
STEPTAPE_API std::string_view Name(DType dtype);
STEPTAPE_API std::optional<DType> DTypeNamed(std::string_view name);

// A complex element counts as two numbers of its component type, and a packed one as the two that it holds.
// Any other element is one number.
constexpr bool IsComplex(DType dtype) { return dtype == DType::kComplex64 || dtype == DType::kComplex128; }
constexpr uint64_t NumbersPerElement(DType dtype) {
  return IsComplex(dtype) || dtype == DType::kFloat4E2M1FnX2 ? 2 : 1;
}
constexpr DType NumberType(DType dtype) {
  if (!IsComplex(dtype)) return dtype;
  return dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

// The dtype of a C++ arithmetic type.
template <typename T>
constexpr DType DTypeOf() {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8, "name the dtype yourself");
  if (std::is_same_v<T, bool>) return DType::kBool;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? DType::kFloat32 : DType::kFloat64;
  const int doublings = (sizeof(T) > 1) + (sizeof(T) > 2) + (sizeof(T) > 4);
  return static_cast<DType>(static_cast<int>(std::is_signed_v<T> ? DType::kInt8 : DType::kUInt8) + doublings);
}

}  // namespace steptape
