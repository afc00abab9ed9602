#include "replayer/analysis/measuring/closeness.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <limits>

#include "core/magnitude.h"
#include "replayer/trace/number_stream.h"

namespace steptape {
namespace {

struct Bounds {
  double rtol, atol;
};

// Those of torch.testing.assert_close. For fp8 and fp4, one unit in the last place.
Bounds DefaultsFor(DType dtype) {
  switch (NumberType(dtype)) {
    case DType::kFloat16:
      return {1e-3, 1e-5};
    case DType::kBFloat16:
      return {1.6e-2, 1e-5};
    case DType::kFloat32:
      return {1.3e-6, 1e-5};
    case DType::kFloat64:
      return {1e-7, 1e-7};
    case DType::kFloat8E4M3Fn:
      return {0x1p-3, 0x1p-9};
    case DType::kFloat8E5M2:
      return {0x1p-2, 0x1p-16};
    case DType::kFloat8E4M3FnUz:
      return {0x1p-3, 0x1p-10};
    case DType::kFloat8E5M2FnUz:
      return {0x1p-2, 0x1p-17};
    case DType::kFloat8E8M0Fnu:
      return {1, 0};
    case DType::kFloat4E2M1Fn:
    case DType::kFloat4E2M1FnX2:
      return {0x1p-1, 0x1p-1};
    default:
      return {0, 0};
  }
}

bool IsInteger(const Tensor& tensor) { return DefaultsFor(tensor.row().dtype).rtol == 0; }

// Integers are indices and counts, so they must be equal.
Bounds BoundsFor(const Tensor& a, const Tensor& b, const Tolerance& tolerance) {
  if (IsInteger(a) && IsInteger(b)) return {0, 0};
  const Bounds ours = DefaultsFor(a.row().dtype), theirs = DefaultsFor(b.row().dtype);
  return {tolerance.rtol.value_or(std::max(ours.rtol, theirs.rtol)),
          tolerance.atol.value_or(std::max(ours.atol, theirs.atol))};
}

// The cosine between two runs of finite numbers. Each run is scaled by a power of two that follows its largest number,
// so that no sum overflows or vanishes. `long double` would do that too, but differs between processors.
class Angle {
 public:
  void Add(double x, double y) {
    x = Scaled(x, a_);
    y = Scaled(y, b_);
    dot_ += x * y;
    a_.squares += x * x;
    b_.squares += y * y;
  }

  double cosine() const {
    const double norms = std::sqrt(a_.squares * b_.squares);
    return norms > 0 ? std::clamp(dot_ / norms, -1.0, 1.0) : a_.squares == b_.squares ? 1 : 0;
  }

 private:
  struct Run {
    double scale = 0x1p1000;
    double squares = 0;
  };

  double Scaled(double number, Run& run) {
    if (std::abs(number) * run.scale >= 4) {
      const double scale = std::ldexp(2.0, -std::ilogb(number)), factor = scale / run.scale;
      dot_ *= factor;
      run = {scale, run.squares * factor * factor};
    }
    return number * run.scale;
  }

  Run a_, b_;
  double dot_ = 0;
};

// A Euclidean norm, kept in units of its largest number so that no square overflows or vanishes.
class Norm {
 public:
  void Add(double number) {
    const double size = std::abs(number);
    if (size > unit_) {
      squares_ = squares_ * (unit_ / size) * (unit_ / size) + 1;
      unit_ = size;
    } else if (size > 0) {
      squares_ += (size / unit_) * (size / unit_);
    }
  }

  double Over(const Norm& other) const {
    return unit_ == 0         ? 0
           : other.unit_ == 0 ? std::numeric_limits<double>::infinity()
                              : unit_ / other.unit_ * std::sqrt(squares_ / other.squares_);
  }

 private:
  double unit_ = 0, squares_ = 0;
};

}  // namespace

Result<Closeness> MeasureCloseness(const Tensor& a, const Tensor& b, const Tolerance& tolerance) {
  for (const Tensor* tensor : {&a, &b}) {
    if (!tensor->has_values()) return tensor->ReadValues().error();
  }
  const auto [rtol, atol] = BoundsFor(a, b, tolerance);
  Closeness result = {.count = a.row().summary.count, .rtol = rtol, .atol = atol};
  Angle angle;
  Norm a_norm, b_norm, difference;
  uint64_t non_finite_mismatches = 0;
  NumberStream a_numbers(a), b_numbers(b);
  for (uint64_t done = 0; done < result.count;) {
    STEPTAPE_ASSIGN(const std::span<const double> xs, a_numbers.Next());
    STEPTAPE_ASSIGN(const std::span<const double> ys, b_numbers.Next());
    if (xs.empty() || xs.size() != ys.size()) return Error{ErrorCode::kDamaged, "their values differ in number"};
    for (size_t i = 0; i < xs.size(); ++i) {
      const double x = xs[i], y = ys[i], error = std::abs(y - x);
      if (!std::isfinite(x) || !std::isfinite(y)) {
        non_finite_mismatches += x == y || (std::isnan(x) && std::isnan(y)) ? 0 : 1;
        continue;
      }
      result.mismatches += error > atol + rtol * std::abs(x) ? 1 : 0;
      result.max_abs_error = std::max(result.max_abs_error, error);
      if (error > 0) result.max_rel_error = std::max(result.max_rel_error, error / std::abs(x));
      angle.Add(x, y);
      a_norm.Add(x);
      b_norm.Add(y);
      difference.Add(std::min(error, DBL_MAX));
    }
    done += xs.size();
  }
  result.cosine = angle.cosine();
  result.mismatches += non_finite_mismatches;
  result.relative_error = non_finite_mismatches > 0 ? std::numeric_limits<double>::infinity()
                                                    : std::min(difference.Over(a_norm), difference.Over(b_norm));
  return result;
}

bool MayBeEqual(const Tensor& a, const Tensor& b) {
  const Summary &x = a.row().summary, &y = b.row().summary;
  if (x.unknown == 0 && y.unknown == 0) return false;
  const auto both_have = [&](Summary::Unknown what) { return !x.lacks(what) && !y.lacks(what); };
  const bool same_source = x.unknown != 0 && y.unknown != 0;
  // The lowest bit says which kind of checksum it is.
  const bool both_have_checksums =
      same_source && both_have(Summary::kChecksum) && x.fingerprint % 2 == y.fingerprint % 2;
  if (both_have(Summary::kNonFiniteCounts) && (x.nan != y.nan || x.inf() != y.inf())) return false;
  if (same_source && both_have(Summary::kSignCounts) && (x.zero != y.zero || x.negative != y.negative)) return false;
  if (both_have_checksums || a.row().dtype != b.row().dtype || !std::ranges::equal(a.shape(), b.shape())) return false;
  // They are printed with six digits, and a device may have summed them in a narrow dtype.
  const auto apart = [](double ours, double theirs, double error) {
    return std::abs(ours - theirs) > error * std::max(std::abs(ours), std::abs(theirs));
  };
  return x.all_finite() == y.all_finite() && !apart(x.min, y.min, same_source ? 0 : 1e-5) &&
         !apart(x.max, y.max, same_source ? 0 : 1e-5) && !apart(x.l2(), y.l2(), same_source ? 0 : 1e-2) &&
         !(same_source && apart(x.mean, y.mean, 0));
}

bool ProvenApart(const Tensor& a, const Tensor& b, const Tolerance& tolerance) {
  constexpr double kErrorOfMeans = 2e-6;
  const Summary &x = a.row().summary, &y = b.row().summary;
  if (IsInteger(a) && a.row().dtype == b.row().dtype) return true;
  if (x.all_finite() != y.all_finite()) return true;
  const bool counted = !x.lacks(Summary::kNonFiniteCounts) && !y.lacks(Summary::kNonFiniteCounts);
  if (counted && (x.nan != y.nan || x.positive_inf != y.positive_inf || x.negative_inf != y.negative_inf)) return true;
  const auto [rtol, atol] = BoundsFor(a, b, tolerance);
  const double for_extremes = atol + rtol * AbsMax(x);
  const double for_means = atol + rtol * x.abs_mean + kErrorOfMeans * std::max(x.abs_mean, y.abs_mean);
  return std::abs(x.max - y.max) > for_extremes || std::abs(x.min - y.min) > for_extremes ||
         std::abs(x.mean - y.mean) > for_means || std::abs(x.abs_mean - y.abs_mean) > for_means;
}

}  // namespace steptape
