#include "schema/frame.h"

#include <lz4.h>

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "core/errors.h"
#include "core/hash.h"
#include "schema/limits.h"
#include "schema/shuffle.h"
#include "steptape/kinds.h"

namespace steptape {
namespace {

constexpr uint64_t kLz4BestRatio = 255;

uint32_t HeaderChecksum(const FrameHeader& header, uint64_t offset) {
  return static_cast<uint32_t>(Checksum(BytesOf(header).first(offsetof(FrameHeader, header_checksum)), offset));
}

}  // namespace

bool FrameHeader::IsValidAt(uint64_t offset) const {
  return sync == kFrameSync && header_checksum == HeaderChecksum(*this, offset) && stored_size <= kMaxFrameBytes &&
         raw_size <= kMaxFrameBytes && step >= kInitialStep && step <= kMaxStep;
}

void FrameEncoder::Append(const Frame& frame, uint64_t offset, Bytes& out) {
  const auto raw_size = static_cast<uint32_t>(frame.payload.size());
  FrameHeader header = {kFrameSync, frame.kind, Codec::kNone, Filter::kNone, 0, raw_size, raw_size, frame.step, 0,
                        0,          0};
  const size_t start = out.size();
  out.resize(start + header.frame_size());
  uint8_t* stored = out.data() + start + sizeof(FrameHeader);

  int compressed_size = 0;
  const bool shuffle = IsShuffleWidth(frame.item_width);
  if (frame.kind != FrameKind::kEnd && raw_size > 0) {
    if (shuffle) {
      shuffled_.resize(raw_size);
      Shuffle(frame.payload, frame.item_width, shuffled_.data());
    }
    // LZ4 gives up when it runs out of room, which leaves raw whatever would shrink by less than 1/32.
    compressed_size = LZ4_compress_default(
        reinterpret_cast<const char*>(shuffle ? shuffled_.data() : frame.payload.data()),
        reinterpret_cast<char*>(stored), static_cast<int>(raw_size), static_cast<int>(raw_size - raw_size / 32 - 1));
  }
  if (compressed_size > 0) {
    header.codec = Codec::kLz4Block;
    header.filter = shuffle ? Filter::kShuffle : Filter::kNone;
    header.filter_width = shuffle ? frame.item_width : 0;
    header.stored_size = compressed_size;
  } else {
    std::ranges::copy(frame.payload, stored);
  }
  header.payload_checksum = Checksum({stored, header.stored_size});
  header.header_checksum = HeaderChecksum(header, offset);
  std::memcpy(out.data() + start, &header, sizeof(header));
  out.resize(start + header.frame_size());
  std::fill(stored + header.stored_size, out.data() + out.size(), 0);
}

Status CheckPayload(const FrameHeader& header, ByteSpan stored) {
  if (Checksum(stored) != header.payload_checksum) return Error{ErrorCode::kDamaged, "it fails its checksum"};
  return {};
}

Result<Bytes> DecodePayload(const FrameHeader& header, Bytes stored) {
  STEPTAPE_TRY(CheckPayload(header, stored));
  if (header.codec > Codec::kLz4Block || header.filter > Filter::kShuffle) {
    return Error{ErrorCode::kUnsupported, "it is compressed as a newer Steptape does it. Upgrade Steptape"};
  }
  const Error undecodable = {ErrorCode::kDamaged, "it does not decompress"};
  if (header.codec == Codec::kLz4Block) {
    if (header.raw_size > kLz4BestRatio * stored.size()) return undecodable;
    Bytes raw(header.raw_size);
    const int size =
        LZ4_decompress_safe(reinterpret_cast<const char*>(stored.data()), reinterpret_cast<char*>(raw.data()),
                            static_cast<int>(stored.size()), static_cast<int>(raw.size()));
    if (size != static_cast<int>(raw.size())) return undecodable;
    stored = std::move(raw);
  }
  if (stored.size() != header.raw_size) return undecodable;
  if (header.filter == Filter::kNone) return stored;
  if (!IsShuffleWidth(header.filter_width)) return undecodable;
  Bytes payload(stored.size());
  Unshuffle(stored, header.filter_width, payload.data());
  return payload;
}

}  // namespace steptape
