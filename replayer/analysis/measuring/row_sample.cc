#include "replayer/analysis/measuring/row_sample.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "core/errors.h"
#include "core/random.h"

namespace steptape {
namespace {

constexpr double kFar = std::numeric_limits<double>::infinity();
// Among narrower rows, some other row is always near.
constexpr size_t kNarrowestToSearch = 4;

}  // namespace

void RowSample::BeginCall(std::span<const int64_t> shape, uint64_t rows) {
  if (rows_ == 0) first_call_rows_ = rows;
  rows_ += rows;
  for (const int64_t size : shape) {
    if (size != 1) shapes_ = Random(shapes_).For(size).Next();
  }
  ++shapes_;
}

void RowSample::Keep(uint64_t index, std::span<double> row, DType dtype) {
  kept_.push_back({index, TakeMarks(row, dtype)});
  folded_.resize(folded_.size() + buckets_);
  const std::span<double> folded = std::span(folded_).last(buckets_);
  Random signs(0);
  for (size_t first = 0; first < width_; first += buckets_) {
    const uint64_t bits = signs.Next();
    for (size_t i = 0; i < std::min(buckets_, width_ - first); ++i)
      folded[i] += (bits >> i & 1) != 0 ? row[first + i] : -row[first + i];
  }
}

void RowSample::DropMiddle() {
  const ptrdiff_t extra = std::ssize(kept_) - ptrdiff_t{2 * kRowsAtEachEnd}, head = kRowsAtEachEnd;
  if (extra <= 0) return;
  const auto buckets = static_cast<ptrdiff_t>(buckets_);
  kept_.erase(kept_.begin() + head, kept_.begin() + head + extra);
  folded_.erase(folded_.begin() + head * buckets, folded_.begin() + (head + extra) * buckets);
  folded_.shrink_to_fit();
}

Status RowSample::Add(RowReader& call) {
  const uint64_t first = rows_;
  BeginCall(call.shape(), call.rows());
  for (uint64_t i = 0; i < call.rows(); ++i) {
    if (first + i >= kRowsAtEachEnd && call.rows() - i > kRowsAtEachEnd) i = call.rows() - kRowsAtEachEnd;
    STEPTAPE_ASSIGN(const std::span<double> row, call.Read(i));
    Keep(first + i, row, call.dtype());
  }
  DropMiddle();
  return {};
}

void RowSample::Add(std::span<const int64_t> shape, DType dtype, std::span<const double> values) {
  const uint64_t first = rows_, given = values.size() / width_;
  const uint64_t rows = std::max(given, ElementCount(shape).value_or(0) / width_);
  BeginCall(shape, rows);
  std::vector<double> row;
  for (uint64_t i = 0; i < given; ++i) {
    const std::span<const double> numbers = values.subspan(i * width_, width_);
    row.assign(numbers.begin(), numbers.end());
    Keep(first + (i < given / 2 ? i : rows - given + i), row, dtype);
  }
  DropMiddle();
}

uint64_t RowSample::Digest() const {
  uint64_t digest = width_;
  for (const double number : folded_) digest = Random(digest ^ std::bit_cast<uint64_t>(number)).Next();
  return digest;
}

double RowSample::Error(size_t i, const RowSample& other, size_t j) const {
  return RowError(Folded(i), kept_[i].marks, other.Folded(j), other.kept_[j].marks);
}

double RowSample::ErrorToNearest(size_t i, const RowSample& other, size_t leading_buckets) const {
  const std::span<const double> ours = Folded(i).first(std::min(leading_buckets, buckets_));
  double least = kFar;
  size_t nearest = 0;
  for (size_t j = 0; j < other.kept_.size(); ++j) {
    if (kept_[i].marks.pattern != other.kept_[j].marks.pattern) continue;
    const std::span<const double> theirs = other.Folded(j);
    double squares = 0;
    for (size_t k = 0; k < ours.size(); ++k) squares += (ours[k] - theirs[k]) * (ours[k] - theirs[k]);
    if (squares < least) std::tie(least, nearest) = std::pair(squares, j);
  }
  return least < kFar ? Error(i, other, nearest) : kFar;
}

double RowSample::QuickDistanceTo(const RowSample& other) const {
  constexpr size_t kProbes = 6, kLeadingBuckets = 8;
  if (other.rows_ < rows_) return other.QuickDistanceTo(*this);
  const bool in_order = HasSameRowsAs(other) && (IsShapedLike(other) || width_ < kNarrowestToSearch);
  if (!in_order && width_ < kNarrowestToSearch) return kFar;
  const size_t probes = std::min(kProbes, kept_.size());
  double least = kFar, second = kFar;
  size_t measured = 0;
  for (size_t probe = 0; probe < probes; ++probe) {
    size_t i = probe * kept_.size() / probes;
    const size_t end = (probe + 1) * kept_.size() / probes;
    // A probe leaves the start of its stretch, where every sequence of a batch may have the same token.
    i += probe * 5 % (end - i);
    while (i < end && kept_[i].marks.is_blank()) ++i;
    if (i == end) continue;
    const double error = in_order ? Error(i, other, i) : ErrorToNearest(i, other, kLeadingBuckets);
    second = std::min(second, std::max(least, error));
    least = std::min(least, error);
    ++measured;
  }
  return measured > 2 ? second : least;
}

// They are, unless more than a tenth of the rows have a much better partner elsewhere.
bool RowSample::IsInOrderOf(const RowSample& other) const {
  if (!HasSameRowsAs(other)) return false;
  if (IsShapedLike(other) || width_ < kNarrowestToSearch) return true;
  size_t elsewhere = 0;
  for (size_t i = 0; i < kept_.size(); ++i)
    elsewhere += Error(i, other, i) > 4 * ErrorToNearest(i, other, kBuckets) ? 1 : 0;
  return elsewhere * 10 <= kept_.size();
}

RowErrors RowSample::ErrorsToNearest(const RowSample& other) const {
  RowErrors errors;
  for (size_t i = 0; i < kept_.size(); ++i) {
    if (!kept_[i].marks.is_blank()) errors.Add(ErrorToNearest(i, other, kBuckets), IsOfLaterCall(i));
  }
  return errors;
}

double RowSample::ErrorTo(const RowSample& other) const {
  if (IsInOrderOf(other)) {
    RowErrors errors;
    for (size_t i = 0; i < kept_.size(); ++i) {
      if (kept_[i].marks.is_blank() && other.kept_[i].marks.is_blank()) continue;
      errors.Add(Error(i, other, i), IsOfLaterCall(i) || other.IsOfLaterCall(i));
    }
    return errors.Worse();
  }
  const RowErrors ours = ErrorsToNearest(other), theirs = other.ErrorsToNearest(*this);
  // A row whose partner is not in the other sample has a large error for nothing.
  if (!is_whole() || !other.is_whole()) return std::min(ours.Median(), theirs.Median());
  // Otherwise every row of the smaller should be in the larger.
  if (rows_ == other.rows_) return std::max(ours.Worse(), theirs.Worse());
  return (rows_ < other.rows_ ? ours : theirs).Worse();
}

}  // namespace steptape
