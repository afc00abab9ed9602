#include "core/numbers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

namespace steptape {
namespace {

// The bits of the nearest magnitude, up to `limit`.
template <int kMantissaBits, int kBias>
int MagnitudeBits(double number, int limit) {
  if (std::isinf(number)) return limit;
  const int exponent = std::max(std::ilogb(number), 1 - kBias);
  // Its leading one, and any carry from rounding, add to the exponent.
  const auto significand = static_cast<int>(std::nearbyint(std::ldexp(std::abs(number), kMantissaBits - exponent)));
  return std::min(((exponent + kBias - 1) << kMantissaBits) + significand, limit);
}

template <typename Bits, int kExponentBits, int kMantissaBits, bool kHasInfinity = true>
Bits ToSmallFloat(double number) {
  constexpr int kAllOnes = (1 << (kExponentBits + kMantissaBits)) - 1;
  constexpr int kLimit = kHasInfinity ? kAllOnes >> kMantissaBits << kMantissaBits : kAllOnes - 1;
  if (std::isnan(number)) return kAllOnes;
  const int bits = MagnitudeBits<kMantissaBits, (1 << (kExponentBits - 1)) - 1>(number, kLimit);
  return static_cast<Bits>(bits | (std::signbit(number) ? kAllOnes + 1 : 0));
}

template <int kExponentBits, int kMantissaBits>
uint8_t ToFloat8FnUz(double number) {
  if (std::isnan(number)) return 0x80;
  const int bits = MagnitudeBits<kMantissaBits, 1 << (kExponentBits - 1)>(number, 0x7F);
  return static_cast<uint8_t>(bits | (number < 0 && bits != 0 ? 0x80 : 0));
}

// A tie goes up, because the significand is always odd.
uint8_t ToFloat8E8M0(double number) {
  if (std::isnan(number)) return 0xFF;
  const double within = std::clamp(number, 0x1p-127, 0x1p127);
  const int exponent = std::ilogb(within);
  return static_cast<uint8_t>(exponent + 127 + (std::ldexp(within, -exponent) >= 1.5 ? 1 : 0));
}

uint8_t ToFloat4(double number) {
  if (std::isnan(number)) return 0;
  return static_cast<uint8_t>(MagnitudeBits<1, 1>(number, 7) | (std::signbit(number) ? 8 : 0));
}

template <typename Integer>
Integer ToInteger(double number) {
  using Limits = std::numeric_limits<Integer>;
  if (number >= static_cast<double>(Limits::max())) return Limits::max();
  return number > static_cast<double>(Limits::min()) ? static_cast<Integer>(std::nearbyint(number)) : Limits::min();
}

template <typename Convert>
void EncodeWith(Convert convert, std::span<const double> numbers, Bytes& out) {
  constexpr size_t kWidth = sizeof(convert(0.0));
  out.resize(numbers.size() * kWidth);
  for (size_t i = 0; i < numbers.size(); ++i) {
    const auto converted = convert(numbers[i]);
    std::memcpy(out.data() + i * kWidth, &converted, kWidth);
  }
}

}  // namespace

void FromDoubles(std::span<const double> numbers, DType dtype, Bytes& out) {
  const auto with = [&](auto convert) { EncodeWith(convert, numbers, out); };
  switch (NumberType(dtype)) {
    case DType::kBool:
      return with([](double number) { return std::abs(number) > 0.5; });
    case DType::kInt8:
      return with(ToInteger<int8_t>);
    case DType::kInt16:
      return with(ToInteger<int16_t>);
    case DType::kInt32:
      return with(ToInteger<int32_t>);
    case DType::kInt64:
      return with(ToInteger<int64_t>);
    case DType::kUInt8:
      return with(ToInteger<uint8_t>);
    case DType::kUInt16:
      return with(ToInteger<uint16_t>);
    case DType::kUInt32:
      return with(ToInteger<uint32_t>);
    case DType::kUInt64:
      return with(ToInteger<uint64_t>);
    case DType::kFloat16:
      return with(ToSmallFloat<uint16_t, 5, 10>);
    case DType::kBFloat16:
      return with(ToSmallFloat<uint16_t, 8, 7>);
    case DType::kFloat8E4M3Fn:
      return with(ToSmallFloat<uint8_t, 4, 3, /*kHasInfinity=*/false>);
    case DType::kFloat8E5M2:
      return with(ToSmallFloat<uint8_t, 5, 2>);
    case DType::kFloat8E4M3FnUz:
      return with(ToFloat8FnUz<4, 3>);
    case DType::kFloat8E5M2FnUz:
      return with(ToFloat8FnUz<5, 2>);
    case DType::kFloat8E8M0Fnu:
      return with(ToFloat8E8M0);
    case DType::kFloat4E2M1Fn:
      return with(ToFloat4);
    case DType::kFloat4E2M1FnX2:
      out.resize(numbers.size() / 2);
      for (size_t i = 0; i < out.size(); ++i) out[i] = ToFloat4(numbers[2 * i]) | ToFloat4(numbers[2 * i + 1]) << 4;
      return;
    case DType::kFloat32:
      return with([](double number) { return static_cast<float>(number); });
    default:
      return with([](double number) { return number; });
  }
}

}  // namespace steptape
