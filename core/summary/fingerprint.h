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

constexpr std::array<uint32_t, kGroupWords> WordKeysFrom(size_t first) {
  std::array<uint32_t, kGroupWords> keys{};
  for (size_t i = 0; i < kGroupWords; ++i) keys[i] = static_cast<uint32_t>(SplitMix(2 * (first + i)) >> 32) | 1;
  return keys;
}

alignas(64) inline constexpr std::array<uint32_t, kGroupWords> kWordKeys = WordKeysFrom(0);
// The same, one place on, so that the keys of odd words come from aligned loads too.
alignas(64) inline constexpr std::array<uint32_t, kGroupWords> kNextWordKeys = WordKeysFrom(1);

// For 16-bit multipliers: each key cut into three pieces, lowest first, and the sum of the keys before each place.
inline constexpr int kKeyPieceBits = 11;
alignas(64) inline constexpr auto kKeyPieces = [] {
  std::array<std::array<int16_t, kGroupWords>, 3> pieces{};
  for (size_t i = 0; i < 3 * kGroupWords; ++i) {
    pieces[i % 3][i / 3] =
        static_cast<int16_t>(kWordKeys[i / 3] >> (i % 3 * kKeyPieceBits) & ((1 << kKeyPieceBits) - 1));
  }
  return pieces;
}();
inline constexpr auto kKeySums = [] {
  std::array<uint64_t, kGroupWords + 1> sums{};
  for (size_t i = 0; i < kGroupWords; ++i) sums[i + 1] = sums[i] + kWordKeys[i];
  return sums;
}();

}  // namespace steptape::fingerprint
