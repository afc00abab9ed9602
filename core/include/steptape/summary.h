#pragma once

#include <cstdint>
#include <limits>

#include "steptape/api.h"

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

  // Statistics that another tool took say less. A number from `min` to `deviation` that they lack is NaN, and
  // `unknown` has a bit for each other thing that they lack.
  enum Unknown : uint8_t {
    kNonFiniteCounts = 1,  // These are 1 for "some". Beside a NaN, an Inf may go unseen.
    kSignCounts = 2,       // `zero` and `negative` are 0.
    kFingerprint = 4,      // It is a hash of those statistics instead, to compare with others of its kind,
    kChecksum = 8,         // and no checksum of the values was among them, so that equal hashes prove nothing.
  };
  uint8_t unknown = 0;
  float stated_l2 = std::numeric_limits<float>::quiet_NaN();  // Stands in for an unknown mean or deviation.

  bool lacks(Unknown what) const { return (unknown & what) != 0; }
  uint64_t inf() const { return positive_inf + negative_inf; }
  uint64_t finite() const { return count - nan - inf(); }
  uint64_t positive() const { return finite() - zero - negative; }
  bool all_finite() const { return finite() == count; }
  // The Euclidean norm of the finite numbers.
  STEPTAPE_API double l2() const;

  static constexpr double kNothing = std::numeric_limits<double>::quiet_NaN();
};

}  // namespace steptape
