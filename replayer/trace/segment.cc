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
void DropStepsWithLostPrograms(const FrameReader& file, Segment& segment) {
  std::set<uint64_t> programs;
  for (const FrameRef& program : segment.index.programs) programs.insert(program.offset);
  std::erase_if(segment.index.commits, [&](const FrameRef& ref) {
    const Result<Commit> commit = file.Read(ref.offset, FrameKind::kCommit, DecodeCommit);
    if (!commit.ok()) return false;
    bool lost = false;
    for (const uint64_t offset : commit->programs) {
      Gap* gap = programs.contains(offset) ? nullptr : GapAt(segment.gaps, file.path(), offset);
      if (gap != nullptr) gap->AddStep(ref.step);
      lost |= gap != nullptr;
    }
    return lost;
  });
}

}  // namespace

Gap* GapAt(std::vector<Gap>& gaps, std::string_view file, uint64_t offset) {
  const auto found = std::ranges::find_if(
      gaps, [&](const Gap& gap) { return gap.offset <= offset && offset - gap.offset < gap.size && gap.file == file; });
  return found == gaps.end() ? nullptr : &*found;
}

Status ContinueSegment(const FrameReader& file, Segment& segment) {
  const auto visit = [&](const FrameHeader& header, uint64_t offset, Bytes stored) -> Status {
    if (header.kind == FrameKind::kSegmentInfo) {
      STEPTAPE_ASSIGN(segment.info, Decode(header, std::move(stored), DecodeSegmentInfo));
    } else if (header.kind == FrameKind::kEvents) {
      segment.index.events.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kProgram) {
      segment.index.programs.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kCommit) {
      segment.index.commits.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kDraft) {
      segment.index.drafts.push_back({header.step, offset});
    } else if (header.kind == FrameKind::kEnd) {
      STEPTAPE_ASSIGN(segment.end, Decode(header, std::move(stored), DecodeEnd));
    }
    return {};
  };
  segment.size = file.size();
  STEPTAPE_ASSIGN(segment.whole_size, file.Scan(visit, segment.gaps, segment.whole_size));
  if (!segment.gaps.empty()) DropStepsWithLostPrograms(file, segment);
  return {};
}

Result<Segment> ReadSegment(const FrameReader& file, const SegmentId& id, uint64_t trust_index_from) {
  Segment segment = {.id = id, .info = {}, .index = {}, .end = {}, .gaps = {}};
  if (file.header_gap()) segment.gaps.push_back(*file.header_gap());
  if (file.size() >= trust_index_from && ReadIndex(file, segment).ok()) {
    segment.size = segment.whole_size = file.size();
    return segment;
  }
  segment.end.reset();
  STEPTAPE_TRY(ContinueSegment(file, segment));
  return segment;
}

}  // namespace steptape
