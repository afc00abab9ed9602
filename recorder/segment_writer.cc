#include "recorder/segment_writer.h"

#include "core/errors.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

constexpr size_t kColumnWidth = 8;  // Of most columns in summaries, roll-ups and the index.
constexpr size_t kMostRememberedBlocks = 1 << 18;

}  // namespace

SegmentWriter::SegmentWriter(Destination& destination, const SegmentId& id)
    : steps_(destination, {id, FileKind::kSteps}),
      values_(destination, {id, FileKind::kValues}),
      fine_rollups_(destination, {id, FileKind::kFineRollUps}),
      coarse_rollups_(destination, {id, FileKind::kCoarseRollUps}) {}

Result<std::shared_ptr<SegmentWriter>> SegmentWriter::Create(Destination& destination, const SegmentInfo& info) {
  auto segment = std::make_shared<SegmentWriter>(destination, info.id);
  STEPTAPE_TRY(segment->steps_.Add({FrameKind::kSegmentInfo, kInitialStep, Encode(info)}));
  STEPTAPE_TRY(segment->steps_.Flush());
  return segment;
}

Result<BlockRef> SegmentWriter::WriteBlock(const CapturedBlock& block) {
  const ByteSpan bytes(block.bytes.get(), block.size);
  const ContentId id = ContentIdOf(bytes);
  if (const auto found = block_offsets_.find(id); found != block_offsets_.end()) return BlockRef{found->second, id};
  STEPTAPE_ASSIGN(const uint64_t offset, values_.Add({FrameKind::kValueBlock, block.step, bytes, block.item_width}));
  if (block_offsets_.size() < kMostRememberedBlocks) block_offsets_.emplace(id, offset);
  if (values_.buffered() >= kValueBlockBytes / 4) STEPTAPE_TRY(values_.Flush());
  return BlockRef{offset, id};
}

Result<uint64_t> SegmentWriter::AddProgram(const Arrangement::ProgramSlice& program, int64_t step) {
  if (const auto found = program_offsets_.find(program.id); found != program_offsets_.end()) return found->second;
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kProgram, step, Encode(ToProgram(program.nodes))}));
  program_offsets_.emplace(program.id, offset);
  index_.programs.push_back({step, offset});
  return offset;
}

Result<uint64_t> SegmentWriter::AddEvents(int64_t step, const std::vector<Event>& events) {
  STEPTAPE_ASSIGN(const uint64_t offset, steps_.Add({FrameKind::kEvents, step, Encode(events)}));
  index_.events.push_back({step, offset});
  return offset;
}

Status SegmentWriter::WriteStep(const CapturedStep& step, const Arrangement& arrangement,
                                std::vector<StoredValue> values) {
  STEPTAPE_TRY(values_.Flush());  // A commit never reaches the disk before what it points to.
  Commit commit = {.facts = step.facts, .programs = {}, .order = arrangement.order(), .values = std::move(values)};
  for (const Arrangement::ProgramSlice& program : arrangement.programs()) {
    STEPTAPE_ASSIGN(commit.programs.emplace_back(), AddProgram(program, step.number));
  }
  STEPTAPE_ASSIGN(commit.summaries,
                  steps_.Add({FrameKind::kSummaries, step.number, Encode(step.tensors), kColumnWidth}));
  if (!step.events.empty()) {
    STEPTAPE_ASSIGN(commit.events, AddEvents(step.number, step.events));
  }
  STEPTAPE_ASSIGN(const uint64_t offset,
                  steps_.Add({FrameKind::kCommit, step.number, Encode(commit), sizeof(uint32_t)}));
  index_.commits.push_back({step.number, offset});
  return steps_.Flush();
}

Status SegmentWriter::WriteLateEvents(int64_t step, const std::vector<Event>& events) {
  STEPTAPE_TRY(AddEvents(step, events));
  return steps_.Flush();
}

Status SegmentWriter::WriteRollUp(FileKind level, const RollUp& rollup) {
  FrameFile& file = level == FileKind::kFineRollUps ? fine_rollups_ : coarse_rollups_;
  const Bytes payload = Encode(rollup);
  if (payload.size() > kMaxFrameBytes) return {};  // Readers do without it.
  STEPTAPE_TRY(file.Add({FrameKind::kRollUp, rollup.steps.front(), payload, kColumnWidth}));
  return file.Flush();
}

Status SegmentWriter::Finish(bool last) {
  for (FrameFile* file : {&values_, &fine_rollups_, &coarse_rollups_}) STEPTAPE_TRY(file->Close());
  STEPTAPE_ASSIGN(const uint64_t index, steps_.Add({FrameKind::kIndex, kInitialStep, Encode(index_), kColumnWidth}));
  STEPTAPE_TRY(steps_.Add({FrameKind::kEnd, kInitialStep, BytesOf(EndPayload{index, last})}));
  return steps_.Close();
}

}  // namespace steptape
