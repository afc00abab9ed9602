#include "replayer/trace/assembly.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

#include "core/errors.h"
#include "core/float_mode.h"
#include "core/numbers.h"
#include "core/summary/summary.h"

namespace steptape {
namespace {

using Role = MeshAxis::Role;

struct Block {
  std::vector<int64_t> shape;
  Bytes bytes;
};

Block Concatenate(const std::vector<Block>& pieces, uint32_t dimension) {
  Block whole = {pieces.front().shape, {}};
  whole.shape[dimension] = 0;
  size_t size = 0;
  for (const Block& piece : pieces) {
    whole.shape[dimension] += piece.shape[dimension];
    size += piece.bytes.size();
  }
  if (size == 0) return whole;
  whole.bytes.reserve(size);
  const int64_t rows =
      std::accumulate(whole.shape.begin(), whole.shape.begin() + dimension, int64_t{1}, std::multiplies());
  for (int64_t row = 0; row < rows; ++row) {
    for (const Block& piece : pieces) {
      const int64_t width = std::ssize(piece.bytes) / rows;
      whole.bytes.insert(whole.bytes.end(), piece.bytes.begin() + row * width, piece.bytes.begin() + (row + 1) * width);
    }
  }
  return whole;
}

double ReduceFloats(Reduction reduction, double a, double b) {
  if (reduction == Reduction::kProduct) return a * b;
  if (reduction != Reduction::kMin && reduction != Reduction::kMax) return a + b;
  return std::isnan(b) || (reduction == Reduction::kMin ? b < a : b > a) ? b : a;
}

// `sign` is the sign bit, or 0 for an unsigned type.
uint64_t ReduceWords(Reduction reduction, uint64_t a, uint64_t b, uint64_t sign) {
  switch (reduction) {
    case Reduction::kMin:
      return (a ^ sign) < (b ^ sign) ? a : b;
    case Reduction::kMax:
      return (a ^ sign) > (b ^ sign) ? a : b;
    case Reduction::kProduct:
      return a * b;
    case Reduction::kAnd:
      return a & b;
    case Reduction::kOr:
      return a | b;
    case Reduction::kXor:
      return a ^ b;
    default:
      return a + b;
  }
}

// Takes operands one at a time, so that it holds no more than two.
class Reducer {
 public:
  Reducer(DType dtype, Reduction reduction) : dtype_(dtype), reduction_(reduction) {}

  bool IsDefined() const {
    if (IsComplex(dtype_)) return reduction_ <= Reduction::kMean;
    return IsFloating(dtype_) ? reduction_ <= Reduction::kProduct : reduction_ != Reduction::kMean;
  }

  void Add(Bytes operand) {
    if (IsFloating(dtype_)) {
      std::vector<double> numbers(NumbersInBytes(dtype_, operand.size()));
      ToDoubles(NumberType(dtype_), operand.data(), numbers.size(), numbers.data());
      for (size_t i = 0; count_ > 0 && i < numbers.size(); ++i)
        numbers[i] = ReduceFloats(reduction_, floats_[i], numbers[i]);
      floats_ = std::move(numbers);
    } else {
      const size_t width = ElementSize(dtype_);
      const uint64_t sign = IsUnsigned(dtype_) ? 0 : uint64_t{1} << (8 * width - 1);
      for (size_t at = 0; count_ > 0 && at < operand.size(); at += width) {
        uint64_t a = 0, b = 0;
        std::memcpy(&a, &bytes_[at], width);
        std::memcpy(&b, &operand[at], width);
        a = ReduceWords(reduction_, a, b, sign);
        if (dtype_ == DType::kBool) a = a != 0 ? 1 : 0;
        std::memcpy(&operand[at], &a, width);
      }
      bytes_ = std::move(operand);
    }
    ++count_;
  }

  Bytes Finish() && {
    if (reduction_ == Reduction::kMean) {
      for (double& number : floats_) number /= count_;
    }
    if (IsFloating(dtype_)) FromDoubles(floats_, dtype_, bytes_);
    return std::move(bytes_);
  }

 private:
  DType dtype_;
  Reduction reduction_;
  uint32_t count_ = 0;
  std::vector<double> floats_;
  Bytes bytes_;
};

struct Assembly {
  const Placement& placement;
  DType dtype;
  Span<int64_t> whole_shape;
  const std::function<Result<Bytes>(uint32_t)>& read;

  // What the `count` ranks from index `first` on hold together. They differ only from this axis on.
  Result<Block> Of(size_t axis_number, uint32_t first, uint32_t count) const {
    if (axis_number == placement.axes().size()) {
      STEPTAPE_ASSIGN(Box box, placement.BoxAt(first, whole_shape));
      STEPTAPE_ASSIGN(Bytes bytes, read(first));
      return Block{std::move(box.shape), std::move(bytes)};
    }
    const MeshAxis& axis = placement.axes()[axis_number];
    const auto piece = [&](uint32_t i) {
      return Of(axis_number + 1, first + i * (count / axis.size), count / axis.size);
    };
    Result<Block> block = piece(0);
    if (axis.role == Role::kBroadcast || axis.size == 1) {
      for (uint32_t i = 1; i < axis.size && !block.ok(); ++i) {
        if (Result<Block> replica = piece(i); replica.ok()) return replica;
      }
      return block;
    }
    STEPTAPE_TRY(block);
    if (axis.role == Role::kSplit || axis.role == Role::kFlat) {
      std::vector<Block> pieces;
      pieces.push_back(*std::move(block));
      for (uint32_t i = 1; i < axis.size; ++i) {
        STEPTAPE_ASSIGN(pieces.emplace_back(), piece(i));
      }
      return Concatenate(pieces, axis.role == Role::kFlat ? whole_shape.size() - 1 : axis.dimension);
    }
    Reducer reducer(dtype, axis.reduction);
    if (!reducer.IsDefined())
      return MakeError(ErrorCode::kNotRecorded, "{} is not defined for {}", Format(axis), Name(dtype));
    reducer.Add(std::move(block->bytes));
    for (uint32_t i = 1; i < axis.size; ++i) {
      STEPTAPE_ASSIGN(Block operand, piece(i));
      reducer.Add(std::move(operand.bytes));
    }
    return Block{std::move(block->shape), std::move(reducer).Finish()};
  }
};

}  // namespace

Result<Bytes> Assemble(const Placement& placement, DType dtype, Span<int64_t> whole_shape,
                       const std::function<Result<Bytes>(uint32_t)>& read) {
  const DefaultFloatMode float_mode;
  STEPTAPE_ASSIGN(Block whole, Assembly{placement, dtype, whole_shape, read}.Of(0, 0, placement.ranks().size()));
  return std::move(whole.bytes);
}

}  // namespace steptape
