#pragma once

#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "steptape/dtype.h"

namespace steptape {

// A read-only std::span that also binds to a braced list. The list lives until the end of the statement, so use that
// form only in the arguments of a call.
template <typename T>
class Span : public std::span<const T> {
 public:
  using std::span<const T>::span;
  constexpr Span() = default;
  constexpr Span(std::span<const T> items) : std::span<const T>(items) {}
  constexpr Span(std::initializer_list<T> items) : std::span<const T>(items.begin(), items.size()) {}
};

inline constexpr size_t kMaxDimensions = 64;

// A tensor in host memory. It owns nothing, and Steptape reads it only during the call that it is passed to.
struct TensorView {
  const void* data = nullptr;  // The element at index 0, ..., 0. It need not be aligned.
  DType dtype = DType::kUnknown;
  Span<int64_t> shape = {};    // Empty for a scalar.
  Span<int64_t> strides = {};  // In elements, and may be zero or negative. Empty means row-major.
  // When not empty, the reason why this tensor cannot be read, such as "sparse". It then reads as not recorded.
  std::string_view skipped = {};
  // It lies on a device, so only its dtype and shape are given now. See Recorder::Supply.
  bool deferred = false;
  // For one rank's part of a larger tensor: how that is spread, as in "sbp=S(0) ranks=0-3". See docs/ranks.md.
  std::string_view placement = {};
  Span<int64_t> whole_shape = {};  // It may be left out unless the placement splits.
};

template <typename T>
constexpr TensorView ViewOf(const T* data, Span<int64_t> shape, Span<int64_t> strides = {}) {
  return {.data = data, .dtype = DTypeOf<T>(), .shape = shape, .strides = strides};
}

}  // namespace steptape
