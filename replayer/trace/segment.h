#pragma once

#include <optional>
#include <vector>

#include "schema/frame_reader.h"
#include "schema/model.h"

namespace steptape {

// What a steps file holds, and where.
struct Segment {
  SegmentId id;
  std::optional<SegmentInfo> info;  // Empty if that frame is lost.
  SegmentIndex index;
  std::optional<EndPayload> end;  // Empty while it is being written, or if its writer died.
  std::vector<Gap> gaps;
  uint64_t size = 0;
  uint64_t whole_size = sizeof(FileHeader);  // Up to the end of the last whole frame.
};

// Takes a finished file's own index if the file has `trust_index_from` bytes or more. Otherwise it scans the file,
// which finds any damage at once instead of when a step is read.
Result<Segment> ReadSegment(const FrameReader& file, const SegmentId& id, uint64_t trust_index_from);

// Reads what has been appended to a file since `segment` was read from it.
Status ContinueSegment(const FrameReader& file, Segment& segment);

// The gap in this file that holds the byte at `offset`, or null.
Gap* GapAt(std::vector<Gap>& gaps, std::string_view file, uint64_t offset);

}  // namespace steptape
