#include "schema/segment_writer.h"

#include "core/errors.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

constexpr Content kWideColumns = {8};  // Most of summaries, roll-ups and the index.
constexpr Content kNarrowColumns = {4};
// A damaged program costs the steps that use it, so it is stored again after this many.
constexpr uint32_t kMostUsesOfProgram = 1024;

}  // namespace

SegmentWriter::SegmentWriter(Destination& destination, const SegmentId& id, uint64_t memory_for_bases)
    : number_(id.segment),
      steps_(destination, {id, FileKind::kSteps}),
      values_(destination, id, memory_for_bases),
      fine_rollups_(destination, {id, FileKind::kFineRollUps}),
      coarse_rollups_(destination, {id, FileKind::kCoarseRollUps}) {}

Result<std::shared_ptr<SegmentWriter>> SegmentWriter::Create(Destination& destination, const SegmentInfo& info,
                                                             uint64_t memory_for_bases) {
  auto segment = std::make_shared<SegmentWriter>(destination, info.id, memory_for_bases);
  STEPTAPE_TRY(segment->steps_.Add({FrameKind::kSegmentInfo, kInitialStep, Encode(info)}));
  STEPTAPE_TRY(segment->steps_.Flush());
  return segment;
}

Result<uint64_t> SegmentWriter::AddProgram(int64_t step, const ContentId& id, const std::function<Program()>& make) {
  const auto found = programs_.find(id);
  if (found != programs_.end() && found->second.uses++ < kMostUsesOfProgram) return found->second.offset;
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kProgram, step, Encode(make())}));
  programs_[id] = {offset, 1};
  index_.programs.push_back({step, offset});
  return offset;
}

Result<uint64_t> SegmentWriter::AddSummaries(int64_t step, const TensorTable& tensors) {
  return steps_.Add({FrameKind::kSummaries, step, Encode(tensors), kWideColumns});
}

Result<uint64_t> SegmentWriter::AddEvents(int64_t step, const std::vector<Event>& events) {
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kEvents, step, Encode(events)}));
  index_.events.push_back({step, offset});
  return offset;
}

Status SegmentWriter::WriteCommit(int64_t step, const Commit& commit) {
  STEPTAPE_TRY(values_.file().Flush());  // A commit never reaches its file before what it points to.
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kCommit, step, Encode(commit), kNarrowColumns}));
  index_.commits.push_back({step, offset});
  return steps_.Flush();
}

Status SegmentWriter::WriteDraft(int64_t step, const Commit& draft) {
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kDraft, step, Encode(draft), kNarrowColumns}));
  index_.drafts.push_back({step, offset});
  return steps_.Flush();
}

Status SegmentWriter::WriteLateEvents(int64_t step, const std::vector<Event>& events) {
  STEPTAPE_TRY(AddEvents(step, events));
  return steps_.Flush();
}

Status SegmentWriter::WriteRollUp(FileKind level, const RollUp& rollup) {
  FrameFile& file = level == FileKind::kFineRollUps ? fine_rollups_ : coarse_rollups_;
  const Bytes payload = Encode(rollup);
  if (rollup.steps.empty() || payload.size() > kMaxFrameBytes) return {};  // Readers do without it.
  STEPTAPE_TRY(file.Add({FrameKind::kRollUp, rollup.steps.front(), payload, kWideColumns}));
  return file.Flush();
}

Status SegmentWriter::Sync() {
  for (FrameFile* file : {&values_.file(), &fine_rollups_, &coarse_rollups_, &steps_}) STEPTAPE_TRY(file->Sync());
  return {};
}

Status SegmentWriter::Finish(bool last) {
  for (FrameFile* file : {&values_.file(), &fine_rollups_, &coarse_rollups_}) STEPTAPE_TRY(file->Close());
  STEPTAPE_ASSIGN(const uint64_t index, steps_.Add({FrameKind::kIndex, kInitialStep, Encode(index_), kWideColumns}));
  STEPTAPE_TRY(steps_.Add({FrameKind::kEnd, kInitialStep, BytesOf(EndPayload{index, last})}));
  return steps_.Close();
}

}  // namespace steptape
