#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace steptape {

// Pairs the items of two lists so that no pairs cross and their likenesses add up to the most. That is Needleman and
// Wunsch's method, within a band of `width` diagonals from `lowest` on. A likeness of 0 forbids a pair, and of equal
// choices the earliest wins. `pair` gets the indices of each pair, last first.
template <typename Likeness, typename Pair>
void AlignInOrder(int64_t a_size, int64_t b_size, int64_t lowest, int64_t width, const Likeness& likeness_of,
                  const Pair& pair) {
  enum Move : uint8_t { kBoth, kOnlyA, kOnlyB };
  std::vector<Move> moves(a_size * width, kOnlyA);
  std::vector<int> above(width + 2), row(width + 2);
  for (int64_t i = 0; i < a_size; ++i, std::swap(above, row)) {
    for (int64_t k = 0; k < width; ++k) {
      const int64_t j = i + lowest + k;
      if (j < 0 || j >= b_size) {
        row[k + 1] = 0;
        continue;
      }
      const int likeness = likeness_of(i, j), both = likeness > 0 ? above[k + 1] + likeness : -1;
      row[k + 1] = std::max({both, above[k + 2], row[k]});
      moves[i * width + k] = row[k + 1] == above[k + 2] ? kOnlyA : row[k + 1] == row[k] ? kOnlyB : kBoth;
    }
  }
  for (int64_t i = a_size - 1, j = b_size - 1; i >= 0 && j >= 0;) {
    const int64_t k = j - i - lowest;
    const Move move = k < 0 ? kOnlyA : k >= width ? kOnlyB : moves[i * width + k];
    if (move == kBoth) pair(i, j);
    i -= move != kOnlyB ? 1 : 0;
    j -= move != kOnlyA ? 1 : 0;
  }
}

}  // namespace steptape
