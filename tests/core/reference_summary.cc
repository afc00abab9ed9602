#include "tests/core/reference_summary.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace steptape::testing {
namespace {

template <typename T>
long double Load(const uint8_t* bytes) {
  T value;
  std::memcpy(&value, bytes, sizeof(T));
  return value;
}

long double SmallFloat(long double stored, int exponent_bits, int mantissa_bits, bool has_infinity) {
  const auto bits = static_cast<int>(stored);
  const int all_exponent = (1 << exponent_bits) - 1, all_mantissa = (1 << mantissa_bits) - 1;
  const int exponent = bits >> mantissa_bits & all_exponent, mantissa = bits & all_mantissa;
  const long double sign = bits >> (exponent_bits + mantissa_bits) != 0 ? -1 : 1;
  if (exponent == all_exponent && has_infinity) return mantissa == 0 ? sign * INFINITY : NAN;
  if (exponent == all_exponent && mantissa == all_mantissa) return NAN;
  const long double fraction = std::ldexp(static_cast<long double>(mantissa), -mantissa_bits);
  return sign * std::ldexp(exponent == 0 ? fraction : 1 + fraction, std::max(exponent, 1) - all_exponent / 2);
}

long double Float8FnUz(int bits, int mantissa_bits, int bias) {
  if (bits == 0x80) return NAN;
  const int exponent = (bits & 0x7F) >> mantissa_bits, mantissa = bits & ((1 << mantissa_bits) - 1);
  const long double fraction = std::ldexp(static_cast<long double>(mantissa), -mantissa_bits);
  return (bits > 0x80 ? -1 : 1) * std::ldexp(exponent == 0 ? fraction : 1 + fraction, std::max(exponent, 1) - bias);
}

long double Float4(int bits) {
  constexpr long double kMagnitudes[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6};
  return (bits & 8) != 0 ? -kMagnitudes[bits & 7] : kMagnitudes[bits & 7];
}

long double Decode(DType dtype, const uint8_t* bytes) {
  switch (dtype) {  // clang-format off
    case DType::kBool:       return bytes[0] != 0;
    case DType::kInt8:       return Load<int8_t>(bytes);
    case DType::kInt16:      return Load<int16_t>(bytes);
    case DType::kInt32:      return Load<int32_t>(bytes);
    case DType::kInt64:      return static_cast<double>(Load<int64_t>(bytes));
    case DType::kUInt8:      return Load<uint8_t>(bytes);
    case DType::kUInt16:     return Load<uint16_t>(bytes);
    case DType::kUInt32:     return Load<uint32_t>(bytes);
    case DType::kUInt64:     return static_cast<double>(Load<uint64_t>(bytes));
    case DType::kFloat16:    return SmallFloat(Load<uint16_t>(bytes), 5, 10, true);
    case DType::kBFloat16:   return SmallFloat(Load<uint16_t>(bytes), 8, 7, true);
    case DType::kFloat8E4M3Fn: return SmallFloat(bytes[0], 4, 3, false);
    case DType::kFloat8E5M2: return SmallFloat(bytes[0], 5, 2, true);
    case DType::kFloat8E4M3FnUz: return Float8FnUz(bytes[0], 3, 8);
    case DType::kFloat8E5M2FnUz: return Float8FnUz(bytes[0], 2, 16);
    case DType::kFloat8E8M0Fnu:  return bytes[0] == 0xFF ? NAN : std::ldexp(1.0L, bytes[0] - 127);
    case DType::kFloat4E2M1Fn:
    case DType::kFloat4E2M1FnX2: return Float4(bytes[0]);
    case DType::kFloat32:    return Load<float>(bytes);
    default:                 return Load<double>(bytes);
  }  // clang-format on
}

class SplitMix64 {
 public:
  uint64_t Next() {
    uint64_t z = state_ += 0x9E3779B97F4A7C15;
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
    z = (z ^ z >> 27) * 0x94D049BB133111EB;
    return z ^ z >> 31;
  }

 private:
  uint64_t state_ = 0;
};

}  // namespace

Bytes RowMajorBytes(const TensorView& view) {
  const auto width = static_cast<int64_t>(ElementSize(view.dtype));
  int64_t count = 1;
  for (const int64_t size : view.shape) count *= size;
  Bytes bytes;
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = view.strides.empty() ? i : 0, rest = i;
    for (size_t axis = view.strides.size(); axis-- > 0; rest /= view.shape[axis])
      offset += rest % view.shape[axis] * view.strides[axis];
    const uint8_t* element = static_cast<const uint8_t*>(view.data) + offset * width;
    bytes.insert(bytes.end(), element, element + width);
  }
  return bytes;
}

std::vector<long double> ReferenceNumbers(DType dtype, const Bytes& bytes) {
  const DType type = NumberType(dtype);
  std::vector<long double> numbers;
  for (size_t at = 0; at < bytes.size(); at += ElementSize(type)) {
    numbers.push_back(Decode(type, &bytes[at]));
    if (type == DType::kFloat4E2M1FnX2) numbers.push_back(Float4(bytes[at] >> 4));
  }
  return numbers;
}

uint64_t ReferenceFingerprint(DType dtype, const Bytes& bytes) {
  const size_t width = std::min<size_t>(ElementSize(dtype), 4), words = bytes.size() / width;
  SplitMix64 generator;
  std::vector<uint64_t> a, b;
  while (a.size() < 1024 || b.size() * 1024 < words) {
    a.push_back(generator.Next() >> 32 | 1);
    b.push_back(generator.Next() | 1);
  }
  uint64_t sum = 0;
  for (size_t i = 0; i < words; ++i) {
    uint64_t word = 0;
    std::memcpy(&word, &bytes[i * width], width);
    sum += word * a[i % 1024] * b[i / 1024];
  }
  return sum;
}

Summary ReferenceSummary(const TensorView& view) {
  const Bytes bytes = RowMajorBytes(view);
  Summary summary = {.fingerprint = ReferenceFingerprint(view.dtype, bytes)};
  std::vector<long double> finite;
  for (const long double x : ReferenceNumbers(view.dtype, bytes)) {
    ++summary.count;
    summary.nan += std::isnan(x);
    summary.positive_inf += std::isinf(x) && x > 0;
    summary.negative_inf += std::isinf(x) && x < 0;
    summary.zero += x == 0;
    summary.negative += std::isfinite(x) && x < 0;
    if (std::isfinite(x)) finite.push_back(x);
  }
  if (finite.empty()) return summary;
  const auto n = static_cast<long double>(finite.size());
  long double offsets = 0, abs_sum = 0, squares = 0;
  for (const long double x : finite) {
    offsets += x - finite[0];
    abs_sum += std::abs(x);
  }
  for (const long double x : finite) squares += (x - finite[0] - offsets / n) * (x - finite[0] - offsets / n);
  summary.min = static_cast<double>(*std::ranges::min_element(finite));
  summary.max = static_cast<double>(*std::ranges::max_element(finite));
  summary.mean = static_cast<double>(finite[0] + offsets / n);
  summary.abs_mean = static_cast<double>(abs_sum / n);
  summary.deviation = n == 1 ? 0 : static_cast<double>(std::sqrt(squares / (n - 1)));
  return summary;
}

}  // namespace steptape::testing
