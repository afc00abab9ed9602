#include "replayer/analysis/measuring/rows.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/errors.h"
#include "core/median.h"
#include "core/random.h"
#include "core/summary/summary.h"
#include "schema/limits.h"

namespace steptape {

RowMarks TakeMarks(std::span<double> row, DType dtype) {
  constexpr double kLargest = 1e150;  // Its square is finite.
  const double mask = dtype == DType::kFloat16 ? -6e4 : -1e30;
  RowMarks marks;
  double squares = 0;
  for (size_t i = 0; i < row.size(); ++i) {
    const double x = row[i];
    if (x > mask && x < kLargest) {
      squares += x * x;
      continue;
    }
    const bool is_mask = x <= mask;
    marks.pattern += Random(3 * i + (is_mask ? 0 : std::isnan(x) ? 1 : 2)).Next();
    row[i] = 0;
  }
  marks.norm = std::sqrt(squares);
  return marks;
}

double RowError(std::span<const double> a, const RowMarks& a_marks, std::span<const double> b,
                const RowMarks& b_marks) {
  if (a_marks.pattern != b_marks.pattern) return std::numeric_limits<double>::infinity();
  double squares = 0;
  for (size_t i = 0; i < a.size(); ++i) squares += (a[i] - b[i]) * (a[i] - b[i]);
  const double norm = std::max(a_marks.norm, b_marks.norm);
  return norm > 0 ? std::sqrt(squares) / norm : 0;
}

double RowErrors::Worse() const {
  return std::max(first_.empty() ? 0 : MedianOf(first_), later_.empty() ? 0 : MedianOf(later_));
}

double RowErrors::Median() const {
  std::vector<double> all = first_;
  all.insert(all.end(), later_.begin(), later_.end());
  return all.empty() ? 0 : MedianOf(all);
}

RowReader::RowReader(const Tensor& tensor, bool channels_last)
    : tensor_(tensor), shape_(tensor.shape().begin(), tensor.shape().end()) {
  const uint64_t per_element = NumbersPerElement(dtype());
  if (channels_last && shape_.size() == 4 && per_element == 1) {
    pixels_ = shape_[2] * shape_[3];
    std::rotate(shape_.begin() + 1, shape_.begin() + 2, shape_.end());
  }
  width_ = (shape_.empty() ? 1 : shape_.back()) * per_element;
  rows_ = width_ > 0 ? tensor.row().summary.count / width_ : 0;
}

Status RowReader::Fill(uint64_t first, std::span<double> out) {
  const DType type = NumberType(dtype());
  const uint64_t per_block = NumbersInBytes(type, kValueBlockBytes);
  while (!out.empty()) {
    const uint64_t index = first / per_block, offset = first % per_block;
    if (block_index_ != index) {
      STEPTAPE_ASSIGN(block_, tensor_.ReadBlock(index));
      block_index_ = index;
    }
    const uint64_t held = NumbersInBytes(type, block_.size());
    if (held <= offset) return MakeError(ErrorCode::kDamaged, "{} has fewer values than its shape", tensor_.name());
    const size_t count = std::min<uint64_t>(out.size(), held - offset);
    ToDoubles(type, block_.data() + BytesForNumbers(type, offset), count, out.data());
    out = out.subspan(count);
    first += count;
  }
  return {};
}

Result<std::span<double>> RowReader::Read(uint64_t row) {
  row_.resize(width_);
  if (pixels_ == 0) {
    STEPTAPE_TRY(Fill(row * width_, row_));
    return std::span(row_);
  }
  if (const uint64_t index = row / pixels_; image_index_ != index) {
    image_.resize(pixels_ * width_);
    STEPTAPE_TRY(Fill(index * image_.size(), image_));
    image_index_ = index;
  }
  for (size_t channel = 0; channel < width_; ++channel) row_[channel] = image_[channel * pixels_ + row % pixels_];
  return std::span(row_);
}

Status MeasureRows(RowReader& a, RowReader& b, bool of_later_call, RowErrors& errors) {
  for (uint64_t row = 0; row < a.rows(); ++row) {
    STEPTAPE_ASSIGN(const std::span<double> x, a.Read(row));
    STEPTAPE_ASSIGN(const std::span<double> y, b.Read(row));
    const RowMarks ours = TakeMarks(x, a.dtype()), theirs = TakeMarks(y, b.dtype());
    if (!ours.is_blank() || !theirs.is_blank()) errors.Add(RowError(x, ours, y, theirs), of_later_call);
  }
  return {};
}

}  // namespace steptape
