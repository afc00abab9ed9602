#include "replayer/trace/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

std::span<const FrameLocation> FramesOf(int64_t step, const std::vector<FrameLocation>& frames) {
  const auto first = std::ranges::lower_bound(frames, step, {}, &FrameLocation::step);
  return {first, std::ranges::upper_bound(frames, step, {}, &FrameLocation::step)};
}

}  // namespace

Result<Trace> Trace::Open(const std::string& path, const TraceOptions& options) {
  STEPTAPE_ASSIGN(auto files,
                  TraceFiles::Find(options.file_system != nullptr ? *options.file_system : LocalFileSystem(), path));
  Trace trace(std::move(files));
  const std::vector<uint32_t> ranks = trace.ranks();
  trace.rank_ = options.rank.value_or(ranks.front());
  if (!std::ranges::binary_search(ranks, trace.rank_)) {
    return MakeError(ErrorCode::kNotFound, "'{}' has no rank {}. Its ranks are {}", path, trace.rank_,
                     FormatSteps(std::vector<int64_t>(ranks.begin(), ranks.end())));
  }
  STEPTAPE_TRY(trace.ReadSegments(options));
  trace.MergeAttempts();
  trace.NoteStepsCutOff();
  const bool unreadable =
      trace.steps_.empty() && !trace.initial_ &&
      std::ranges::none_of(trace.attempts_, [](const Attempt& attempt) { return attempt.info.has_value(); });
  if (unreadable) {
    return MakeError(
        ErrorCode::kDamaged, "nothing in '{}' can be read: {}", path,
        trace.gaps_.empty() ? "its files are empty, or cut before their first frame" : trace.gaps_.front().Describe());
  }
  return trace;
}

std::vector<uint32_t> Trace::ranks() const {
  std::vector<uint32_t> ranks;
  for (const TraceFiles::File& file : files()) {
    if (file.name.kind == FileKind::kSteps && (ranks.empty() || ranks.back() != file.name.id.rank))
      ranks.push_back(file.name.id.rank);
  }
  return ranks;
}

Status Trace::ReadSegments(const TraceOptions& options) {
  std::map<uint32_t, std::vector<Segment>> by_attempt;
  std::set<uint32_t> all_attempts;
  for (const auto& [name, size] : files()) {
    if (name.kind != FileKind::kSteps || name.id.rank != rank_) continue;
    all_attempts.insert(name.id.attempt);
    if (options.attempt && *options.attempt != name.id.attempt) continue;
    STEPTAPE_ASSIGN(const auto file, files_->Open(name));
    STEPTAPE_ASSIGN(by_attempt[name.id.attempt].emplace_back(), ReadSegment(*file, name.id, options.trust_index_from));
  }
  if (by_attempt.empty()) {
    return MakeError(ErrorCode::kNotFound, "'{}' has no attempt {}. Its attempts are {}", path(),
                     options.attempt.value_or(0), fmt::join(all_attempts, ", "));
  }
  for (auto& [number, segments] : by_attempt) AddAttempt(std::move(segments));
  return {};
}

void Trace::AddAttempt(std::vector<Segment> segments) {
  const std::optional<EndPayload> end = segments.back().end;
  Attempt attempt = {
      .number = segments.front().id.attempt, .info = {}, .finished = end && end->closed != 0, .steps = {}};
  Frames& frames = frames_[attempt.number];
  SegmentId expected = {rank_, attempt.number, 0};
  const auto note_gap = [&](const SegmentId& id, const char* cause) {
    gaps_.push_back({files_->PathOf({id, FileKind::kSteps}), 0, 0, std::nullopt, cause, id.attempt});
  };
  for (Segment& segment : segments) {
    if (segment.id != expected) note_gap(expected, "the file is missing");
    expected.segment = segment.id.segment + 1;
    // A writer that dies can leave more than one segment open, but it leaves none for another before a step is in it.
    const bool must_have_ended = attempt.finished || (segment.index.commits.empty() && &segment != &segments.back());
    if (!segment.end && segment.gaps.empty()) {
      if (must_have_ended) {
        note_gap(segment.id, "its end is cut off");
      } else {
        unended_.insert(segment.id);
      }
    }
    for (const Gap& gap : segment.gaps) gaps_.emplace_back(gap).attempt = attempt.number;
    if (!attempt.info) attempt.info = std::move(segment.info);
    const SegmentIndex& index = segment.index;
    for (const FrameRef& ref : index.commits) frames.commits.push_back({ref.step, segment.id, ref.offset});
    for (const FrameRef& ref : index.events) frames.events.push_back({ref.step, segment.id, ref.offset});
    for (const FrameRef& ref : index.programs) frames.new_programs.push_back(ref.step);
  }
  if (end && end->closed == 0) note_gap(expected, "the file is missing");

  std::ranges::sort(frames.events);
  std::ranges::sort(frames.commits);
  const auto same_step = [](const FrameLocation& a, const FrameLocation& b) { return a.step == b.step; };
  frames.commits.erase(std::unique(frames.commits.begin(), frames.commits.end(), same_step), frames.commits.end());
  for (const FrameLocation& commit : frames.commits) {
    if (commit.step != kInitialStep) attempt.steps.push_back(commit.step);
  }
  attempts_.push_back(std::move(attempt));
}

void Trace::MergeAttempts() {
  for (const Attempt& attempt : attempts_) {
    const std::vector<FrameLocation>& commits = frames_[attempt.number].commits;
    const std::span<const FrameLocation> initial = FramesOf(kInitialStep, commits);
    if (!attempt.steps.empty()) {
      commits_.erase(std::ranges::lower_bound(commits_, attempt.steps.front(), {}, &FrameLocation::step),
                     commits_.end());
    }
    if (commits_.empty() && !commits.empty())
      initial_ = initial.empty() ? std::nullopt : std::optional(initial.front());
    commits_.insert(commits_.end(), commits.begin() + std::ssize(initial), commits.end());
  }
  for (const FrameLocation& commit : commits_) steps_.push_back(commit.step);
}

// An unfinished end is no damage in itself. It is when the run went on, and the steps in between are missing.
void Trace::NoteStepsCutOff() {
  for (size_t i = 1; i < commits_.size(); ++i) {
    const FrameLocation &before = commits_[i - 1], &after = commits_[i];
    if (before.segment >= after.segment || !unended_.contains(before.segment)) continue;
    const std::optional<SegmentInfo>& info =
        std::ranges::find(attempts_, before.segment.attempt, &Attempt::number)->info;
    if (after.step - before.step <= (info ? std::max<int64_t>(info->every, 1) : 1)) continue;
    gaps_.push_back({files_->PathOf({before.segment, FileKind::kSteps}), 0, 0, std::nullopt,
                     fmt::format("it ends early, and the steps between {} and {} are missing", before.step, after.step),
                     before.segment.attempt});
  }
}

bool Trace::IsReplaced(const Gap& gap) const {
  const int64_t earliest = std::max<int64_t>(gap.step.value_or(0), 0);
  return std::ranges::any_of(attempts_, [&](const Attempt& later) {
    return later.number > gap.attempt && !later.steps.empty() && later.steps.front() <= earliest;
  });
}

bool Trace::BeginsAttempt(int64_t step) const {
  const std::span<const FrameLocation> found = FramesOf(step, commits_);
  return !found.empty() &&
         (found.data() == commits_.data() || (found.data() - 1)->segment.attempt != found[0].segment.attempt);
}

const FrameLocation* Trace::Locate(int64_t step) const {
  if (step == kInitialStep) return initial_ ? &*initial_ : nullptr;
  const std::span<const FrameLocation> found = FramesOf(step, commits_);
  return found.empty() ? nullptr : found.data();
}

std::span<const FrameLocation> Trace::EventFrames(const FrameLocation& commit) const {
  return FramesOf(commit.step, frames_.at(commit.segment.attempt).events);
}

Result<std::shared_ptr<const Step>> Trace::LoadAt(const FrameLocation& commit) {
  Result<std::shared_ptr<const Step>> step = loader_.Load(commit, EventFrames(commit));
  if (!step.ok()) return Within(fmt::format("step {} is lost", FormatStep(commit.step)), step.error());
  return step;
}

Result<std::shared_ptr<const Step>> Trace::Load(int64_t step) {
  if (const FrameLocation* commit = Locate(step)) return LoadAt(*commit);
  return MakeError(ErrorCode::kNotRecorded, "step {} is not recorded in '{}'. Its steps are: {}", FormatStep(step),
                   path(), FormatSteps(steps_));
}

std::shared_ptr<const Step> Trace::LoadOfAttempt(uint32_t attempt, int64_t step) {
  const std::span<const FrameLocation> found = FramesOf(step, frames_.at(attempt).commits);
  if (found.empty()) return nullptr;
  Result<std::shared_ptr<const Step>> loaded = LoadAt(found.front());
  return loaded.ok() ? *std::move(loaded) : nullptr;
}

std::shared_ptr<const Step> Trace::LoadPrevious(const Step& step) {
  return step.facts.previous < step.number ? LoadOfAttempt(step.segment.attempt, step.facts.previous) : nullptr;
}

std::vector<int64_t> Trace::StepsWithInitial() const {
  std::vector<int64_t> all(initial_ ? 1 : 0, kInitialStep);
  all.insert(all.end(), steps_.begin(), steps_.end());
  return all;
}

Result<Tensor> Trace::Find(const Step& step, std::string_view name, std::optional<uint32_t> call) {
  Result<Tensor> tensor = FindTensor(step, name, call);
  if (tensor.ok() || !step.layout->CallsAndSlot(name).first.empty()) return tensor;
  const std::optional<int64_t> elsewhere =
      FindStep([&](const Step& other) { return !other.layout->CallsAndSlot(name).first.empty(); });
  if (!elsewhere) return UnknownName(name);
  return MakeError(ErrorCode::kNotRecorded, "{} is not recorded in step {}. Step {} has it", name,
                   FormatStep(step.number), FormatStep(*elsewhere));
}

void Trace::ForEachEvent(const std::function<void(int64_t, const Event&)>& visit) {
  const auto visit_step = [&](const FrameLocation& commit) {
    for (const FrameLocation& frame : EventFrames(commit)) {
      const Result<std::vector<Event>> events = loader_.ReadEvents(frame);
      for (size_t i = 0; events.ok() && i < events->size(); ++i) visit(commit.step, (*events)[i]);
    }
  };
  if (initial_) visit_step(*initial_);
  std::ranges::for_each(commits_, visit_step);
}

void Trace::ForEachDistinctStep(const std::function<bool(const Step&)>& visit) {
  std::set<int64_t> first_uses;
  for (const auto& [attempt, frames] : frames_)
    first_uses.insert(frames.new_programs.begin(), frames.new_programs.end());
  const std::vector<int64_t> all = StepsWithInitial();
  auto next = all.begin();
  for (const int64_t first_use : first_uses) {
    // The step that brought a program in may be lost, and then the one after it stands in.
    for (next = std::lower_bound(next, all.end(), first_use); next != all.end();) {
      const Result<std::shared_ptr<const Step>> step = Load(*next++);
      if (step.ok() && !visit(**step)) return;
      if (step.ok()) break;
    }
  }

  // Logged scalars are in no program.
  StringMap<uint32_t> most_calls, calls;
  std::set<int64_t> with_new_scalars;
  int64_t counting = kNoStep;
  ForEachEvent([&](int64_t number, const Event& event) {
    if (event.kind != EventKind::kScalar) return;
    if (std::exchange(counting, number) != number) calls.clear();
    const uint32_t call = ++calls[event.name];
    if (call <= most_calls[event.name]) return;
    most_calls[event.name] = call;
    with_new_scalars.insert(number);
  });
  for (const int64_t number : with_new_scalars) {
    if (const Result<std::shared_ptr<const Step>> step = Load(number); step.ok() && !visit(**step)) return;
  }
}

std::optional<int64_t> Trace::FindStep(const std::function<bool(const Step&)>& has) {
  std::optional<int64_t> found;
  ForEachDistinctStep([&](const Step& step) {
    if (has(step)) found = step.number;
    return !found;
  });
  return found;
}

std::vector<std::string> Trace::Names() {
  std::set<std::string, std::less<>> names;
  ForEachDistinctStep([&](const Step& step) {
    for (const Entry& entry : step.layout->entries()) names.insert(entry.node->name);
    return true;
  });
  return {names.begin(), names.end()};
}

Error Trace::UnknownName(std::string_view name) {
  return MakeError(ErrorCode::kNotFound, "no tensor in '{}' matches '{}'.{}", path(), name,
                   SuggestPattern(name, Names()));
}

void Trace::ForEachRollUp(const std::function<bool(int64_t, int64_t)>& wanted, const RollUpVisitor& visit) {
  for (const auto& level :
       {std::pair(FileKind::kCoarseRollUps, kCoarseRollUpSpan), std::pair(FileKind::kFineRollUps, kFineRollUpSpan)}) {
    for (const TraceFiles::File& file : files()) {
      const auto frames = frames_.find(file.name.id.attempt);
      if (file.name.kind != level.first || file.name.id.rank != rank_ || frames == frames_.end()) continue;
      const auto visit_frame = [&](const FrameHeader& header, uint64_t, Bytes stored) -> Status {
        const int64_t first = header.step - header.step % level.second;
        if (header.kind != FrameKind::kRollUp || !wanted(first, first + level.second - 1)) return {};
        STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(header, std::move(stored)));
        STEPTAPE_ASSIGN(const RollUp rollup, DecodeRollUp(payload));
        uint64_t event_frames = 0;
        std::vector<int64_t> steps;
        for (const int64_t step : rollup.steps) {
          event_frames += FramesOf(step, frames->second.events).size();
          const FrameLocation* commit = Locate(step);
          if (commit != nullptr && commit->segment.attempt == frames->first) steps.push_back(step);
        }
        if (event_frames == rollup.event_frames) visit(rollup, steps);  // Otherwise an event came after it was written.
        return {};
      };
      std::vector<Gap> ignored;  // A lost roll-up costs only time: its steps are read instead.
      if (const auto reader = files_->Open(file.name); reader.ok()) std::ignore = (*reader)->Scan(visit_frame, ignored);
    }
  }
}

}  // namespace steptape
