#include "device.h"

#include <algorithm>
#include <cmath>
#include <limits>

uint16_t ToFloat16(float value) {
  const uint16_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::abs(value);
  if (std::isnan(value)) return 0x7E00;
  if (magnitude >= 65520) return sign | 0x7C00;  // Halfway from the largest float16, 65504, to the next power of two.
  const int exponent = magnitude < 0x1p-14F ? -14 : std::ilogb(magnitude);
  const auto mantissa = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return sign | (((exponent + 14) << 10) + mantissa);
}

float FromFloat16(uint16_t bits) {
  const int exponent = bits >> 10 & 0x1F, mantissa = bits & 0x3FF;
  const float special =
      mantissa == 0 ? std::numeric_limits<float>::infinity() : std::numeric_limits<float>::quiet_NaN();
  const auto significand = static_cast<float>(exponent == 0 ? mantissa : mantissa + 1024);
  const float magnitude = exponent == 31 ? special : std::ldexp(significand, std::max(exponent, 1) - 25);
  return (bits & 0x8000) != 0 ? -magnitude : magnitude;
}

Matrix MakeMatrix(std::string name, int64_t rows, int64_t columns, const Formula& formula) {
  Matrix matrix = {std::move(name), {rows, columns}, {}};
  for (int64_t i = 0; i < rows * columns; ++i) matrix.bits.push_back(ToFloat16(formula(i / columns, i % columns)));
  return matrix;
}

Matrix Stream::Run(steptape::OpRecord op, int64_t rows, int64_t columns, const Formula& formula) {
  bool overflowed = false;
  Matrix result = MakeMatrix(std::string(op.name), rows, columns, [&](int64_t row, int64_t column) {
    const float value = formula(row, column);
    overflowed |= std::isfinite(value) && std::isinf(FromFloat16(ToFloat16(value)));
    return value;
  });
  const std::array outputs = {result.view()};
  op.outputs = outputs;
  op.stream = id_;
  op.task = next_task_++;
  recorder_.Op(op);
  // Like a real device, the report says nothing but the stream and the task.
  if (overflowed) recorder_.Overflow(op.stream, op.task);
  return result;
}
