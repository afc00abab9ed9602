#pragma once

#include "core/bytes.h"

// Groups the bytes of `width`-byte items by position: all first bytes, then all second bytes, and so on. Exponents and
// the high bytes of counts then lie together, where LZ4 finds them. Bytes after the last whole item stay in place.
namespace steptape {

constexpr bool IsShuffleWidth(size_t width) { return width == 2 || width == 4 || width == 8; }

// `out` has room for `in.size()` bytes.
void Shuffle(ByteSpan in, size_t width, uint8_t* out);
void Unshuffle(ByteSpan in, size_t width, uint8_t* out);

}  // namespace steptape
