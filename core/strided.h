#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>

#include "steptape/result.h"
#include "steptape/tensor_view.h"

namespace steptape {

inline constexpr uint64_t kMaxElements = uint64_t{1} << 48;

// Nothing if a dimension is negative or there are more than kMaxElements.
inline std::optional<uint64_t> ElementCount(Span<int64_t> shape) {
  uint64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    empty |= size == 0;
    if (size < 0 || __builtin_mul_overflow(count, std::max<uint64_t>(size, 1), &count)) return std::nullopt;
  }
  if (count > kMaxElements) return std::nullopt;
  return empty ? 0 : count;
}

// Everything that reads a view requires that it has passed this. Returns its element count.
Result<uint64_t> Validate(const TensorView& view);

// Reads a view of any strides in row-major order.
class RowMajorReader {
 public:
  explicit RowMajorReader(const TensorView& view);

  // The view's own bytes if they already lie in row-major order, else null.
  const uint8_t* contiguous() const {
    return rank_ == 0 || (rank_ == 1 && axes_[0].stride == width_) ? data_ : nullptr;
  }

  // Copies `count` elements, starting at row-major index `first`.
  void Copy(uint64_t first, uint64_t count, uint8_t* out) const;

 private:
  struct Axis {
    uint64_t size;
    int64_t stride;  // In bytes.
  };

  template <size_t kWidth>
  void CopyElements(uint64_t first, uint64_t count, uint8_t* out) const;

  const uint8_t* data_;
  int64_t width_;
  size_t rank_ = 0;
  std::array<Axis, kMaxDimensions> axes_;  // Innermost first, merged wherever the strides allow.
};

// "[4, 128]".
std::string FormatShape(Span<int64_t> shape);

}  // namespace steptape
