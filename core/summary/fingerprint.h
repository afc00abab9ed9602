#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

// A tensor's fingerprint is the sum, mod 2^64, of word[i] * kWordKeys[i % 1024] * GroupKey(i / 1024) over its words in
// row-major order. An element of up to 32 bits is one word, and a wider one is several. See docs/format.md.
namespace steptape::fingerprint {

inline constexpr size_t kGroupWords = 1024;

// The output of SplitMix64, seeded with 0, at position `index`.
constexpr uint64_t SplitMix(uint64_t index) {
  uint64_t z = (index + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9;
  z = (z ^ (z >> 27)) * 0x94D049BB133111EB;
  return z ^ (z >> 31);
}

constexpr uint64_t GroupKey(uint64_t group) { return SplitMix(2 * group + 1) | 1; }

// One spare entry lets a vector load start at an odd position.
alignas(64) inline constexpr std::array<uint32_t, kGroupWords + 1> kWordKeys = [] {
  std::array<uint32_t, kGroupWords + 1> keys{};
  for (size_t i = 0; i < kGroupWords; ++i) keys[i] = static_cast<uint32_t>(SplitMix(2 * i) >> 32) | 1;
  return keys;
}();

}  // namespace steptape::fingerprint
