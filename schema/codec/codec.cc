#include "schema/codec/codec.h"

#include <lz4.h>

#include <algorithm>
#include <cstring>

#include "schema/codec/planes.h"
#include "schema/codec/shuffle.h"
#include "schema/limits.h"

namespace steptape {
namespace {

constexpr uint64_t kLz4BestRatio = 255;

size_t WorthwhileSize(size_t raw_size) { return raw_size - std::min(raw_size, raw_size / 32 + 1); }

// 0 if it does not fit. LZ4 speeds up over bytes that it cannot shrink, so a futile try costs little.
size_t CompressBlock(ByteSpan in, std::span<uint8_t> out) {
  return LZ4_compress_default(reinterpret_cast<const char*>(in.data()), reinterpret_cast<char*>(out.data()),
                              static_cast<int>(in.size()), static_cast<int>(out.size()));
}

bool DecompressBlock(ByteSpan in, std::span<uint8_t> out) {
  return LZ4_decompress_safe(reinterpret_cast<const char*>(in.data()), reinterpret_cast<char*>(out.data()),
                             static_cast<int>(in.size()), static_cast<int>(out.size())) == std::ssize(out);
}

// The stored form of planes: the stored size of each as 32 bits, each plane, and the bytes after the last whole group.
// A plane is raw if its stored size is its own.
struct PlaneLayout {
  PlaneLayout(const Packing& packing, size_t raw_size, ByteSpan base)
      : coding{packing.width, packing.filter == Filter::kDifference ? base.data() : nullptr, packing.center},
        items(raw_size / packing.width / planes::kGroup * planes::kGroup),
        bytes(items * packing.width),
        count(coding.byte_planes() + coding.bit_planes()) {}

  size_t SizeOf(size_t plane) const { return plane < coding.byte_planes() ? items : items / 8; }

  planes::Coding coding;
  size_t items, bytes, count;
};

size_t CompressPlanes(const PlaneLayout& layout, ByteSpan all_planes, ByteSpan tail, std::span<uint8_t> out) {
  size_t used = layout.count * sizeof(uint32_t);
  if (used + tail.size() > out.size()) return 0;
  for (size_t i = 0; i < layout.count; ++i) {
    const ByteSpan plane = all_planes.first(layout.SizeOf(i));
    all_planes = all_planes.subspan(plane.size());
    const size_t room = out.size() - used - tail.size();
    uint32_t size = CompressBlock(plane, out.subspan(used, std::min(room, WorthwhileSize(plane.size()))));
    if (size == 0) {
      if (plane.size() > room) return 0;
      size = std::ranges::copy(plane, out.data() + used).in - plane.begin();
    }
    std::memcpy(out.data() + i * sizeof(size), &size, sizeof(size));
    used += size;
  }
  std::ranges::copy(tail, out.data() + used);
  return used + tail.size();
}

bool DecompressPlanes(const PlaneLayout& layout, ByteSpan stored, std::span<uint8_t> payload) {
  if (layout.items == 0 || stored.size() < layout.count * sizeof(uint32_t)) return false;
  ByteSpan rest = stored.subspan(layout.count * sizeof(uint32_t));
  Bytes all_planes(layout.bytes);
  for (size_t i = 0, at = 0; i < layout.count; at += layout.SizeOf(i++)) {
    uint32_t size = 0;
    std::memcpy(&size, stored.data() + i * sizeof(size), sizeof(size));
    const std::span<uint8_t> plane(all_planes.data() + at, layout.SizeOf(i));
    if (size > rest.size() || (size != plane.size() && !DecompressBlock(rest.first(size), plane))) return false;
    if (size == plane.size()) std::ranges::copy(rest.first(size), plane.begin());
    rest = rest.subspan(size);
  }
  if (rest.size() != payload.size() - layout.bytes) return false;
  planes::Join(layout.coding, all_planes.data(), layout.items, payload.data());
  std::ranges::copy(rest, payload.data() + layout.bytes);
  return true;
}

// A few runs from all over the payload, or all of a small one.
ByteSpan Sample(ByteSpan payload, size_t width, Bytes& buffer) {
  constexpr size_t kRuns = 4, kShortestRun = 256, kLongestRun = 1024;
  const size_t items = payload.size() / width;
  if (items <= 2 * kRuns * kShortestRun) return payload;
  const size_t run = std::clamp(items / 64 / planes::kGroup * planes::kGroup, kShortestRun, kLongestRun) * width;
  buffer.resize(kRuns * run);
  for (size_t i = 0; i < kRuns; ++i) std::memcpy(&buffer[i * run], &payload[i * (items / kRuns) * width], run);
  return buffer;
}

}  // namespace

size_t Packer::Compress(ByteSpan payload, ByteSpan base, const Packing& packing, std::span<uint8_t> out) {
  if (out.empty()) return 0;
  if (packing.filter == Filter::kNone) return CompressBlock(payload, out);
  filtered_.resize(std::max(filtered_.size(), payload.size()));
  if (packing.filter == Filter::kShuffle) {
    Shuffle(payload, packing.width, filtered_.data());
    return CompressBlock({filtered_.data(), payload.size()}, out);
  }
  const PlaneLayout layout(packing, payload.size(), base);
  planes::Split(layout.coding, payload.data(), layout.items, filtered_.data());
  return CompressPlanes(layout, filtered_, payload.subspan(layout.bytes), out);
}

Packing Packer::Choose(ByteSpan payload, const Content& content) {
  const auto width = static_cast<uint8_t>(content.width);
  const Packing plain = {Codec::kLz4Block};
  const Packing shuffled = IsShuffleWidth(width) ? Packing{Codec::kLz4Block, Filter::kShuffle, width} : plain;
  if (content.form == Content::kColumns || payload.size() < planes::kGroup * width) return shuffled;

  const ByteSpan sample = Sample(payload, width, sample_), base = Sample(content.base, width, base_sample_);
  trial_.resize(2 * sample.size());
  Packing best = plain;
  size_t best_size = Compress(sample, base, plain, trial_);
  const auto consider = [&](const Packing& packing, size_t handicap) {
    const size_t size = Compress(sample, base, packing, trial_);
    if (size == 0 || size + handicap >= best_size) return;
    best = packing;
    best_size = size;
  };
  if (content.form == Content::kFloats) {
    const uint8_t center = planes::ChooseCenter(payload.data(), payload.size() / width, width);
    consider({Codec::kLz4Planes, Filter::kExponent, width, center}, 0);
  } else {
    consider(shuffled, 0);
  }
  // A difference makes reading slower and damage wider, so it must clearly pay.
  if (!base.empty()) consider({Codec::kLz4Planes, Filter::kDifference, width}, best_size / 32);
  return best;
}

Packer::Packed Packer::Pack(ByteSpan payload, const Content& content, uint8_t* out) {
  const Packing packing = Choose(payload, content);
  const size_t size = Compress(payload, content.base, packing, {out, WorthwhileSize(payload.size())});
  if (size > 0) return {packing, size};
  std::ranges::copy(payload, out);
  return {{}, payload.size()};
}

Result<Bytes> Unpack(const Packing& packing, Bytes stored, size_t raw_size, ByteSpan base) {
  if (packing.codec > Codec::kLz4Planes || packing.filter > Filter::kDifference) {
    return Error{ErrorCode::kUnsupported, "it is compressed as a newer Steptape does it. Upgrade Steptape"};
  }
  const Error undecodable = {ErrorCode::kDamaged, "it does not decompress"};
  const bool has_planes = packing.filter >= Filter::kExponent;
  const bool has_width = IsShuffleWidth(packing.width) || (has_planes && packing.width == 1);
  if (has_planes != (packing.codec == Codec::kLz4Planes) || has_width != (packing.filter != Filter::kNone) ||
      raw_size > kLz4BestRatio * stored.size() || (has_planes && raw_size > kValueBlockBytes) ||
      (packing.filter == Filter::kDifference && base.size() != raw_size)) {
    return undecodable;
  }
  if (packing.codec != Codec::kNone) {
    Bytes raw(raw_size);
    if (!(has_planes ? DecompressPlanes({packing, raw_size, base}, stored, raw) : DecompressBlock(stored, raw))) {
      return undecodable;
    }
    stored = std::move(raw);
  }
  if (stored.size() != raw_size) return undecodable;
  if (packing.filter != Filter::kShuffle) return stored;
  Bytes payload(raw_size);
  Unshuffle(stored, packing.width, payload.data());
  return payload;
}

}  // namespace steptape
