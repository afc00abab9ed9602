#include "schema/frame.h"

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <limits>

#include "core/errors.h"
#include "core/hash.h"
#include "schema/limits.h"
#include "steptape/kinds.h"

namespace steptape {
namespace {

uint32_t HeaderChecksum(const FrameHeader& header, uint64_t offset) {
  return static_cast<uint32_t>(Checksum(BytesOf(header).first(offsetof(FrameHeader, header_checksum)), offset));
}

}  // namespace

bool FrameHeader::IsValidAt(uint64_t offset) const {
  return sync == kFrameSync && header_checksum == HeaderChecksum(*this, offset) && stored_size <= kMaxFrameBytes &&
         raw_size <= kMaxFrameBytes && step >= kInitialStep && step <= kMaxStep;
}

std::optional<uint64_t> FrameHeader::BaseOffset(uint64_t offset) const {
  const uint64_t distance = filter_argument * kFrameAlignment;
  return distance > 0 && distance < offset ? std::optional(offset - distance) : std::nullopt;
}

void Seal(FrameHeader& header, uint64_t offset, ByteSpan stored) {
  header.payload_checksum = Checksum(stored);
  header.header_checksum = HeaderChecksum(header, offset);
}

FrameHeader FrameEncoder::Append(const Frame& frame, uint64_t offset, Bytes& out) {
  const auto raw_size = static_cast<uint32_t>(frame.payload.size());
  FrameHeader header = {kFrameSync, frame.kind, Codec::kNone, Filter::kNone, 0, raw_size, raw_size, frame.step, 0,
                        0,          0};
  const size_t start = out.size();
  out.resize(start + header.frame_size());
  uint8_t* stored = out.data() + start + sizeof(FrameHeader);
  if (frame.kind == FrameKind::kEnd) {
    std::ranges::copy(frame.payload, stored);
  } else {
    Content content = frame.content;
    const uint64_t distance = (offset - frame.base_offset) / kFrameAlignment;
    if (content.base.size() != raw_size || distance > std::numeric_limits<uint32_t>::max()) content.base = {};
    const auto [packing, size] = packer_.Pack(frame.payload, content, stored);
    header.codec = packing.codec;
    header.filter = packing.filter;
    header.filter_width = packing.width;
    header.filter_argument = packing.filter == Filter::kDifference ? distance : packing.center;
    header.stored_size = size;
  }
  Seal(header, offset, {stored, header.stored_size});
  std::memcpy(out.data() + start, &header, sizeof(header));
  out.resize(start + header.frame_size());
  std::fill(stored + header.stored_size, out.data() + out.size(), 0);
  return header;
}

Status CheckPayload(const FrameHeader& header, ByteSpan stored) {
  if (Checksum(stored) != header.payload_checksum) return Error{ErrorCode::kDamaged, "it fails its checksum"};
  return {};
}

Result<Bytes> DecodePayload(const FrameHeader& header, Bytes stored, ByteSpan base) {
  STEPTAPE_TRY(CheckPayload(header, stored));
  const Packing packing = {header.codec, header.filter, header.filter_width,
                           static_cast<uint8_t>(header.filter_argument)};
  return Unpack(packing, std::move(stored), header.raw_size, base);
}

}  // namespace steptape
