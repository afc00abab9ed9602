#include "replayer/overview/matrix.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"

namespace steptape {
namespace {

using Element = ElementReader::Element;
using Complex = ElementReader::Complex;
using Packed = ElementReader::Packed;

Complex AsComplex(const Element& element) {
  if (const auto* number = std::get_if<double>(&element)) return {*number, 0};
  if (const auto* z = std::get_if<Complex>(&element)) return *z;
  if (const auto* both = std::get_if<Packed>(&element)) return {both->first, both->second};
  if (const auto* flag = std::get_if<bool>(&element)) return {*flag ? 1.0 : 0.0, 0};
  const auto* integer = std::get_if<int64_t>(&element);
  return {integer != nullptr ? static_cast<double>(*integer) : static_cast<double>(std::get<uint64_t>(element)), 0};
}

double AsNumber(const Element& element) {
  if (const auto* both = std::get_if<Packed>(&element))
    return std::abs(both->second) > std::abs(both->first) ? both->second : both->first;
  const auto [real, imaginary] = AsComplex(element);
  if (!std::holds_alternative<Complex>(element)) return real;
  return std::isnan(real) || std::isnan(imaginary) ? Summary::kNothing : std::hypot(real, imaginary);
}

// An infinity that stays as it is has not changed. Integers are subtracted before they are rounded.
Element Difference(const Element& now, const Element& before) {
  const auto exact = [](const Element& element) -> std::optional<__int128> {
    if (const auto* integer = std::get_if<int64_t>(&element)) return *integer;
    const auto* natural = std::get_if<uint64_t>(&element);
    return natural != nullptr ? std::optional<__int128>(*natural) : std::nullopt;
  };
  if (const auto a = exact(now), b = exact(before); a && b) return static_cast<double>(*a - *b);
  const auto minus = [](double a, double b) { return a == b ? 0 : a - b; };
  const Complex a = AsComplex(now), b = AsComplex(before);
  if (std::holds_alternative<Packed>(now)) return Packed{a.real - b.real, a.imaginary - b.imaginary};
  if (!std::holds_alternative<Complex>(now) && !std::holds_alternative<Complex>(before)) return minus(a.real, b.real);
  return Complex{minus(a.real, b.real), minus(a.imaginary, b.imaginary)};
}

}  // namespace

Result<Matrix> Matrix::Of(const Tensor& tensor, std::string_view slice, const Tensor* minus) {
  for (const Tensor* each : {&tensor, minus}) {
    if (each != nullptr && !each->has_values()) return each->ReadValues().error();
  }
  if (minus != nullptr && !std::ranges::equal(tensor.shape(), minus->shape())) {
    return Invalid("its shape was {} in step {}, and is {} now", FormatShape(minus->shape()),
                   FormatStep(minus->step().number), FormatShape(tensor.shape()));
  }
  STEPTAPE_ASSIGN(std::vector<Range> ranges, ParseSlice(slice, tensor.shape()));
  if (minus == nullptr) return Matrix(tensor, std::move(ranges));
  STEPTAPE_ASSIGN(Partner now, Partner::Of({*minus, slice}, {tensor, ""}));
  return Matrix(*minus, std::move(ranges)).DifferenceTo(std::move(now));
}

Matrix Matrix::Beside(Partner partner) const {
  Matrix beside = *this;
  beside.partner_.emplace(std::move(partner));
  return beside;
}

Matrix Matrix::DifferenceTo(Partner partner) const {
  Matrix difference = Beside(std::move(partner));
  difference.subtracts_ = true;
  return difference;
}

Matrix::Matrix(const Tensor& tensor, std::vector<Range> ranges)
    : shape_(tensor.shape()), ranges_(std::move(ranges)), reader_(tensor) {
  for (size_t axis = 0; axis < ranges_.size(); ++axis) {
    if (ranges_[axis].single) continue;
    rows_ *= std::exchange(columns_, ranges_[axis].count);
    column_axis_ = axis;
  }
  if (rows_ * columns_ == 0) rows_ = columns_ = 0;
}

std::vector<int64_t> Matrix::IndexOf(uint64_t row, uint64_t column) const {
  std::vector<int64_t> index(ranges_.size());
  uint64_t rest = row * columns_ + column;
  for (size_t axis = ranges_.size(); axis-- > 0; rest /= ranges_[axis].count)
    index[axis] = ranges_[axis].first + static_cast<int64_t>(rest % ranges_[axis].count) * ranges_[axis].stride;
  return index;
}

uint64_t Matrix::OffsetOf(uint64_t row, uint64_t column) const {
  uint64_t offset = 0;
  for (size_t axis = 0; const int64_t index : IndexOf(row, column)) offset = offset * shape_[axis++] + index;
  return offset;
}

Result<Element> Matrix::ReadAt(uint64_t offset, uint64_t position) {
  if (!partner_) return reader_.Read(offset);
  if (!subtracts_) return partner_->Read(offset, position);
  STEPTAPE_ASSIGN(const Element element, partner_->Read(offset, position));
  STEPTAPE_ASSIGN(const Element before, reader_.Read(offset));
  return Difference(element, before);
}

Result<Element> Matrix::Read(uint64_t row, uint64_t column) {
  return ReadAt(OffsetOf(row, column), row * columns_ + column);
}

Status Matrix::ForEach(const std::function<void(uint64_t, uint64_t, double)>& visit, const ProgressCallback& progress) {
  constexpr uint64_t kBetweenReports = 1 << 16;
  const uint64_t stride = columns_ > 1 ? OffsetOf(0, 1) - OffsetOf(0, 0) : 0;
  for (uint64_t row = 0, done = 0; row < rows_; ++row) {
    const uint64_t start = OffsetOf(row, 0);
    for (uint64_t column = 0; column < columns_; ++column) {
      if (++done % kBetweenReports == 0 && progress) progress(done, rows_ * columns_);
      STEPTAPE_ASSIGN(const Element element, ReadAt(start + column * stride, row * columns_ + column));
      visit(row, column, AsNumber(element));
    }
  }
  return {};
}

Result<Picture> PictureOf(Matrix& matrix, uint64_t most_rows, uint64_t most_columns, size_t bins,
                          const ProgressCallback& progress) {
  Picture picture;
  if (matrix.rows() == 0) return picture;
  const auto in_pass = [&](uint64_t pass) -> ProgressCallback {
    if (!progress) return {};
    return [&progress, pass](uint64_t done, uint64_t total) { progress(pass * total + done, 2 * total); };
  };
  picture.tile_rows = DivideRoundingUp(matrix.rows(), most_rows);
  picture.tile_columns = DivideRoundingUp(matrix.columns(), most_columns);
  picture.width = DivideRoundingUp(matrix.columns(), picture.tile_columns);
  picture.tiles.resize(picture.width * DivideRoundingUp(matrix.rows(), picture.tile_rows));
  const auto draw = [&](uint64_t row, uint64_t column, double value) {
    double& tile = picture.tiles[row / picture.tile_rows * picture.width + column / picture.tile_columns];
    if (std::isnan(value) || std::abs(value) > std::abs(tile)) tile = value;
    if (std::isfinite(value)) {
      picture.min = std::fmin(picture.min, value);
      picture.max = std::fmax(picture.max, value);
      if (value == 0) ++picture.zeros;
      return;
    }
    ++(std::isnan(value) ? picture.nan : picture.inf);
    if (!picture.first_non_finite) picture.first_non_finite = {row, column};
  };
  STEPTAPE_TRY(matrix.ForEach(draw, in_pass(0)));
  if (std::isnan(picture.min)) return picture;

  // Halves, because the whole range may be too large for a double.
  const double half_range = picture.max / 2 - picture.min / 2;
  picture.histogram.resize(half_range > 0 ? bins : 1);
  const double largest = std::max(-picture.min, picture.max);
  double squares = 0;  // In units of the largest, so that they neither overflow nor vanish.
  const auto count = [&](uint64_t, uint64_t, double value) {
    if (!std::isfinite(value)) return;
    if (value != 0) squares += (value / largest) * (value / largest);
    const double bin = half_range > 0 ? (value / 2 - picture.min / 2) / half_range * static_cast<double>(bins) : 0;
    ++picture.histogram[std::min(static_cast<size_t>(bin), picture.histogram.size() - 1)];
  };
  STEPTAPE_TRY(matrix.ForEach(count, in_pass(1)));
  picture.l2 = std::abs(largest) * std::sqrt(squares);
  return picture;
}

}  // namespace steptape
