#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "replayer/trace/step.h"

namespace steptape {

// The indices that are wanted along one dimension.
struct Range {
  int64_t first = 0;
  int64_t count = 0;
  int64_t stride = 1;
  bool single = false;  // Given as one index, so that the dimension is not shown.
};

// Reads "3, 0:10:2, ..., -4:" as NumPy does, but for negative steps. Dimensions that it leaves out are taken whole.
Result<std::vector<Range>> ParseSlice(std::string_view text, Span<int64_t> shape);

// Reads single elements, and only the blocks that hold them.
class ElementReader {
 public:
  struct Complex {
    double real, imaginary;
  };
  struct Packed {
    double first, second;
  };
  using Element = std::variant<bool, int64_t, uint64_t, double, Complex, Packed>;

  explicit ElementReader(const Tensor& tensor) : tensor_(tensor) {}
  // By row-major index.
  Result<Element> Read(uint64_t index);

 private:
  const Tensor& tensor_;
  std::optional<uint64_t> block_index_;
  Bytes block_;
};

}  // namespace steptape
