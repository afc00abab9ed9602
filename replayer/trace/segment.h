#pragma once

#include <optional>
#include <vector>

#include "replayer/trace/frame_reader.h"
#include "schema/model.h"

namespace steptape {

// What a steps file holds, and where.
struct Segment {
  SegmentId id;
  std::optional<SegmentInfo> info;  // Empty if that frame is lost.
  SegmentIndex index;
  std::optional<EndPayload> end;  // Empty while it is being written, or if its writer died.
  std::vector<Gap> gaps;
};

// Takes a finished file's own index if the file has `trust_index_from` bytes or more. Otherwise it scans the file,
// which finds any damage at once instead of when a step is read.
Result<Segment> ReadSegment(const FrameReader& file, const SegmentId& id, uint64_t trust_index_from);

}  // namespace steptape
