#include "replayer/analysis/measuring/distance.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/magnitude.h"

namespace steptape {
namespace {

Distance OfOtherShapes() { return {.is_apart = true, .error = std::numeric_limits<double>::infinity()}; }

std::vector<int64_t> Squeezed(const Tensor& tensor) {
  std::vector<int64_t> shape(tensor.shape().begin(), tensor.shape().end());
  std::erase(shape, 1);
  return shape;
}

}  // namespace

double ErrorOfSummaries(const Tensor& a, const Tensor& b) {
  const Summary &x = *a.summary(), &y = *b.summary();
  if (x.count != y.count || x.all_finite() != y.all_finite()) return std::numeric_limits<double>::infinity();
  double error = 0;
  const auto take = [&](double ours, double theirs, double size) {
    if (const double relative = std::abs(ours - theirs) / size; relative > error) error = relative;  // Never a NaN.
  };
  const double largest = std::max(AbsMax(x), AbsMax(y)), typical = std::max(x.abs_mean, y.abs_mean);
  take(x.min, y.min, largest);
  take(x.max, y.max, largest);
  take(x.mean, y.mean, typical);
  take(x.l2(), y.l2(), std::max(x.l2(), y.l2()));
  return error;
}

Distance MeasureDistance(const Tensor& a, const Tensor& b, const std::optional<Tolerance>& tolerance) {
  return std::ranges::equal(a.shape(), b.shape()) ? MeasureSqueezed(a, b, tolerance) : OfOtherShapes();
}

Distance MeasureSqueezed(const Tensor& a, const Tensor& b, const std::optional<Tolerance>& tolerance) {
  if (Squeezed(a) != Squeezed(b) || a.summary()->count != b.summary()->count) return OfOtherShapes();
  const Result<Closeness> measured = MeasureCloseness(a, b, tolerance.value_or(Tolerance{0.0, 0.0}));
  Distance distance = {
      .is_apart = !tolerance || (measured.ok() && measured->mismatches > 0) || ProvenApart(a, b, *tolerance),
      .error = measured.ok() ? measured->relative_error : ErrorOfSummaries(a, b)};
  if (measured.ok()) distance.closeness = *measured;
  if (!measured.ok()) distance.unmeasured = measured.error();
  return distance;
}

}  // namespace steptape
