#pragma once

#include <cstdint>
#include <limits>

#include "steptape/parallel_for.h"
#include "steptape/tensor_view.h"

namespace steptape {

// What is recorded about every tensor. It counts numbers: one per element, or two per complex element.
struct Summary {
  uint64_t count = 0;
  uint64_t nan = 0;
  uint64_t positive_inf = 0;
  uint64_t negative_inf = 0;
  uint64_t zero = 0;
  uint64_t negative = 0;  // Finite and below zero.
  // Over the finite numbers, and NaN if there are none. Extremes are exact, but for integers beyond 2^53. Means are
  // within 1e-6 of abs_mean, and the sample deviation within 1e-5 of itself.
  double min = kNothing;
  double max = kNothing;
  double mean = kNothing;
  double abs_mean = kNothing;
  double deviation = kNothing;
  uint64_t fingerprint = 0;

  uint64_t inf() const { return positive_inf + negative_inf; }
  uint64_t finite() const { return count - nan - inf(); }
  uint64_t positive() const { return finite() - zero - negative; }
  bool all_finite() const { return finite() == count; }
  // The Euclidean norm of the finite numbers.
  double l2() const;

  static constexpr double kNothing = std::numeric_limits<double>::quiet_NaN();
};

inline constexpr double kChangeError = 1e-6;

// How far a tensor's numbers moved from their previous values. It has meaning only if both are wholly finite, and is
// then within a relative kChangeError.
struct Change {
  double abs_mean = 0;
  double abs_max = 0;
};

// Where a view lies within a larger tensor. The fingerprints of a tensor's shards add up to its own.
struct Shard {
  Span<int64_t> global_shape = {};
  Span<int64_t> offset = {};
};

struct SummaryOptions {
  const Shard* shard = nullptr;
  const ParallelFor* parallel_for = nullptr;
  // If set, receives the tensor's bytes in row-major order.
  uint8_t* copy = nullptr;
  // If set, receives the change from what `copy` held before.
  Change* change = nullptr;
};

// Reads a valid view once. The result does not depend on its strides, on the threads used, or on the caller's
// floating-point mode.
Summary Summarize(const TensorView& view, const SummaryOptions& options = {});

// Converts `count` numbers of a real dtype.
void ToDoubles(DType dtype, const uint8_t* numbers, size_t count, double* out);

}  // namespace steptape
