#pragma once

#include <cstdint>

namespace steptape {

// SplitMix64. Unlike the standard distributions, it gives the same numbers with every compiler and library.
class Random {
 public:
  explicit constexpr Random(uint64_t seed) : state_(seed) {}

  // An independent stream, which depends on this one's state and on `key` alone.
  constexpr Random For(uint64_t key) const { return Random(Random(Random(state_).Next() ^ key).Next()); }

  constexpr uint64_t Next() {
    uint64_t bits = state_ += 0x9E3779B97F4A7C15;
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
    return bits ^ bits >> 31;
  }
  // From 0 up to, but without, 1.
  constexpr double Fraction() { return static_cast<double>(Next() >> 11) * 0x1p-53; }

 private:
  uint64_t state_;
};

}  // namespace steptape
