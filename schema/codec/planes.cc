// Items pass through in chunks that fit the first-level cache: to codes, to a row for each byte, to planes.
#include "schema/codec/planes.h"

#include <algorithm>
#include <array>
#include <cstring>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "schema/codec/planes.cc"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace steptape::planes::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;
using ByteTag = hn::CappedTag<uint8_t, kGroup>;

constexpr size_t kChunk = 2048;

// Items may lie at any address. These loops are plain enough for the compiler to vectorise for each target.
template <typename T>
T LoadItem(const uint8_t* items, size_t i) {
  T item;
  std::memcpy(&item, items + i * sizeof(T), sizeof(T));
  return item;
}

template <typename T>
void StoreItem(T item, uint8_t* items, size_t i) {
  std::memcpy(items + i * sizeof(T), &item, sizeof(T));
}

template <typename T>
constexpr int kTopBit = 8 * sizeof(T) - 1;

// 0, -1, 1, -2, ... become 0, 1, 2, 3, ...
template <typename T>
T ZigZag(T value) {
  return static_cast<T>(value << 1) ^ static_cast<T>(0 - (value >> kTopBit<T>));
}

template <typename T>
T UnZigZag(T code) {
  return static_cast<T>(code >> 1) ^ static_cast<T>(0 - (code & 1));
}

template <typename T>
void ToCodes(const uint8_t* HWY_RESTRICT items, const uint8_t* HWY_RESTRICT base, size_t count, T* HWY_RESTRICT codes) {
  for (size_t i = 0; base != nullptr && i < count; ++i)
    codes[i] = ZigZag<T>(LoadItem<T>(items, i) - LoadItem<T>(base, i));
  for (size_t i = 0; base == nullptr && i < count; ++i) {
    const T item = LoadItem<T>(items, i);
    codes[i] = static_cast<T>(item << 1) | static_cast<T>(item >> kTopBit<T>);
  }
}

template <typename T>
void FromCodes(const T* HWY_RESTRICT codes, const uint8_t* HWY_RESTRICT base, size_t count,
               uint8_t* HWY_RESTRICT items) {
  for (size_t i = 0; base != nullptr && i < count; ++i)
    StoreItem<T>(UnZigZag(codes[i]) + LoadItem<T>(base, i), items, i);
  for (size_t i = 0; base == nullptr && i < count; ++i) {
    StoreItem<T>(static_cast<T>(codes[i] >> 1) | static_cast<T>(codes[i] << kTopBit<T>), items, i);
  }
}

// Row b, at `rows + b * stride`, gets byte b of each of `count` items.
template <size_t kWidth>
void ToRows(const uint8_t* items, size_t count, uint8_t* rows, size_t stride) {
  const ByteTag d;
  if constexpr (kWidth == 1) {
    std::memcpy(rows, items, count);
  } else if constexpr (kWidth == 8) {
    HWY_ALIGN uint8_t halves[8 * kChunk];
    ToRows<2>(items, 4 * count, halves, 4 * kChunk);
    for (size_t odd = 0; odd < 2; ++odd) ToRows<4>(halves + odd * 4 * kChunk, count, rows + odd * stride, 2 * stride);
  } else {
    for (size_t i = 0; i < count; i += hn::Lanes(d)) {
      hn::Vec<ByteTag> bytes[kWidth];
      if constexpr (kWidth == 2) hn::LoadInterleaved2(d, items + 2 * i, bytes[0], bytes[1]);
      if constexpr (kWidth == 4) hn::LoadInterleaved4(d, items + 4 * i, bytes[0], bytes[1], bytes[2], bytes[3]);
      for (size_t b = 0; b < kWidth; ++b) hn::StoreU(bytes[b], d, rows + b * stride + i);
    }
  }
}

template <size_t kWidth>
void FromRows(const uint8_t* rows, size_t stride, size_t count, uint8_t* items) {
  const ByteTag d;
  if constexpr (kWidth == 1) {
    std::memcpy(items, rows, count);
  } else if constexpr (kWidth == 8) {
    HWY_ALIGN uint8_t halves[8 * kChunk];
    for (size_t odd = 0; odd < 2; ++odd) FromRows<4>(rows + odd * stride, 2 * stride, count, halves + odd * 4 * kChunk);
    FromRows<2>(halves, 4 * kChunk, 4 * count, items);
  } else {
    for (size_t i = 0; i < count; i += hn::Lanes(d)) {
      hn::Vec<ByteTag> bytes[kWidth];
      for (size_t b = 0; b < kWidth; ++b) bytes[b] = hn::LoadU(d, rows + b * stride + i);
      if constexpr (kWidth == 2) hn::StoreInterleaved2(bytes[0], bytes[1], d, items + 2 * i);
      if constexpr (kWidth == 4) hn::StoreInterleaved4(bytes[0], bytes[1], bytes[2], bytes[3], d, items + 4 * i);
    }
  }
}

// Plane k, at `planes + k * stride`, gets bit k of each byte of the row.
void ToBits(const uint8_t* row, size_t count, uint8_t* planes, size_t stride) {
  for (size_t bit = 0; bit < 8; ++bit) {
    uint8_t* plane = planes + bit * stride;
#if HWY_TARGET == HWY_SCALAR
    std::memset(plane, 0, count / 8);
    for (size_t i = 0; i < count; ++i) plane[i / 8] |= (row[i] >> bit & 1) << i % 8;
#else
    const ByteTag d;
    for (size_t i = 0; i < count; i += hn::Lanes(d)) {
      uint8_t bits[kGroup / 8];
      hn::StoreMaskBits(d, hn::TestBit(hn::Load(d, row + i), hn::Set(d, 1 << bit)), bits);
      std::memcpy(plane + i / 8, bits, hn::Lanes(d) / 8);
    }
#endif
  }
}

void FromBits(const uint8_t* planes, size_t stride, size_t count, uint8_t* row) {
  const ByteTag d;
  for (size_t i = 0; i < count; i += hn::Lanes(d)) {
    auto bytes = hn::Zero(d);
    for (size_t bit = 0; bit < 8; ++bit) {
      uint8_t bits[kGroup / 8] = {};
      std::memcpy(bits, planes + bit * stride + i / 8, (hn::Lanes(d) + 7) / 8);
      bits[0] >>= i % 8;  // Only where a vector is one byte.
      bytes = hn::Or(bytes, hn::IfThenElseZero(hn::LoadMaskBits(d, bits), hn::Set(d, 1 << bit)));
    }
    hn::Store(bytes, d, row + i);
  }
}

template <typename T>
void SplitAs(const Coding coding, const uint8_t* items, size_t count, uint8_t* planes) {
  HWY_ALIGN T codes[kChunk];
  HWY_ALIGN uint8_t rows[sizeof(T) * kChunk];
  uint8_t* top = rows + (sizeof(T) - 1) * kChunk;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t size = std::min(kChunk, count - first), at = first * sizeof(T);
    ToCodes(items + at, coding.base == nullptr ? nullptr : coding.base + at, size, codes);
    ToRows<sizeof(T)>(reinterpret_cast<const uint8_t*>(codes), size, rows, kChunk);
    for (size_t i = 0; coding.base == nullptr && i < size; ++i) top[i] = ZigZag<uint8_t>(top[i] - coding.center);
    for (size_t b = 0; b < sizeof(T); ++b) {
      if (b < coding.byte_planes()) {
        std::memcpy(planes + b * count + first, rows + b * kChunk, size);
      } else {
        ToBits(rows + b * kChunk, size, planes + b * count + first / 8, count / 8);
      }
    }
  }
}

template <typename T>
void JoinAs(const Coding coding, const uint8_t* planes, size_t count, uint8_t* items) {
  HWY_ALIGN T codes[kChunk];
  HWY_ALIGN uint8_t rows[sizeof(T) * kChunk];
  uint8_t* top = rows + (sizeof(T) - 1) * kChunk;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t size = std::min(kChunk, count - first), at = first * sizeof(T);
    for (size_t b = 0; b < sizeof(T); ++b) {
      if (b < coding.byte_planes()) {
        std::memcpy(rows + b * kChunk, planes + b * count + first, size);
      } else {
        FromBits(planes + b * count + first / 8, count / 8, size, rows + b * kChunk);
      }
    }
    for (size_t i = 0; coding.base == nullptr && i < size; ++i) top[i] = UnZigZag(top[i]) + coding.center;
    FromRows<sizeof(T)>(rows, kChunk, size, reinterpret_cast<uint8_t*>(codes));
    FromCodes(codes, coding.base == nullptr ? nullptr : coding.base + at, size, items + at);
  }
}

}  // namespace

void SplitItems(const Coding& coding, const uint8_t* items, size_t count, uint8_t* planes) {
  if (coding.width == 1) return SplitAs<uint8_t>(coding, items, count, planes);
  if (coding.width == 2) return SplitAs<uint16_t>(coding, items, count, planes);
  if (coding.width == 4) return SplitAs<uint32_t>(coding, items, count, planes);
  SplitAs<uint64_t>(coding, items, count, planes);
}

void JoinItems(const Coding& coding, const uint8_t* planes, size_t count, uint8_t* items) {
  if (coding.width == 1) return JoinAs<uint8_t>(coding, planes, count, items);
  if (coding.width == 2) return JoinAs<uint16_t>(coding, planes, count, items);
  if (coding.width == 4) return JoinAs<uint32_t>(coding, planes, count, items);
  JoinAs<uint64_t>(coding, planes, count, items);
}

}  // namespace steptape::planes::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace steptape::planes {

HWY_EXPORT(SplitItems);
HWY_EXPORT(JoinItems);

void Split(const Coding& coding, const uint8_t* items, size_t count, uint8_t* planes) {
  HWY_DYNAMIC_DISPATCH(SplitItems)(coding, items, count, planes);
}

void Join(const Coding& coding, const uint8_t* planes, size_t count, uint8_t* items) {
  HWY_DYNAMIC_DISPATCH(JoinItems)(coding, planes, count, items);
}

// The middle of the fullest window of exponents, among the narrowest windows that can hold nearly all of them.
uint8_t ChooseCenter(const uint8_t* items, size_t count, size_t width) {
  constexpr size_t kSamples = 2048, kExponents = 256;
  std::array<uint32_t, kExponents + 1> below = {};
  for (size_t i = 0; i < count; i += count / kSamples | 1) {
    const uint8_t* top = items + (i + 1) * width - 1;
    ++below[static_cast<uint8_t>(*top << 1 | *(width > 1 ? top - 1 : top) >> 7) + 1];
  }
  for (size_t i = 1; i <= kExponents; ++i) below[i] += below[i - 1];
  for (size_t window = 1;; window *= 2) {
    size_t best = 0;
    const auto inside = [&](size_t first) { return below[first + window] - below[first]; };
    for (size_t first = 1; first + window <= kExponents; ++first) best = inside(first) > inside(best) ? first : best;
    if (inside(best) * 10 >= below.back() * 9) return best + window / 2;
  }
}

}  // namespace steptape::planes
#endif
