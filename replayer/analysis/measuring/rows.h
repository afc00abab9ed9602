#pragma once

#include <optional>
#include <span>
#include <vector>

#include "replayer/trace/step.h"

// A tensor as rows of its last dimension, such as one for each token, and the relative error between two rows.
namespace steptape {

// What a row has beside its plain numbers. A mask is -Inf, or a number near the lowest of its dtype.
struct RowMarks {
  uint64_t pattern = 0;  // A hash of where its masks, NaNs and +Infs are.
  double norm = 0;       // Of the rest.

  bool is_blank() const { return norm == 0 && pattern == 0; }
};
// Sets the masks, NaNs and +Infs to 0.
RowMarks TakeMarks(std::span<double> row, DType dtype);

// The distance between two rows over the larger norm. It is infinite if their marks lie in other places.
double RowError(std::span<const double> a, const RowMarks& a_marks, std::span<const double> b, const RowMarks& b_marks);

// The errors of a layer's rows. Those of its first call and those of later calls have a median each, so that a long
// prompt cannot outvote the tokens that a cache serves.
class RowErrors {
 public:
  void Add(double error, bool of_later_call) { (of_later_call ? later_ : first_).push_back(error); }
  // The larger of the two medians. 0 without rows.
  double Worse() const;
  // The median of all rows.
  double Median() const;

 private:
  std::vector<double> first_, later_;
};

// Reads a tensor's values a row at a time.
class RowReader {
 public:
  // With `channels_last`, a tensor of four dimensions is taken as NCHW, and read as NHWC.
  RowReader(const Tensor& tensor, bool channels_last);

  const std::vector<int64_t>& shape() const { return shape_; }
  DType dtype() const { return tensor_.row().dtype; }
  size_t width() const { return width_; }
  uint64_t rows() const { return rows_; }
  // The caller may change the numbers, which are valid until the next call.
  Result<std::span<double>> Read(uint64_t row);

 private:
  Status Fill(uint64_t first, std::span<double> out);

  Tensor tensor_;
  std::vector<int64_t> shape_;
  size_t width_ = 1;
  uint64_t rows_ = 0;
  uint64_t pixels_ = 0;  // Of one image, if the channels are moved.
  std::optional<uint64_t> block_index_, image_index_;
  Bytes block_;
  std::vector<double> row_, image_;
};

// Adds the error of each row of two tensors of one shape. Rows that are 0 in both say nothing, and are left out.
Status MeasureRows(RowReader& a, RowReader& b, bool of_later_call, RowErrors& errors);

}  // namespace steptape
