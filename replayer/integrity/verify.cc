#include "replayer/integrity/verify.h"

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "replayer/trace/step_loader.h"
#include "schema/limits.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

// A gap that may have held more steps than this does not list them.
constexpr int64_t kMostListedSteps = 1 << 20;

// Finds the gaps of one attempt.
class AttemptAudit {
 public:
  AttemptAudit(const std::shared_ptr<TraceFiles>& files, const RankSurvey& survey, const Attempt& attempt)
      : files_(*files),
        loader_(files),
        survey_(survey),
        attempt_(attempt),
        segments_(survey.SegmentsOf(attempt.number)) {
    std::ranges::copy_if(survey.gaps(), std::back_inserter(gaps_),
                         [&](const Gap& gap) { return gap.attempt == attempt.number; });
  }

  Result<std::vector<Gap>> Run(const std::function<void(uint64_t)>& advance) && {
    for (Gap& gap : gaps_) NameLostSteps(gap);
    for (const Segment& segment : segments_) {
      STEPTAPE_TRY(CheckSegment(segment));
      if (advance) advance(segment.size + values_.size);
    }
    for (const auto& [name, size] : files_.FilesOf(survey_.rank())) {
      const bool is_rollup = name.kind == FileKind::kFineRollUps || name.kind == FileKind::kCoarseRollUps;
      if (is_rollup && name.id.attempt == attempt_.number) STEPTAPE_TRY(CheckRollUps(name));
    }
    NoteMissingRollUps();
    for (Gap& gap : gaps_) gap.attempt = attempt_.number;
    std::ranges::stable_sort(gaps_, {}, [](const Gap& gap) { return std::tie(gap.file, gap.offset); });
    return std::move(gaps_);
  }

 private:
  struct ValuesFile {
    uint64_t size = 0;
    uint64_t whole_size = 0;
    std::map<uint64_t, std::optional<uint64_t>> bases = {};  // For each sound frame.
    std::map<uint64_t, ContentId> read = {};
  };

  // The steps whose commits lay in the gap are those that its neighbours leave out.
  void NameLostSteps(Gap& gap) const {
    const std::optional<FileName> name = gap.name();
    if (!name || name->kind != FileKind::kSteps || gap.one_frame) return;
    const AttemptEntry* entry = survey_.ledger().Find(attempt_.number);
    std::optional<int64_t> before, after;
    const auto own = std::ranges::lower_bound(segments_, name->id, {}, &Segment::id);
    for (auto segment = own; segment != segments_.end() && !after; ++segment) {
      const std::vector<FrameRef>& commits = segment->index.commits;
      const auto next =
          std::ranges::lower_bound(commits, segment->id == name->id ? gap.offset : 0, {}, &FrameRef::offset);
      if (next != commits.begin()) before = (next - 1)->step;
      if (next != commits.end()) after = next->step;
    }
    for (auto segment = own; segment != segments_.begin() && !before;) {
      if (!(--segment)->index.commits.empty()) before = segment->index.commits.back().step;
    }
    const int64_t first = std::max(before.value_or(kInitialStep) + 1, attempt_.first_step.value_or(0));
    const int64_t last = after ? *after - 1 : entry != nullptr ? entry->last_step : kInitialStep;
    const int64_t every = attempt_.every();
    if (last < first || (last - first) / every > kMostListedSteps) return;
    for (int64_t multiple = first / every + (first % every != 0 ? 1 : 0); multiple <= last / every; ++multiple) {
      if (!std::ranges::binary_search(attempt_.steps, multiple * every)) gap.AddStep(multiple * every);
    }
  }

  // Charges the step to the gap at this place, which it adds if there is none yet.
  void Blame(int64_t step, Gap place) {
    const auto same = [&](const Gap& gap) { return gap.file == place.file && gap.offset == place.offset; };
    if (!gaps_.empty() && same(gaps_.back())) return gaps_.back().AddStep(step);
    Gap* gap = GapAt(gaps_, place.file, place.offset);
    if (const auto found = std::ranges::find_if(gaps_, same); gap == nullptr && found != gaps_.end()) gap = &*found;
    (gap != nullptr ? *gap : gaps_.emplace_back(std::move(place))).AddStep(step);
  }

  // Null if the file is gone.
  Result<std::shared_ptr<const FrameReader>> OpenIfThere(const FileName& name) {
    auto file = files_.Open(name);
    if (!file.ok() && file.error().code == ErrorCode::kNotRecorded) return std::shared_ptr<const FrameReader>();
    return file;
  }

  // Returns where the whole frames end. In a finished segment nothing may follow them.
  Result<uint64_t> Scan(const FrameReader& file, const SegmentId& id, const FrameReader::Visitor& visit) {
    if (file.header_gap()) gaps_.push_back(*file.header_gap());
    STEPTAPE_ASSIGN(const uint64_t end, file.Scan(visit, gaps_));
    const auto segment = std::ranges::lower_bound(segments_, id, {}, &Segment::id);
    const uint64_t offset = file.size() < sizeof(FileHeader) ? 0 : std::min(end, file.size());
    if (offset < file.size() && segment != segments_.end() && segment->id == id && segment->end) {
      gaps_.push_back({file.path(), offset, file.size() - offset, {}, "its end is cut off"});
    }
    return offset;
  }

  Status CheckSegment(const Segment& segment) {
    values_ = {};
    STEPTAPE_ASSIGN(const auto values, OpenIfThere({segment.id, FileKind::kValues}));
    if (values != nullptr) {
      const auto note = [this](const FrameHeader& header, uint64_t offset, const Bytes&) {
        values_.bases[offset] = header.filter == Filter::kDifference ? header.BaseOffset(offset) : std::nullopt;
        return Status();
      };
      values_.size = values->size();
      STEPTAPE_ASSIGN(values_.whole_size, Scan(*values, segment.id, note));
    }
    STEPTAPE_ASSIGN(const auto file, OpenIfThere({segment.id, FileKind::kSteps}));
    if (file == nullptr) return {};
    for (const FrameRef& frame : segment.index.events) {
      STEPTAPE_TRY(Check(*file, frame.step, frame.offset, file->Read(frame.offset, FrameKind::kEvents, DecodeEvents)));
    }
    for (const FrameRef& commit : segment.index.commits)
      STEPTAPE_TRY(CheckStep(*file, {commit.step, segment.id, commit.offset}));
    return {};
  }

  // Damage becomes a gap, and any other error is returned.
  template <typename T>
  Status Check(const FrameReader& file, int64_t step, uint64_t offset, const Result<T>& read) {
    if (read.ok() || read.error().code == ErrorCode::kNotRecorded) return {};
    if (read.error().code != ErrorCode::kDamaged) return read.error();
    Blame(step, {file.path(), offset, 0, {}, read.error().message});
    return {};
  }

  Status CheckStep(const FrameReader& file, const FrameLocation& at) {
    const Result<Commit> commit = file.Read(at.offset, FrameKind::kCommit, DecodeCommit);
    if (!commit.ok()) return Check(file, at.step, at.offset, commit);
    if (commit->events != 0)
      STEPTAPE_TRY(Check(file, at.step, commit->events, file.Read(commit->events, FrameKind::kEvents)));
    const Result<std::shared_ptr<const Step>> step = loader_.Read(at, {});
    if (!step.ok()) return Check(file, at.step, at.offset, step);
    if (!(*step)->summary_damage.empty())
      Blame(at.step, {file.path(), commit->summaries, 0, {}, (*step)->summary_damage});
    const FileName values = {at.segment, FileKind::kValues};
    if (!(*step)->removed_rows.empty() && !files_.WasEvicted(values)) {
      Blame(at.step, {files_.PathOf(values), 0, 0, {}, "the file is missing"});
    }
    for (const Entry& entry : (*step)->layout->all()) {
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot)
        STEPTAPE_TRY(CheckValues(Tensor(**step, entry, slot)));
    }
    return {};
  }

  Status CheckValues(const Tensor& tensor) {
    const KeptValue* kept = tensor.is_kept() ? tensor.kept_value() : nullptr;
    for (size_t i = 0; kept != nullptr && i < kept->blocks.size(); ++i) {
      const BlockRef& ref = kept->blocks[i];
      if (const auto read = values_.read.find(ref.offset); read != values_.read.end() && read->second == ref.id)
        continue;
      const Result<Bytes> block = tensor.ReadBlock(i);
      if (block.ok()) values_.read[ref.offset] = ref.id;
      if (block.ok() || block.error().code == ErrorCode::kNotRecorded) continue;
      if (block.error().code != ErrorCode::kDamaged) return block.error();
      const std::string path = files_.PathOf({kept->segment, FileKind::kValues});
      const uint64_t offset = FirstUnsoundFrame(ref.offset);
      Blame(tensor.step().number,
            offset < values_.whole_size
                ? Gap{path, offset, 0, {}, block.error().message}
                : Gap{path, values_.whole_size, values_.size - values_.whole_size, {}, "its end is cut off"});
    }
    return {};
  }

  // On the way from a block to its keyframe. The block itself if all pass their checksums.
  uint64_t FirstUnsoundFrame(uint64_t block) const {
    std::optional<uint64_t> offset = block;
    for (uint32_t depth = 0; offset && depth <= kMaxDifferences; ++depth) {
      const auto sound = values_.bases.find(*offset);
      if (sound == values_.bases.end()) return *offset;
      offset = sound->second;
    }
    return block;
  }

  void NoteMissingRollUps() {
    constexpr size_t kMaxNamed = 1000;
    const AttemptEntry* entry = survey_.ledger().Find(attempt_.number);
    if (entry == nullptr || !attempt_.finished()) return;
    size_t named = 0;
    for (const FileRun& run : entry->rollups.runs) {
      if (run.kind != FileKind::kFineRollUps && run.kind != FileKind::kCoarseRollUps) continue;
      for (uint64_t segment = run.first; segment <= run.last && named < kMaxNamed; ++segment) {
        const FileName name = {{survey_.rank(), attempt_.number, static_cast<uint32_t>(segment)}, run.kind};
        if (std::ranges::binary_search(files_.files(), name, {}, &TraceFiles::File::name)) continue;
        if (files_.Open(name).ok()) continue;  // The run has ended since the files were listed.
        gaps_.push_back({files_.PathOf(name), 0, 0, {}, "the file is missing", attempt_.number, false, false});
        ++named;
      }
    }
  }

  Status CheckRollUps(const FileName& name) {
    STEPTAPE_ASSIGN(const auto file, OpenIfThere(name));
    if (file == nullptr) return {};
    const size_t known = gaps_.size();
    const auto decode = [](const FrameHeader& header, uint64_t, Bytes stored) -> Status {
      if (header.kind != FrameKind::kRollUp) return {};
      STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(header, std::move(stored)));
      STEPTAPE_TRY(DecodeRollUp(payload));
      return {};
    };
    STEPTAPE_TRY(Scan(*file, name.id, decode));
    for (Gap& gap : std::span(gaps_).subspan(known)) gap.holds_steps = false;
    return {};
  }

  TraceFiles& files_;
  StepLoader loader_;
  const RankSurvey& survey_;
  const Attempt& attempt_;
  std::span<const Segment> segments_;
  std::vector<Gap> gaps_;
  ValuesFile values_;  // Of the segment at hand.
};

}  // namespace

Result<RankSurvey> ScanRank(TraceFiles& files, uint32_t rank, TraceOptions options) {
  options.trust_index_from = ~uint64_t{0};
  RankSurvey survey(rank, options);
  STEPTAPE_TRY(survey.Update(files));
  return survey;
}

Result<std::vector<Gap>> FindGaps(const std::shared_ptr<TraceFiles>& files, const RankSurvey& survey,
                                  const std::function<void(uint64_t)>& advance) {
  std::vector<Gap> gaps;
  std::ranges::copy_if(survey.gaps(), std::back_inserter(gaps), [&](const Gap& gap) {
    return std::ranges::count(survey.attempts(), gap.attempt, &Attempt::number) == 0;
  });
  // A writer saves the ledger with its first step, and again as it closes.
  const auto has_saved_ledger = [](const Attempt& attempt) {
    return attempt.finished() && attempt.write_error.empty() && attempt.first_step;
  };
  if (!files->HasLedger(survey.rank()) && std::ranges::any_of(survey.attempts(), has_saved_ledger)) {
    gaps.push_back(
        {files->PathOf(survey.rank(), LedgerName(survey.rank())), 0, 0, {}, "the file is missing", 0, false, false});
  }
  for (const Attempt& attempt : survey.attempts()) {
    STEPTAPE_ASSIGN(const std::vector<Gap> own, AttemptAudit(files, survey, attempt).Run(advance));
    gaps.insert(gaps.end(), own.begin(), own.end());
  }
  return gaps;
}

Result<Integrity> VerifyRank::Run(const RankContext& context) {
  Integrity own;
  for (const auto& [name, size] : context.files->FilesOf(context.rank)) {
    if (context.options.attempt.value_or(name.id.attempt) != name.id.attempt) continue;
    ++own.files;
    own.bytes += size;
  }
  uint64_t done = 0;
  STEPTAPE_ASSIGN(const RankSurvey survey, ScanRank(*context.files, context.rank, context.options));
  STEPTAPE_ASSIGN(own.gaps,
                  FindGaps(context.files, survey, [&](uint64_t bytes) { context.progress(done += bytes, own.bytes); }));
  for (const Attempt& attempt : survey.attempts()) own.steps += attempt.steps.size();
  return own;
}

Result<Integrity> Verify(const std::string& path, const TraceOptions& options, const ByteProgress& progress,
                         const std::optional<Cluster>& cluster) {
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options, cluster, progress));
  Integrity all = {.ranks = options.attempt ? pool.ranks() : pool.all_ranks(), .gaps = {}, .problems = pool.problems()};
  STEPTAPE_TRY(pool.Map(all.ranks, VerifyRank(), [&](uint32_t, const Result<Integrity>& own) -> Result<bool> {
    if (!own.ok()) return own.error();
    all.files += own->files;
    all.bytes += own->bytes;
    all.steps += own->steps;
    all.gaps.insert(all.gaps.end(), own->gaps.begin(), own->gaps.end());
    return true;
  }));
  return all;
}

}  // namespace steptape
