#pragma once

#include "replayer/overview/partner.h"
#include "replayer/progress.h"

namespace steptape {

// A slice of a tensor, seen as a matrix: the last dimension that is left gives the columns, and the others the rows.
class Matrix {
 public:
  // With `minus` it holds the differences from that tensor, which must have the same shape. Both must outlive it.
  static Result<Matrix> Of(const Tensor& tensor, std::string_view slice, const Tensor* minus = nullptr);
  // The partner's elements in the places of this matrix's.
  Matrix Beside(Partner partner) const;
  // The partner's elements minus this matrix's.
  Matrix DifferenceTo(Partner partner) const;

  uint64_t rows() const { return rows_; }
  uint64_t columns() const { return columns_; }
  // The element's index along each of the tensor's dimensions.
  std::vector<int64_t> IndexOf(uint64_t row, uint64_t column) const;
  // The dimension of the columns, if any is left.
  std::optional<size_t> column_axis() const { return column_axis_; }

  Result<ElementReader::Element> Read(uint64_t row, uint64_t column);
  // Row by row. A complex number counts as its magnitude, and two packed ones as that which is farther from 0.
  Status ForEach(const std::function<void(uint64_t row, uint64_t column, double value)>& visit,
                 const ProgressCallback& progress);

 private:
  Matrix(const Tensor& tensor, std::vector<Range> ranges);
  uint64_t OffsetOf(uint64_t row, uint64_t column) const;
  Result<ElementReader::Element> ReadAt(uint64_t offset, uint64_t position);

  Span<int64_t> shape_;
  std::vector<Range> ranges_;
  std::optional<size_t> column_axis_;
  uint64_t rows_ = 1;
  uint64_t columns_ = 1;
  ElementReader reader_;
  std::optional<Partner> partner_;
  bool subtracts_ = false;
};

// A matrix at a size that a screen can show.
struct Picture {
  struct Position {
    uint64_t row, column;
  };
  uint64_t tile_rows = 1, tile_columns = 1;  // How many elements one tile stands for.
  uint64_t width = 0;                        // In tiles.
  // Row by row. Each is the most alarming of its elements: NaN, or else the largest in magnitude.
  std::vector<double> tiles;
  uint64_t nan = 0, inf = 0, zeros = 0;
  std::optional<Position> first_non_finite;
  double min = Summary::kNothing, max = Summary::kNothing;
  double l2 = 0;                    // Of the finite numbers.
  std::vector<uint64_t> histogram;  // Of the finite numbers, in equal bins from `min` to `max`.
};
Result<Picture> PictureOf(Matrix& matrix, uint64_t most_rows, uint64_t most_columns, size_t bins,
                          const ProgressCallback& progress = {});

}  // namespace steptape
