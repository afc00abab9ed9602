#include "replayer/integrity/recover.h"

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "replayer/integrity/copying.h"
#include "replayer/trace/step_loader.h"
#include "schema/payloads.h"
#include "schema/segment_writer.h"

namespace steptape {
namespace {

constexpr std::string_view kDamage = "damage to the trace that this one was recovered from";

// Damage and eviction cost the thing that was being read. Any other error ends the recovery.
template <typename T>
Status UnlessLost(const Result<T>& read) {
  const bool lost =
      read.ok() || read.error().code == ErrorCode::kDamaged || read.error().code == ErrorCode::kNotRecorded;
  return lost ? Status() : read.error();
}

// Copies one attempt. Its segments keep their numbers.
class AttemptCopy {
 public:
  AttemptCopy(const std::shared_ptr<TraceFiles>& files, const RankSurvey& survey, const Attempt& attempt,
              CopyDirectory& output)
      : files_(*files), loader_(files), survey_(survey), attempt_(attempt), output_(output) {
    const AttemptEntry* entry = survey.ledger().Find(attempt.number);
    entry_ = entry != nullptr ? *entry : AttemptEntry{attempt.number};
    entry_.first_step = attempt.first_step.value_or(kInitialStep);
    entry_.cut_short.clear();
    entry_.rollups = {};
  }

  Result<AttemptEntry> Run(std::span<const Gap> gaps) && {
    const std::span<const Segment> segments = survey_.SegmentsOf(attempt_.number);
    entry_.closed = attempt_.finished() && attempt_.write_error.empty() && !segments.empty();
    uint32_t next = 0;
    for (const Segment& segment : segments) {
      if (segment.id.segment > next) NoteLostUnlessEvicted(next, segment.id.segment - 1);
      next = segment.id.segment + 1;
      SegmentInfo info = segment.info.value_or(attempt_.info.value_or(SegmentInfo()));
      info.id = segment.id;
      STEPTAPE_ASSIGN(const auto writer, SegmentWriter::Create(output_, info, kMemoryForBasesOfCopy));
      const size_t steps_before = copied_.size();
      STEPTAPE_TRY(CopySegment(segment, *writer));
      const auto in_it = [&](const Gap& gap) { return gap.name() == FileName{segment.id, FileKind::kSteps}; };
      if (copied_.size() == steps_before && std::ranges::any_of(gaps, in_it))
        NoteLostUnlessEvicted(segment.id.segment, segment.id.segment);
      const bool is_last = &segment == &segments.back();
      if (is_last) STEPTAPE_TRY(WriteLosses(gaps, *writer));
      if (is_last && entry_.last_segment > segment.id.segment) NoteLostUnlessEvicted(next, entry_.last_segment);
      if (is_last) entry_.last_segment = segment.id.segment;
      if (is_last && !entry_.closed) {  // Without an end, it still reads as a run that died.
        entry_.cut_short.push_back(segment.id.segment);
        STEPTAPE_TRY(writer->Sync());
      } else {
        STEPTAPE_TRY(writer->Finish(is_last));
      }
    }
    if (segments.empty() && attempt_.first_step) NoteLostUnlessEvicted(0, entry_.last_segment);
    for (const auto& [name, size] : files_.FilesOf(survey_.rank())) {
      if (name.id.attempt != attempt_.number) continue;
      if (name.kind == FileKind::kFineRollUps || name.kind == FileKind::kCoarseRollUps) STEPTAPE_TRY(CopyRollUps(name));
      if (name.kind == FileKind::kJournal && name.id.segment == 0 && !entry_.closed) STEPTAPE_TRY(CopyJournal(name));
    }
    return std::move(entry_);
  }

 private:
  void NoteLostUnlessEvicted(uint32_t first, uint32_t last) {
    const FileRun* evicted = entry_.evicted.From(FileKind::kSteps, first);
    if (evicted == nullptr || evicted->first > first || evicted->last < last)
      entry_.lost.Add({FileKind::kSteps, first, last});
  }

  Status CopySegment(const Segment& segment, SegmentWriter& writer) {
    const auto file = files_.Open({segment.id, FileKind::kSteps});
    if (!file.ok()) return UnlessLost(file);
    // In their old order, in which a step's own events come before its commit.
    std::vector<std::pair<FrameRef, bool>> frames;
    frames.reserve(segment.index.events.size() + segment.index.commits.size());
    for (const FrameRef& ref : segment.index.events) frames.emplace_back(ref, false);
    for (const FrameRef& ref : segment.index.commits) frames.emplace_back(ref, true);
    std::ranges::sort(frames, {}, [](const auto& frame) { return frame.first.offset; });
    std::map<uint64_t, uint64_t> moved_events;
    for (const auto& [ref, is_commit] : frames) {
      if (is_commit) {
        STEPTAPE_TRY(CopyStep(**file, {ref.step, segment.id, ref.offset}, moved_events, writer));
        continue;
      }
      const Result<std::vector<Event>> events = (*file)->Read(ref.offset, FrameKind::kEvents, DecodeEvents);
      STEPTAPE_TRY(UnlessLost(events));
      if (events.ok()) {
        STEPTAPE_ASSIGN(moved_events[ref.offset], writer.AddEvents(ref.step, *events));
      }
    }
    for (const FrameRef& ref : segment.index.drafts) {
      if (std::ranges::binary_search(attempt_.drafts, ref.step))
        STEPTAPE_TRY(CopyStep(**file, {ref.step, segment.id, ref.offset, /*is_draft=*/true}, {}, writer));
    }
    return {};
  }

  Status CopyStep(const FrameReader& file, const FrameLocation& at, const std::map<uint64_t, uint64_t>& moved_events,
                  SegmentWriter& writer) {
    const Result<std::shared_ptr<const Step>> loaded = loader_.Read(at, {});
    if (!loaded.ok()) return UnlessLost(loaded);
    const Step& step = **loaded;
    STEPTAPE_ASSIGN(Commit commit, file.Read(at.offset, at.frame_kind(), DecodeCommit));
    for (uint64_t& program : commit.programs) {
      const ContentId by_place = {program, 0};
      STEPTAPE_ASSIGN(const auto decoded, loader_.ProgramAt(file, at.segment, program));
      STEPTAPE_ASSIGN(program, writer.AddProgram(at.step, by_place, [&] { return *decoded; }));
    }
    const auto events = moved_events.find(commit.events);
    commit.events = events != moved_events.end() ? events->second : 0;
    if (commit.summaries != 0 && step.summary_damage.empty()) {
      STEPTAPE_ASSIGN(commit.summaries, writer.AddSummaries(at.step, step.tensors));
    } else {
      if (commit.summaries != 0) losses_[at.step].push_back(LossEvent(kLostSummaries, 1, kDamage));
      commit.summaries = 0;
    }
    if (at.is_draft) return writer.WriteDraft(at.step, commit);
    // References into a file that the ring removed stay, and still say so.
    if (step.removed_rows.empty() || !files_.WasEvicted({at.segment, FileKind::kValues})) {
      const size_t had = commit.values.size();
      STEPTAPE_ASSIGN(commit.values, CopyKeptValues(step, writer.values()));
      if (commit.values.size() < had)
        losses_[at.step].push_back(LossEvent(kLostValues, had - commit.values.size(), kDamage));
    } else {
      entry_.NoteEvicted(FileKind::kValues, at.segment.segment);
    }
    copied_.insert(at.step);
    return writer.WriteCommit(at.step, commit);
  }

  static Result<std::vector<StoredValue>> CopyKeptValues(const Step& step, ValueWriter& writer) {
    std::vector<StoredValue> values;
    for (const Entry& entry : step.layout->all()) {
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
        const Tensor tensor(step, entry, slot);
        if (!tensor.is_kept() || tensor.kept_value() == nullptr) continue;
        Result<std::vector<BlockRef>> blocks = CopyValues(tensor, step.number, writer);
        STEPTAPE_TRY(UnlessLost(blocks));
        if (blocks.ok()) values.push_back({tensor.kept_value()->row, *std::move(blocks)});
      }
    }
    std::ranges::sort(values, {}, &StoredValue::row);
    return values;
  }

  // Every gap in a steps file leaves a mark on a step, or the copy would pass for whole.
  Status WriteLosses(std::span<const Gap> gaps, SegmentWriter& writer) {
    for (const Gap& gap : gaps) {
      const std::optional<FileName> name = gap.name();
      if (gap.attempt != attempt_.number || !name || name->kind != FileKind::kSteps || copied_.empty()) continue;
      std::vector<int64_t> lost;
      for (const int64_t step : gap.steps) {
        if (copied_.contains(step)) losses_[step].push_back(LossEvent(kLostRecords, 1, kDamage));
        if (!copied_.contains(step)) lost.push_back(step);
      }
      if (!lost.empty()) {
        const auto next = copied_.lower_bound(lost.front());
        losses_[next != copied_.end() ? *next : *copied_.rbegin()].push_back(
            LossEvent(kLostSteps, lost.size(), kDamage));
      }
      const std::optional<int64_t> before =
          gap.one_frame || (gap.offset == 0 && !gap.steps.empty()) ? std::nullopt : StepBefore(name->id, gap.offset);
      if (before) losses_[*before].push_back(LossEvent(kLostRecords, 1, kDamage));  // It may have held its late events.
    }
    for (const auto& [step, events] : losses_) STEPTAPE_TRY(writer.AddEvents(step, events));
    return writer.Flush();
  }

  // The last step that was written before this place, unless that is the file's head, which holds nothing of a step.
  std::optional<int64_t> StepBefore(const SegmentId& id, uint64_t offset) const {
    std::optional<int64_t> before;
    for (const Segment& segment : survey_.SegmentsOf(attempt_.number)) {
      if (segment.id == id && offset < sizeof(FileHeader) && segment.size > sizeof(FileHeader)) return std::nullopt;
      for (const FrameRef& commit : segment.index.commits) {
        if (std::tie(segment.id, commit.offset) < std::tie(id, offset) && copied_.contains(commit.step))
          before = commit.step;
      }
    }
    return before;
  }

  Status CopyRollUps(const FileName& name) {
    const auto file = files_.Open(name);
    if (!file.ok()) return UnlessLost(file);
    SegmentWriter writer(output_, name.id, 0);
    const auto copy = [&](const FrameHeader& header, uint64_t, Bytes stored) -> Status {
      if (header.kind != FrameKind::kRollUp) return {};
      STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(header, std::move(stored)));
      STEPTAPE_ASSIGN(const RollUp rollup, DecodeRollUp(payload));
      entry_.rollups.Add({name.kind, name.id.segment, name.id.segment});
      return writer.WriteRollUp(name.kind, rollup);
    };
    std::vector<Gap> known;
    STEPTAPE_TRY((*file)->Scan(copy, known));
    return writer.Sync();
  }

  // Its cells keep the checksums that they have just passed.
  Status CopyJournal(const FileName& name) {
    const Result<Bytes> bytes = files_.ReadJournal(name.id.rank, name.id.attempt);
    return bytes.ok() && DecodeJournal(*bytes).ok() ? output_.Write(Format(name), *bytes) : Status();
  }

  TraceFiles& files_;
  StepLoader loader_;
  const RankSurvey& survey_;
  const Attempt& attempt_;
  CopyDirectory& output_;
  AttemptEntry entry_;
  std::set<int64_t> copied_;
  std::map<int64_t, std::vector<Event>> losses_;
};

Status CopyRanks(const std::shared_ptr<TraceFiles>& files, const TraceOptions& options, const ByteProgress& progress,
                 CopyDirectory& output, std::vector<Gap>& all_gaps) {
  uint64_t done = 0, total = 0;
  for (const TraceFiles::File& file : files->files()) total += file.size;
  const auto advance = [&](uint64_t bytes) {
    if (progress) progress(done += bytes, total);
  };
  for (const uint32_t rank : options.rank ? std::vector{*options.rank} : files->ranks()) {
    STEPTAPE_ASSIGN(const RankSurvey survey, ScanRank(*files, rank, options));
    STEPTAPE_ASSIGN(const std::vector<Gap> gaps, FindGaps(files, survey, advance));
    all_gaps.insert(all_gaps.end(), gaps.begin(), gaps.end());
    Ledger ledger;
    for (const Attempt& attempt : survey.attempts()) {
      STEPTAPE_ASSIGN(ledger.attempts.emplace_back(), AttemptCopy(files, survey, attempt, output).Run(gaps));
    }
    const auto is_copied = [&](const Pin& pin) { return ledger.Find(pin.attempt) != nullptr; };
    std::ranges::copy_if(survey.ledger().pins, std::back_inserter(ledger.pins), is_copied);
    std::ranges::copy_if(survey.ledger().findings, std::back_inserter(ledger.findings), is_copied);
    STEPTAPE_TRY(output.Write(LedgerName(rank), LedgerFile(ledger)));
  }
  return {};
}

}  // namespace

Result<Recovery> Recover(const std::string& path, const std::string& output, const TraceOptions& options,
                         const ByteProgress& progress) {
  STEPTAPE_ASSIGN(const auto files, TraceFiles::Find(options.disk(), path));
  STEPTAPE_TRY(files->ChooseRank(options.rank));
  CopyDirectory directory(options.disk(), output);
  STEPTAPE_TRY(directory.Prepare());
  Recovery recovery;
  const auto copy = [&]() -> Status {
    STEPTAPE_TRY(CopyRanks(files, options, progress, directory, recovery.gaps));
    STEPTAPE_TRY(options.disk().SyncDirectory(output));
    STEPTAPE_ASSIGN(const Integrity integrity, Verify(output, {.file_system = options.file_system}));
    if (!integrity.gaps.empty())
      return MakeError(ErrorCode::kDamaged, "the copy is not sound: {}", integrity.gaps[0].Describe());
    if (integrity.steps == 0 && !recovery.gaps.empty()) {
      return MakeError(ErrorCode::kDamaged, "no step of '{}' can be recovered: {}", path, recovery.gaps[0].Describe());
    }
    recovery.steps = integrity.steps;
    recovery.bytes = integrity.bytes;
    return {};
  };
  const Status copied = copy();
  if (copied.ok()) return recovery;
  directory.Discard();
  return copied.error();
}

}  // namespace steptape
