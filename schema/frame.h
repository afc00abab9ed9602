#pragma once

#include "core/bytes.h"
#include "steptape/result.h"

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
};
enum class Codec : uint8_t { kNone = 0, kLz4Block = 1 };
enum class Filter : uint8_t { kNone = 0, kShuffle = 1 };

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
  uint32_t reserved;
  // Of the bytes before it, seeded with the frame's offset, so that a trace stored inside a tensor is not taken for
  // frames.
  uint32_t header_checksum;

  // Whether this is a whole header, written at `offset`, and within the limits.
  bool IsValidAt(uint64_t offset) const;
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
  size_t item_width = 1;  // If the payload is mostly items of 2, 4 or 8 bytes, saying so makes it smaller.
};

// Keeps its working memory between frames.
class FrameEncoder {
 public:
  // Appends `frame` to `out`, for writing at `offset` in its file. Its payload is at most kMaxFrameBytes.
  void Append(const Frame& frame, uint64_t offset, Bytes& out);

 private:
  Bytes shuffled_;
};

Status CheckPayload(const FrameHeader& header, ByteSpan stored);
// Checks and decompresses.
Result<Bytes> DecodePayload(const FrameHeader& header, Bytes stored);

}  // namespace steptape
