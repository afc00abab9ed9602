#include "replayer/trace/rank_survey.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <set>

#include "core/errors.h"
#include "schema/jobs.h"

namespace steptape {
namespace {

constexpr uint64_t kLastSegment = std::numeric_limits<uint32_t>::max();

bool ClosesRecording(const Segment& segment) { return segment.end && segment.end->closed != 0; }

std::optional<StepRange> StepsOf(const Segment& segment) {
  std::optional<StepRange> range;
  for (const FrameRef& commit : segment.index.commits) {
    if (commit.step == kInitialStep) continue;
    range = range ? StepRange{std::min(range->first, commit.step), std::max(range->last, commit.step)}
                  : StepRange{commit.step, commit.step};
  }
  return range;
}

bool EvictedBetween(const AttemptEntry& entry, uint64_t first_segment, uint64_t end_segment) {
  const FileRun* run = first_segment < end_segment && first_segment <= kLastSegment
                           ? entry.evicted.From(FileKind::kSteps, first_segment)
                           : nullptr;
  return run != nullptr && run->first < end_segment;
}

// The stretches between the steps that are left, where the ring removed segments.
std::vector<StepRange> EvictedRanges(std::span<const Segment> segments, const AttemptEntry& entry) {
  std::vector<StepRange> ranges;
  if (entry.first_step == kInitialStep) return ranges;
  int64_t next_step = entry.first_step;
  uint64_t next_segment = 0;
  const auto add_up_to = [&](int64_t last_step, uint64_t end_segment) {
    if (next_step <= last_step && EvictedBetween(entry, next_segment, end_segment))
      ranges.push_back({next_step, last_step});
  };
  for (const Segment& segment : segments) {
    const std::optional<StepRange> steps = StepsOf(segment);
    if (!steps) continue;
    add_up_to(steps->first - 1, segment.id.segment);
    next_step = std::max(next_step, steps->last + 1);
    next_segment = segment.id.segment + uint64_t{1};
  }
  add_up_to(entry.last_step, ~uint64_t{0});
  return ranges;
}

}  // namespace

void RankSurvey::ForgetSteps() {
  segments_ = std::vector<Segment>();
  for (Attempt& attempt : attempts_) attempt.steps = std::vector<int64_t>();
}

Status RankSurvey::Update(TraceFiles& files) {
  // In this order a writer cannot make a sound trace look damaged: files stop changing once its lock is free, and the
  // ledger tells of an eviction before the file goes.
  if (files.FilesOf(rank_).empty())
    return MakeError(ErrorCode::kNotFound, "rank {} of '{}' has been removed", rank_, files.directory());
  const uint32_t newest = files.FilesOf(rank_).back().name.id.attempt;
  const RunState newest_state = files.StateUnlessClosed(rank_, newest);
  if (newest_state == RunState::kDied && !files.IsSettled(rank_, newest)) STEPTAPE_TRY(files.Refresh());
  gaps_.clear();
  attempts_.clear();
  STEPTAPE_TRY(ReadSegments(files));
  STEPTAPE_TRY(ReadLedger(files));

  std::set<uint32_t> numbers;
  for (const TraceFiles::File& file : files.FilesOf(rank_)) numbers.insert(file.name.id.attempt);
  for (const AttemptEntry& entry : ledger_.attempts) {
    if (entry.attempt < newest) numbers.insert(entry.attempt);
  }
  for (const uint32_t number : numbers) {
    if (options_.attempt.value_or(number) != number) continue;
    const AttemptEntry* known = ledger_.Find(number);
    const AttemptEntry entry = known != nullptr ? *known : AttemptEntry{number};  // A journal may add to the ledger.
    const RunState state = number < newest ? RunState::kDied : number == newest ? newest_state : RunState::kRunning;
    STEPTAPE_TRY(AddAttempt(files, entry, state));
  }
  GroupIntoJobs();
  if (attempts_.empty()) {
    return MakeError(ErrorCode::kNotFound, "'{}' has no attempt {}. Its attempts are {}", files.directory(),
                     options_.attempt.value_or(0), fmt::join(numbers, ", "));
  }
  for (const Attempt& attempt : attempts_) {
    const AttemptEntry* known = ledger_.Find(attempt.number);
    const AttemptEntry entry = known != nullptr ? *known : AttemptEntry{attempt.number};
    if (attempt.may_be_running() || (attempt.number == newest && newest_state == RunState::kRunning)) continue;
    NoteMissingFiles(files, entry);
    NoteCutFiles(files, attempt, entry);
  }
  std::ranges::stable_sort(gaps_, {}, [](const Gap& gap) { return std::tie(gap.attempt, gap.file, gap.offset); });
  return {};
}

std::span<const Segment> RankSurvey::SegmentsOf(uint32_t attempt) const {
  const auto attempt_of = [](const Segment& segment) { return segment.id.attempt; };
  return {std::ranges::lower_bound(segments_, attempt, {}, attempt_of),
          std::ranges::upper_bound(segments_, attempt, {}, attempt_of)};
}

Status RankSurvey::ReadSegments(TraceFiles& files) {
  std::vector<Segment> earlier = std::exchange(segments_, {});
  for (const auto& [name, size] : files.FilesOf(rank_)) {
    if (name.kind != FileKind::kSteps || options_.attempt.value_or(name.id.attempt) != name.id.attempt) continue;
    const auto known = std::ranges::lower_bound(earlier, name.id, {}, &Segment::id);
    // A writer may begin a segment anew until it holds a step.
    const bool goes_on = known != earlier.end() && known->id == name.id && !known->index.commits.empty();
    if (goes_on && (known->end || known->size == size)) {
      segments_.push_back(std::move(*known));
      continue;
    }
    const auto file = files.Open(name);
    if (!file.ok() && file.error().code == ErrorCode::kNotRecorded) continue;
    STEPTAPE_TRY(file);
    if (goes_on) {
      STEPTAPE_TRY(ContinueSegment(**file, segments_.emplace_back(std::move(*known))));
    } else {
      STEPTAPE_ASSIGN(segments_.emplace_back(), ReadSegment(**file, name.id, options_.trust_index_from));
    }
  }
  return {};
}

Status RankSurvey::ReadLedger(const TraceFiles& files) {
  Result<Ledger> ledger = files.ReadLedger(rank_);
  if (!ledger.ok() && ledger.error().code != ErrorCode::kDamaged) return ledger.error();
  if (!ledger.ok())
    gaps_.push_back({files.PathOf(rank_, LedgerName(rank_)), 0, 0, {}, ledger.error().message, 0, false, false});
  ledger_ = ledger.ok() ? *std::move(ledger) : Ledger();
  return {};
}

Status RankSurvey::AddAttempt(const TraceFiles& files, const AttemptEntry& entry, RunState unless_closed) {
  const std::span<const Segment> segments = SegmentsOf(entry.attempt);
  Attempt attempt = {.number = entry.attempt, .state = unless_closed, .evicted = EvictedRanges(segments, entry)};
  // A ledger that was read later than the segments may know of an end that they did not have yet.
  if ((entry.closed && !attempt.may_be_running()) || std::ranges::any_of(segments, ClosesRecording)) {
    attempt.state = RunState::kFinished;
  }
  for (const Segment& segment : segments) {
    if (!attempt.info) attempt.info = segment.info;
    for (const Gap& gap : segment.gaps) gaps_.emplace_back(gap).attempt = attempt.number;
    for (const FrameRef& commit : segment.index.commits) {
      if (commit.step != kInitialStep) attempt.steps.push_back(commit.step);
    }
  }
  std::ranges::sort(attempt.steps);
  attempt.steps.erase(std::unique(attempt.steps.begin(), attempt.steps.end()), attempt.steps.end());
  for (const Segment& segment : segments) {
    for (const FrameRef& draft : segment.index.drafts) {
      const bool superseded =
          std::ranges::binary_search(attempt.steps, draft.step) ||
          std::ranges::any_of(attempt.evicted, [&](const StepRange& gone) { return gone.Contains(draft.step); });
      if (!superseded && std::ranges::count(attempt.drafts, draft.step) == 0) attempt.drafts.push_back(draft.step);
    }
  }
  std::ranges::sort(attempt.drafts);
  attempt.lost_in_recovery = !entry.lost.runs.empty();
  if (entry.first_step != kInitialStep) attempt.first_step = entry.first_step;
  if (!attempt.steps.empty())
    attempt.first_step = std::min(attempt.steps[0], attempt.first_step.value_or(attempt.steps[0]));
  if (!attempt.finished()) STEPTAPE_TRY(ReadJournal(files, attempt));
  attempts_.push_back(std::move(attempt));
  return {};
}

void RankSurvey::GroupIntoJobs() {
  Ledger all = {ledger_.attempts, {}};
  for (const Attempt& attempt : attempts_) {
    AttemptEntry& entry = all.Of(attempt.number);
    if (attempt.info) entry.job = attempt.info->job;
    entry.first_step = attempt.first_step.value_or(kInitialStep);
    // Format 1.0 has only the run id to tie attempts together.
    if (attempt.info && entry.job.launch == 0) {
      entry.job.launch =
          attempt.info->run_id.empty() ? ~uint64_t{attempt.number} : Checksum(BytesOfText(attempt.info->run_id));
    }
  }
  const std::map<uint32_t, uint32_t> jobs = JobsOf(all.attempts);
  for (Attempt& attempt : attempts_) {
    attempt.job = jobs.at(attempt.number);
    attempt.continues = ContinuesEarlierWork(all.Of(attempt.number));
    if (const AttemptEntry* entry = ledger_.Find(attempt.number)) {
      attempt.ending = entry->ending;
      attempt.unjudged_steps = entry->unjudged_steps;
    }
  }
}

Status RankSurvey::ReadJournal(const TraceFiles& files, Attempt& attempt) {
  const Result<Bytes> bytes = files.ReadJournal(rank_, attempt.number);
  if (!bytes.ok()) return bytes.error().code == ErrorCode::kNotFound ? Status() : bytes.error();
  const Result<Journal> journal = DecodeJournal(*bytes);
  if (journal.ok()) {
    attempt.TakeJournal(*journal);
    AddToLedger(*journal, attempt.number, ledger_);
  }
  // Its writer may have died while it made the file.
  if (journal.ok() || attempt.may_be_running() || (bytes->size() < kJournalBytes && !attempt.first_step)) return {};
  const std::string path = files.PathOf({{rank_, attempt.number, 0}, FileKind::kJournal});
  if (journal.error().code != ErrorCode::kDamaged)
    return Within(fmt::format("cannot read '{}'", path), journal.error());
  gaps_.push_back({path, 0, bytes->size(), {}, journal.error().message, attempt.number, false, false});
  return {};
}

void RankSurvey::NoteMissingFiles(const TraceFiles& files, const AttemptEntry& entry) {
  uint64_t next = 0;
  const auto expect_up_to = [&](uint64_t end) {
    while (next < std::min(end, kLastSegment + 1)) {
      uint64_t stop = end, excused_to = next;
      for (const FileRuns* excused : {&entry.evicted, &entry.lost}) {
        const FileRun* run = excused->From(FileKind::kSteps, next);
        if (run != nullptr && run->first <= next) excused_to = run->last + uint64_t{1};
        if (run != nullptr) stop = std::min<uint64_t>(stop, run->first);
      }
      if (std::exchange(next, excused_to) != excused_to) continue;
      gaps_.push_back({files.PathOf({{rank_, entry.attempt, static_cast<uint32_t>(next)}, FileKind::kSteps}),
                       0,
                       0,
                       {},
                       stop - next == 1 ? "the file is missing"
                                        : fmt::format("the file is missing, like the next {}", stop - next - 1),
                       entry.attempt});
      next = stop;
    }
  };
  const std::span<const Segment> segments = SegmentsOf(entry.attempt);
  for (const Segment& segment : segments) {
    expect_up_to(segment.id.segment);
    next = segment.id.segment + uint64_t{1};
  }
  const bool one_follows =
      segments.empty() ? entry.first_step != kInitialStep : segments.back().end && !ClosesRecording(segments.back());
  expect_up_to(std::max(next + (one_follows ? 1 : 0), entry.closed ? entry.last_segment + uint64_t{1} : 0));
}

// A file without an end is no damage in itself: its writer may have died. It is when the steps that should follow are
// known of, or when the run went on without them and no journal says that it died there.
void RankSurvey::NoteCutFiles(const TraceFiles& files, const Attempt& attempt, const AttemptEntry& entry) {
  const std::span<const Segment> segments = SegmentsOf(attempt.number);
  const bool closed = entry.closed || std::ranges::any_of(segments, ClosesRecording);
  const auto later = std::ranges::find_if(
      attempts_, [&](const Attempt& other) { return other.number > attempt.number && other.first_step; });
  for (const Segment& segment : segments) {
    const bool end_is_a_gap =
        !segment.gaps.empty() && segment.gaps.back().offset + segment.gaps.back().size >= segment.size;
    if (segment.end || end_is_a_gap || std::ranges::count(entry.cut_short, segment.id.segment) > 0) continue;
    const bool is_last = &segment == &segments.back();
    const std::optional<StepRange> steps = StepsOf(segment);
    const int64_t reached = steps ? steps->last : attempt.steps.empty() ? kInitialStep : attempt.steps.back();
    const bool evicted_next = entry.evicted.Has(FileKind::kSteps, segment.id.segment + 1);
    const auto following = std::ranges::upper_bound(attempt.steps, reached);
    const int64_t resumed = following != attempt.steps.end()                      ? *following
                            : later != attempts_.end() && attempt.threads.empty() ? later->first_step.value_or(reached)
                                                                                  : reached;
    // A writer leaves no segment for another before something is in it.
    const bool left_empty =
        !is_last && segment.index.commits.empty() && segment.index.events.empty() && segment.index.drafts.empty();
    std::string cause;
    if (closed || left_empty || (is_last && entry.last_step > attempt.LastWritten())) {
      cause = segment.size == 0 ? "the file is empty" : "its end is cut off";
    } else if (steps && !evicted_next && resumed - reached > attempt.every()) {
      cause = fmt::format("it ends early, and the steps between {} and {} are missing", reached, resumed);
    } else {
      continue;
    }
    const uint64_t offset = std::min(segment.whole_size, segment.size);
    gaps_.push_back(
        {files.PathOf({segment.id, FileKind::kSteps}), offset, segment.size - offset, {}, cause, attempt.number});
  }
}

}  // namespace steptape
