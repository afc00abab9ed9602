#pragma once

#include <optional>

#include "core/bytes.h"
#include "schema/codec/codec.h"

// After its header, every file is a run of frames: a FrameHeader, the stored payload, and zeros up to a multiple of 8.
namespace steptape {

enum class FrameKind : uint8_t {
  kSegmentInfo = 1,
  kProgram = 2,
  kSummaries = 3,
  kEvents = 4,
  kCommit = 5,
  kIndex = 6,
  kEnd = 7,
  kValueBlock = 8,
  kRollUp = 9,
  kLedger = 10,
  kDraft = 11,
};

inline constexpr uint32_t kFrameSync = 0xF7504154;  // "TAP\xF7"
inline constexpr uint64_t kFrameAlignment = 8;

struct FrameHeader {
  uint32_t sync;
  FrameKind kind;
  Codec codec;
  Filter filter;
  uint8_t filter_width;
  uint32_t stored_size;
  uint32_t raw_size;
  int64_t step;
  uint64_t payload_checksum;  // Of the stored bytes.
  uint32_t filter_argument;   // An exponent's center, or how far back a difference's base lies, in units of 8 bytes.
  // Of the bytes before it, seeded with the frame's offset, so that a trace stored inside a tensor is not taken for
  // frames.
  uint32_t header_checksum;

  // Whether this is a whole header, written at `offset`, and within the limits.
  bool IsValidAt(uint64_t offset) const;
  // For Filter::kDifference. Nothing if it points to no earlier frame.
  std::optional<uint64_t> BaseOffset(uint64_t offset) const;
  uint64_t frame_size() const {
    return sizeof(FrameHeader) + DivideRoundingUp(stored_size, kFrameAlignment) * kFrameAlignment;
  }
};
static_assert(sizeof(FrameHeader) == 40);

// The payload of the frame that ends a steps file. It is never compressed, so a reader finds it from the file's size.
struct EndPayload {
  uint64_t index_offset;
  uint64_t closed;  // 1 if the recorder was closed here, 0 if another segment follows.
};
static_assert(sizeof(EndPayload) == 16);

struct Frame {
  FrameKind kind;
  int64_t step;
  ByteSpan payload;
  Content content = {};
  uint64_t base_offset = 0;  // Of the frame that holds `content.base`.
};

// Keeps its working memory between frames.
class FrameEncoder {
 public:
  // Appends `frame` to `out`, for writing at `offset` in its file. Its payload is at most kMaxFrameBytes.
  FrameHeader Append(const Frame& frame, uint64_t offset, Bytes& out);

 private:
  Packer packer_;
};

Status CheckPayload(const FrameHeader& header, ByteSpan stored);
// Checks and decompresses. A difference needs the payload of its base.
Result<Bytes> DecodePayload(const FrameHeader& header, Bytes stored, ByteSpan base = {});
// Fills in the header's checksums.
void Seal(FrameHeader& header, uint64_t offset, ByteSpan stored);

}  // namespace steptape
