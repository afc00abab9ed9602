#pragma once

#include <span>
#include <vector>

#include "replayer/analysis/measuring/rows.h"

namespace steptape {

// The first and last rows of a layer, over all its calls, in bounded memory. A wide row is folded into a few buckets
// with fixed random signs, which keeps the distance between two rows to about an eighth.
class RowSample {
 public:
  static constexpr size_t kRowsAtEachEnd = 128;
  static constexpr size_t kBuckets = 32;

  explicit RowSample(size_t width) : width_(width), buckets_(std::min(width, kBuckets)) {}

  // Takes a call's values.
  Status Add(RowReader& call);
  // The same from memory. Where `values` has fewer rows than `shape`, they are the first and the last, half each.
  void Add(std::span<const int64_t> shape, DType dtype, std::span<const double> values);

  size_t width() const { return width_; }
  // Of all calls, whether they are in the sample or not.
  uint64_t rows() const { return rows_; }
  // Whether the calls of both have the same shapes, so that their rows are in the same order.
  bool IsShapedLike(const RowSample& other) const { return shapes_ == other.shapes_ && width_ == other.width_; }

  // A hash of its numbers.
  uint64_t Digest() const;

  // These two take a sample of the same width. This one looks at a few rows, and says how close the closer of them are.
  double QuickDistanceTo(const RowSample& other) const;
  // The median of the rows' errors. Rows that are not in the same order are held against their nearest.
  double ErrorTo(const RowSample& other) const;

 private:
  struct Row {
    uint64_t index;
    RowMarks marks;
  };

  void BeginCall(std::span<const int64_t> shape, uint64_t rows);
  void Keep(uint64_t index, std::span<double> row, DType dtype);
  void DropMiddle();
  std::span<const double> Folded(size_t i) const { return std::span(folded_).subspan(i * buckets_, buckets_); }
  bool is_whole() const { return kept_.size() == rows_; }
  bool IsOfLaterCall(size_t i) const { return kept_[i].index >= first_call_rows_; }
  bool HasSameRowsAs(const RowSample& other) const {
    return rows_ == other.rows_ && kept_.size() == other.kept_.size();
  }
  double Error(size_t i, const RowSample& other, size_t j) const;
  double ErrorToNearest(size_t i, const RowSample& other, size_t leading_buckets) const;
  bool IsInOrderOf(const RowSample& other) const;
  RowErrors ErrorsToNearest(const RowSample& other) const;

  size_t width_, buckets_;
  uint64_t rows_ = 0, first_call_rows_ = 0;
  uint64_t shapes_ = 0;  // A hash.
  std::vector<Row> kept_;
  std::vector<double> folded_;
};

}  // namespace steptape
