#include "schema/codec/shuffle.h"

#include <algorithm>

namespace steptape {
namespace {

// The width is a constant so that the compiler vectorises the loop.
template <size_t kWidth, bool kGroup>
void Transpose(const uint8_t* __restrict in, size_t items, uint8_t* __restrict out) {
#ifndef __clang__
#pragma GCC ivdep
#endif
  for (size_t item = 0; item < items; ++item) {
    for (size_t byte = 0; byte < kWidth; ++byte) {
      const size_t interleaved = item * kWidth + byte, grouped = byte * items + item;
      out[kGroup ? grouped : interleaved] = in[kGroup ? interleaved : grouped];
    }
  }
}

template <bool kGroup>
void TransposeWhole(ByteSpan in, size_t width, uint8_t* out) {
  const size_t items = in.size() / width;
  const auto transpose = width == 2 ? Transpose<2, kGroup> : width == 4 ? Transpose<4, kGroup> : Transpose<8, kGroup>;
  transpose(in.data(), items, out);
  std::ranges::copy(in.subspan(items * width), out + items * width);
}

}  // namespace

void Shuffle(ByteSpan in, size_t width, uint8_t* out) { TransposeWhole<true>(in, width, out); }
void Unshuffle(ByteSpan in, size_t width, uint8_t* out) { TransposeWhole<false>(in, width, out); }

}  // namespace steptape
