#pragma once

#include <cstddef>
#include <cstdint>

// The filters for numbers. Each turns an item into a code of the same width whose high bits are mostly zero, and stores
// the codes as planes: first a plane for each of the low bytes, then one for each bit of the others. LZ4 finds nothing
// in floats, but it does in a plane of rare bits. docs/format.md has the definitions.
namespace steptape::planes {

// Planes cover whole groups of this many items.
inline constexpr size_t kGroup = 64;

struct Coding {
  size_t width;                   // 1, 2, 4 or 8.
  const uint8_t* base = nullptr;  // If set, the code is the difference from these items.
  uint8_t center = 0;             // Otherwise the top byte is the exponent's difference from this.

  size_t byte_planes() const { return base != nullptr ? 0 : width - 1; }
  size_t bit_planes() const { return 8 * (width - byte_planes()); }
};

// The center that leaves the fewest planes in use, judging by a sample of the items.
uint8_t ChooseCenter(const uint8_t* items, size_t count, size_t width);

// `count` is a multiple of kGroup. The planes take as many bytes as the items.
void Split(const Coding& coding, const uint8_t* items, size_t count, uint8_t* planes);
void Join(const Coding& coding, const uint8_t* planes, size_t count, uint8_t* items);

}  // namespace steptape::planes
