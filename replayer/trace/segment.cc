#include "replayer/trace/segment.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "core/errors.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

Result<EndPayload> DecodeEnd(ByteSpan bytes) {
  EndPayload end{};
  if (bytes.size() != sizeof(end)) return Error{ErrorCode::kDamaged, "its end mark is malformed"};
  std::memcpy(&end, bytes.data(), sizeof(end));
  return end;
}

Status ReadIndex(const FrameReader& file, Segment& segment) {
  STEPTAPE_ASSIGN(segment.info, file.Read(sizeof(FileHeader), FrameKind::kSegmentInfo, DecodeSegmentInfo));
  STEPTAPE_ASSIGN(segment.end,
                  file.Read(file.size() - sizeof(FrameHeader) - sizeof(EndPayload), FrameKind::kEnd, DecodeEnd));
  STEPTAPE_ASSIGN(segment.index, file.Read(segment.end->index_offset, FrameKind::kIndex, DecodeIndex));
  return {};
}

template <typename T>
Result<T> Decode(const FrameHeader& header, Bytes stored, Result<T> (*decode)(ByteSpan)) {
  STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(header, std::move(stored)));
  return decode(payload);
}

// A step cannot be read without its programs.
void DropStepsWithLostPrograms(const FrameReader& file, SegmentIndex& index) {
  std::set<uint64_t> programs;
  for (const FrameRef& program : index.programs) programs.insert(program.offset);
  std::erase_if(index.commits, [&](const FrameRef& ref) {
    const Result<Commit> commit = file.Read(ref.offset, FrameKind::kCommit, DecodeCommit);
    return commit.ok() &&
           !std::ranges::all_of(commit->programs, [&](uint64_t offset) { return programs.contains(offset); });
  });
}

Status Scan(const FrameReader& file, Segment& segment) {
  const auto visit = [&](const FrameHeader& header, uint64_t offset, Bytes stored) -> Status {
    if (header.kind == FrameKind::kSegmentInfo) {
      STEPTAPE_ASSIGN(segment.info, Decode(header, std::move(stored), DecodeSegmentInfo));
    } else if (header.kind == FrameKind::kEvents) {
      segment.index.events.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kProgram) {
      segment.index.programs.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kCommit) {
      segment.index.commits.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kEnd) {
      STEPTAPE_ASSIGN(segment.end, Decode(header, std::move(stored), DecodeEnd));
    }
    return {};
  };
  STEPTAPE_TRY(file.Scan(visit, segment.gaps));
  if (!segment.gaps.empty()) DropStepsWithLostPrograms(file, segment.index);
  return {};
}

}  // namespace

Result<Segment> ReadSegment(const FrameReader& file, const SegmentId& id, uint64_t trust_index_from) {
  Segment segment = {.id = id, .info = {}, .index = {}, .end = {}, .gaps = {}};
  if (file.size() < trust_index_from || !ReadIndex(file, segment).ok()) {
    segment.end.reset();
    STEPTAPE_TRY(Scan(file, segment));
  }
  if (file.header_gap()) segment.gaps.insert(segment.gaps.begin(), *file.header_gap());
  return segment;
}

}  // namespace steptape
