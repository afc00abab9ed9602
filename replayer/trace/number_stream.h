#pragma once

#include <algorithm>
#include <vector>

#include "core/errors.h"
#include "replayer/trace/step.h"

namespace steptape {

// Reads a tensor's numbers as doubles, a piece at a time.
class NumberStream {
 public:
  static constexpr size_t kPiece = 4096;  // It divides a block's numbers, whatever their width.

  explicit NumberStream(const Tensor& tensor) : tensor_(tensor), type_(NumberType(tensor.row().dtype)) {}

  // Empty at the end.
  Result<std::span<const double>> Next() {
    if (used_ == block_.size() && next_block_ < tensor_.block_count()) {
      STEPTAPE_ASSIGN(block_, tensor_.ReadBlock(next_block_++));
      used_ = 0;
    }
    numbers_.resize(std::min<size_t>(kPiece, NumbersInBytes(type_, block_.size() - used_)));
    ToDoubles(type_, block_.data() + used_, numbers_.size(), numbers_.data());
    used_ += BytesForNumbers(type_, numbers_.size());
    return std::span<const double>(numbers_);
  }

 private:
  const Tensor& tensor_;
  DType type_;
  uint64_t next_block_ = 0;
  Bytes block_;
  size_t used_ = 0;
  std::vector<double> numbers_;
};

template <typename Visit>
Status ForEachNumber(const Tensor& tensor, const Visit& visit) {
  for (NumberStream numbers(tensor);;) {
    STEPTAPE_ASSIGN(const std::span<const double> piece, numbers.Next());
    if (piece.empty()) return {};
    for (const double number : piece) visit(number);
  }
}

}  // namespace steptape
