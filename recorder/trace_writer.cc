#include "recorder/trace_writer.h"

#include <algorithm>
#include <filesystem>

#include "core/errors.h"
#include "recorder/environment.h"

namespace steptape {

TraceWriter::TraceWriter(FileSystem& file_system, std::string directory, SegmentInfo info, uint64_t segment_bytes)
    : destination_{file_system, std::move(directory)}, info_(std::move(info)), segment_bytes_(segment_bytes) {}

Result<std::unique_ptr<TraceWriter>> TraceWriter::Create(const std::string& path, const RecorderOptions& options) {
  if (path.empty() || path.find('\0') != std::string::npos) return Invalid("the trace's path is empty or holds a NUL");
  STEPTAPE_ASSIGN(SegmentInfo info, DescribeRun(options));
  FileSystem& file_system = options.file_system != nullptr ? *options.file_system : LocalFileSystem();
  std::error_code no_working_directory;
  const std::string absolute = std::filesystem::absolute(path, no_working_directory);  // The run may change directory.
  auto writer = std::make_unique<TraceWriter>(file_system, no_working_directory ? path : absolute, std::move(info),
                                              options.segment_bytes);
  STEPTAPE_TRY(writer->ClaimAttempt(options.if_exists));
  return writer;
}

Status TraceWriter::ClaimAttempt(IfExists if_exists) {
  const std::string& directory = destination_.directory;
  STEPTAPE_TRY(destination_.file_system.CreateDirectories(directory));
  STEPTAPE_ASSIGN(const std::vector<DirectoryEntry> entries, destination_.file_system.List(directory));
  for (const DirectoryEntry& entry : entries) {
    const std::optional<FileName> name = ParseFileName(entry.name);
    if (name && name->id.rank == info_.id.rank) info_.id.attempt = std::max(info_.id.attempt, name->id.attempt + 1);
  }
  for (;; ++info_.id.attempt) {  // Another process may be claiming the same number.
    if (info_.id.attempt > 0 && if_exists == IfExists::kError) {
      return MakeError(ErrorCode::kAlreadyExists,
                       "'{}' already holds a trace of rank {}. Choose another path, or let if_exists append an attempt",
                       directory, info_.id.rank);
    }
    Result<std::shared_ptr<SegmentWriter>> segment = SegmentWriter::Create(destination_, info_);
    if (segment.ok()) {
      segment_ = *std::move(segment);
      return {};
    }
    if (segment.error().code != ErrorCode::kAlreadyExists) return segment.error();
  }
}

Status TraceWriter::Write(Job& job) {
  if (const auto* block = std::get_if<CapturedBlock>(&job)) return WriteBlock(*block);
  if (auto* late = std::get_if<LateEvent>(&job)) return WriteLateEvent(*late);
  return WriteStep(*std::get<std::unique_ptr<CapturedStep>>(job));
}

Result<TraceWriter::PendingSteps::iterator> TraceWriter::Pending(int64_t step) {
  if (const auto found = pending_.find(step); found != pending_.end()) return found;
  if (segment_->size() >= segment_bytes_ && segment_->has_steps()) {
    ++info_.id.segment;
    STEPTAPE_ASSIGN(std::shared_ptr<SegmentWriter> next, SegmentWriter::Create(destination_, info_));
    const std::shared_ptr<SegmentWriter> full = std::exchange(segment_, std::move(next));
    if (full.use_count() == 1) STEPTAPE_TRY(full->Finish(/*last=*/false));
  }
  return pending_.emplace(step, PendingStep{segment_, {}}).first;
}

Status TraceWriter::Release(PendingSteps::iterator step) {
  const std::shared_ptr<SegmentWriter> segment = std::move(step->second.segment);
  pending_.erase(step);
  return segment.use_count() == 1 ? segment->Finish(/*last=*/false) : Status();
}

Status TraceWriter::WriteBlock(const CapturedBlock& block) {
  STEPTAPE_ASSIGN(const auto pending, Pending(block.step));
  STEPTAPE_ASSIGN(const BlockRef ref, pending->second.segment->WriteBlock(block));
  pending->second.blocks_by_row[block.row].push_back(ref);
  return {};
}

Status TraceWriter::WriteStep(CapturedStep& step) {
  STEPTAPE_ASSIGN(const auto pending, Pending(step.number));
  const Arrangement arrangement(step);
  std::vector<StoredValue> values;
  for (const uint32_t captured_row : step.kept_rows) {
    if (const std::optional<uint32_t> row = arrangement.RowOf(captured_row)) {
      values.push_back({*row, std::move(pending->second.blocks_by_row[captured_row])});
    }
  }
  std::ranges::sort(values, {}, &StoredValue::row);
  STEPTAPE_TRY(pending->second.segment->WriteStep(step, arrangement, std::move(values)));

  for (auto it = pending_.begin(); it != pending_.end() && it->first <= step.newest_step;) {
    const auto current = it++;
    if (!std::ranges::binary_search(step.other_open_steps, current->first)) STEPTAPE_TRY(Release(current));
  }
  if (step.number == kInitialStep) return {};
  ++steps_written_;
  if (!fine_.Takes(step.number)) STEPTAPE_TRY(FinishFineRollUp());
  fine_.AddStep(step, arrangement);
  if (!step.events.empty()) fine_.AddEvents(step.number, step.events);
  return {};
}

Status TraceWriter::WriteLateEvent(LateEvent& late) {
  const std::vector<Event> events = {std::move(late.event)};
  fine_.AddEvents(late.step, events);
  return segment_->WriteLateEvents(late.step, events);
}

Status TraceWriter::FinishFineRollUp() {
  const RollUp fine = fine_.Finish();
  if (!coarse_.Takes(fine.steps.front()))
    STEPTAPE_TRY(segment_->WriteRollUp(FileKind::kCoarseRollUps, coarse_.Finish()));
  coarse_.AddRollUp(fine);
  return segment_->WriteRollUp(FileKind::kFineRollUps, fine);
}

Status TraceWriter::Close() {
  while (!pending_.empty()) STEPTAPE_TRY(Release(pending_.begin()));
  if (!fine_.empty()) STEPTAPE_TRY(FinishFineRollUp());
  if (!coarse_.empty()) STEPTAPE_TRY(segment_->WriteRollUp(FileKind::kCoarseRollUps, coarse_.Finish()));
  return segment_->Finish(/*last=*/true);
}

}  // namespace steptape
