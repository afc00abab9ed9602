#include "replayer/trace/trace.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "replayer/trace/joiner.h"
#include "replayer/trace/step_phrase.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

std::span<const FrameLocation> FramesOf(int64_t step, const std::vector<FrameLocation>& frames) {
  const auto first = std::ranges::lower_bound(frames, step, {}, &FrameLocation::step);
  return {first, std::ranges::upper_bound(frames, step, {}, &FrameLocation::step)};
}

}  // namespace

bool Trace::HasUnrecordedCommand() const {
  const TraceOptions& options = survey_.options();
  return !options.attempt && rank() == files_->ranks().front() && files_->HasUnrecordedCommand(rank());
}

Result<Trace> Trace::Open(const std::string& path, const TraceOptions& options) {
  STEPTAPE_ASSIGN(auto files, TraceFiles::Find(options.disk(), path));
  return Open(std::move(files), options);
}

Result<Trace> Trace::Open(std::shared_ptr<TraceFiles> files, const TraceOptions& options) {
  STEPTAPE_TRY(files->ChooseRank(options.rank));
  const auto roster =
      std::make_shared<const Roster>(options.rank ? Roster::OfOne(*options.rank) : ReadRoster(*files, options.attempt));
  const std::vector<uint32_t>& ranks = roster->ranks;
  files->set_value_source(options.value_source);
  const auto loader = std::make_shared<StepLoader>(files);
  const auto open = [&](uint32_t rank) { return Surveyed({files, loader, roster, RankSurvey(rank, options)}); };
  Result<Trace> trace = open(ranks.front());
  const auto has_steps = [](const Result<Trace>& opened) { return opened.ok() && !opened->steps().empty(); };
  for (size_t i = 1; i < ranks.size() && !has_steps(trace); ++i) {
    if (Result<Trace> other = open(ranks[i]); has_steps(other) || (other.ok() && !trace.ok())) trace = std::move(other);
  }
  if (trace.ok() && options.whole) trace->BeginJoining();
  return trace;
}

void Trace::BeginJoining() { joiner_ = std::make_shared<Joiner>(*this); }

Result<Trace> Trace::OpenPeer(uint32_t rank) const {
  STEPTAPE_TRY(files_->ChooseRank(rank));
  return Surveyed({files_, loader_, roster_, RankSurvey(rank, survey_.options())});
}

Trace Trace::AsOneRank() const {
  Trace copy = *this;
  copy.joiner_ = nullptr;
  return copy;
}

void Trace::IndexOnly(StepRange steps) {
  for (auto& [attempt, frames] : frames_) {
    for (std::vector<FrameLocation>* all : {&frames.commits, &frames.events}) {
      std::erase_if(*all, [&](const FrameLocation& at) { return at.step != kInitialStep && !steps.Contains(at.step); });
      all->shrink_to_fit();
    }
  }
  steps_ = std::vector<int64_t>();
  commits_ = std::vector<FrameLocation>();
  survey_.ForgetSteps();
}

Result<Trace> Trace::Surveyed(Trace trace) {
  STEPTAPE_TRY(trace.Survey());
  const auto says_something = [](const Attempt& attempt) {
    return attempt.info || attempt.state == RunState::kRunning || !attempt.evicted.empty() || attempt.heartbeat;
  };
  if (trace.steps_.empty() && !trace.initial_ && std::ranges::none_of(trace.attempts(), says_something)) {
    return MakeError(ErrorCode::kDamaged, "nothing in '{}' can be read: {}", trace.path(),
                     trace.gaps().empty() ? "its files are empty, or cut before their first frame"
                                          : trace.gaps().front().Describe());
  }
  return trace;
}

Status Trace::Refresh() {
  STEPTAPE_TRY(files_->Refresh());
  return Resurvey();
}

Status Trace::Resurvey() {
  loader_->ForgetSteps();
  RankSurvey before = survey_;
  Status status = Survey();
  if (!status.ok()) survey_ = std::move(before);
  if (is_whole()) BeginJoining();
  return status;
}

Status Trace::Survey() {
  STEPTAPE_TRY(survey_.Update(*files_));
  frames_.clear();
  for (const Attempt& attempt : attempts()) IndexAttempt(attempt);
  Focus(focus_);
  return {};
}

void Trace::Focus(std::optional<uint32_t> attempt) {
  focus_ = attempt;
  shown_.clear();
  evicted_.clear();
  steps_.clear();
  commits_.clear();
  initial_.reset();
  if (const Attempt* one = attempt ? FindAttempt(*attempt) : nullptr) {
    Show(*one);
    std::ranges::copy(frames_.at(one->number).drafts, std::back_inserter(commits_));
    std::ranges::sort(commits_);
  } else {
    // A job without a step hides nothing.
    const auto with_steps = std::find_if(attempts().rbegin(), attempts().rend(),
                                         [](const Attempt& each) { return each.first_step || !each.drafts.empty(); });
    const uint32_t job = (with_steps != attempts().rend() ? *with_steps : attempts().back()).job;
    for (const Attempt& each : attempts()) {
      if (each.job == job) Show(each);
    }
  }
  for (const FrameLocation& commit : commits_) steps_.push_back(commit.step);
}

void Trace::IndexAttempt(const Attempt& attempt) {
  Frames& frames = frames_[attempt.number];
  for (const Segment& segment : survey_.SegmentsOf(attempt.number)) {
    for (const FrameRef& ref : segment.index.commits) frames.commits.push_back({ref.step, segment.id, ref.offset});
    for (const FrameRef& ref : segment.index.events) frames.events.push_back({ref.step, segment.id, ref.offset});
    for (const FrameRef& ref : segment.index.programs) frames.new_programs.push_back(ref.step);
    for (const FrameRef& ref : segment.index.drafts) {
      if (!std::ranges::binary_search(attempt.drafts, ref.step)) continue;
      std::erase_if(frames.drafts, [&](const FrameLocation& earlier) { return earlier.step == ref.step; });
      frames.drafts.push_back({ref.step, segment.id, ref.offset, /*is_draft=*/true});
    }
  }
  std::vector<FrameLocation>& commits = frames.commits;
  std::ranges::sort(frames.events);
  std::ranges::sort(commits);
  const auto same_step = [](const FrameLocation& a, const FrameLocation& b) { return a.step == b.step; };
  commits.erase(std::unique(commits.begin(), commits.end(), same_step), commits.end());
  std::ranges::sort(frames.drafts);
}

void Trace::Show(const Attempt& attempt) {
  const std::vector<FrameLocation>& commits = frames_.at(attempt.number).commits;
  shown_.emplace_back(attempt.number, attempt.first_step);
  if (const std::optional<int64_t> first = attempt.first_step) {
    commits_.erase(std::ranges::lower_bound(commits_, *first, {}, &FrameLocation::step), commits_.end());
    std::erase_if(evicted_, [&](const StepRange& range) { return range.first >= *first; });
    if (!evicted_.empty()) evicted_.back().last = std::min(evicted_.back().last, *first - 1);
  }
  const std::span<const FrameLocation> initial = FramesOf(kInitialStep, commits);
  if (commits_.empty() && evicted_.empty() && (attempt.first_step || !commits.empty())) {
    initial_ = initial.empty() ? std::nullopt : std::optional(initial.front());
  }
  commits_.insert(commits_.end(), commits.begin() + std::ssize(initial), commits.end());
  evicted_.insert(evicted_.end(), attempt.evicted.begin(), attempt.evicted.end());
}

const Attempt* Trace::FindAttempt(uint32_t number) const {
  const auto found = std::ranges::lower_bound(attempts(), number, {}, &Attempt::number);
  return found != attempts().end() && found->number == number ? &*found : nullptr;
}

std::vector<const Attempt*> Trace::NewestJob() const {
  std::vector<const Attempt*> job;
  for (const Attempt& attempt : attempts()) {
    if (attempt.job == attempts().back().job) job.push_back(&attempt);
  }
  return job;
}

const SegmentInfo* Trace::InfoOf(const Step& step) const {
  const Attempt* attempt = FindAttempt(step.segment.attempt);
  return attempt != nullptr && attempt->info ? &*attempt->info : nullptr;
}

bool Trace::is_synthetic() const {
  return std::ranges::any_of(attempts(), [](const Attempt& attempt) {
    return attempt.info &&
           std::ranges::count(attempt.info->environment, kSyntheticKey, &KeyValues::value_type::first) > 0;
  });
}

std::vector<Pin> Trace::pins() const {
  std::vector<Pin> pins = survey_.ledger().pins;
  std::erase_if(pins, [this](const Pin& pin) { return !frames_.contains(pin.attempt); });
  return pins;
}

std::vector<Pin> Trace::pinned_findings() const {
  std::vector<Pin> findings = survey_.ledger().findings;
  std::erase_if(findings, [this](const Pin& pin) { return !frames_.contains(pin.attempt); });
  return findings;
}

bool Trace::IsReplaced(const Gap& gap) const {
  const int64_t earliest = gap.steps.empty() ? 0 : std::max<int64_t>(gap.steps.front(), 0);
  return std::ranges::any_of(attempts(), [&](const Attempt& later) {
    return later.number > gap.attempt && later.first_step && *later.first_step <= earliest;
  });
}

bool Trace::IsEvicted(int64_t step) const {
  const auto range = std::ranges::lower_bound(evicted_, step, {}, &StepRange::last);
  return range != evicted_.end() && range->Contains(step);
}

std::vector<StepRange> Trace::EvictedAmong(const StepSet& wanted) const {
  std::vector<StepRange> ranges = evicted_;
  std::erase_if(ranges, [&](const StepRange& range) { return !wanted.ContainsAnyOf(range.first, range.last); });
  return ranges;
}

uint32_t Trace::AttemptOf(int64_t step) const {
  const auto found = std::find_if(shown_.rbegin(), shown_.rend(),
                                  [&](const auto& shown) { return shown.second && *shown.second <= step; });
  return (found != shown_.rend() ? *found : shown_.front()).first;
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

const FrameLocation* Trace::LocateIn(uint32_t attempt, int64_t step) const {
  const auto frames = frames_.find(attempt);
  if (frames == frames_.end()) return nullptr;
  for (const std::vector<FrameLocation>* all : {&frames->second.commits, &frames->second.drafts}) {
    if (const std::span<const FrameLocation> found = FramesOf(step, *all); !found.empty()) return found.data();
  }
  return nullptr;
}

std::span<const FrameLocation> Trace::EventFrames(const FrameLocation& commit) const {
  return FramesOf(commit.step, frames_.at(commit.segment.attempt).events);
}

Result<std::shared_ptr<const Step>> Trace::LoadAt(const FrameLocation& commit) {
  STEPTAPE_ASSIGN(std::shared_ptr<const Step> own, LoadOwn(commit));
  return is_whole() ? joiner_->Join(own) : std::move(own);
}

Result<std::shared_ptr<const Step>> Trace::LoadOwn(const FrameLocation& commit) {
  const auto load_later = [&](int64_t number) -> std::shared_ptr<const Step> {
    const std::span<const FrameLocation> later = FramesOf(number, frames_.at(commit.segment.attempt).commits);
    if (later.empty()) return nullptr;
    Result<std::shared_ptr<const Step>> loaded = loader_->Read(later.front(), EventFrames(later.front()));
    return loaded.ok() ? *std::move(loaded) : nullptr;
  };
  Result<std::shared_ptr<const Step>> step = loader_->Load(commit, EventFrames(commit), load_later);
  if (!step.ok()) return Within(fmt::format("step {} is lost", FormatStep(commit.step)), step.error());
  return step;
}

Result<std::shared_ptr<const Step>> Trace::Load(int64_t step) {
  if (const FrameLocation* commit = Locate(step)) return LoadAt(*commit);
  if (const FrameLocation* draft = LocateIn(shown_.back().first, step); draft != nullptr && draft->is_draft)
    return LoadAt(*draft);
  return MakeError(ErrorCode::kNotRecorded, "step {} is not recorded in '{}'{}. Its steps are: {}", FormatStep(step),
                   path(), IsEvicted(step) ? ": it was removed to stay within the budget" : "", FormatSteps(steps_));
}

std::shared_ptr<const Step> Trace::LoadOfAttempt(uint32_t attempt, int64_t step) {
  const FrameLocation* at = LocateIn(attempt, step);
  if (at == nullptr) return nullptr;
  Result<std::shared_ptr<const Step>> loaded = LoadAt(*at);
  return loaded.ok() ? *std::move(loaded) : nullptr;
}

std::optional<OwnedTensor> Trace::LoadTensor(const Place& place) {
  std::shared_ptr<const Step> step = LoadOfAttempt(place.attempt, place.step);
  if (step == nullptr) return std::nullopt;
  const Result<Tensor> tensor = FindTensor(*step, place.tensor, place.call);
  return tensor.ok() ? std::optional(OwnedTensor{std::move(step), *tensor}) : std::nullopt;
}

std::shared_ptr<const Step> Trace::LoadPrevious(const Step& step) {
  return step.facts.previous < step.number ? LoadOfAttempt(step.segment.attempt, step.facts.previous) : nullptr;
}

std::vector<int64_t> Trace::StepsWithInitial() const {
  std::vector<int64_t> all(initial_ ? 1 : 0, kInitialStep);
  all.insert(all.end(), steps_.begin(), steps_.end());
  return all;
}

Result<std::vector<int64_t>> Trace::Select(const StepSet& wanted) const {
  std::vector<int64_t> chosen = steps_;
  std::erase_if(chosen, [&](int64_t step) { return !wanted.Contains(step); });
  const std::string missing = wanted.MissingFrom(steps_);
  if (missing.empty() && !chosen.empty()) return chosen;
  return MakeError(ErrorCode::kNotRecorded, "'{}' lacks {}. Its steps are: {}", path(),
                   missing.empty() ? "those steps" : NameSteps(missing), FormatSteps(steps_));
}

Result<Tensor> Trace::Find(const Step& step, std::string_view name, std::optional<uint32_t> call) {
  Result<Tensor> tensor = FindTensor(step, name, call);
  if (tensor.ok() || !step.layout->CallsAndSlot(name).first.empty()) return tensor;
  const std::optional<int64_t> elsewhere = FindStepWith(name);
  if (!elsewhere) return UnknownName(name);
  return MakeError(ErrorCode::kNotRecorded, "{} is not recorded in step {}. Step {} has it", name,
                   FormatStep(step.number), FormatStep(*elsewhere));
}

bool Trace::HasNewProgram(int64_t step) const {
  return std::ranges::binary_search(frames_.at(AttemptOf(step)).new_programs, step);
}

size_t Trace::EventFrameCount(int64_t step) const {
  const FrameLocation* commit = Locate(step);
  return commit == nullptr ? 0 : EventFrames(*commit).size();
}

std::vector<Event> Trace::EventsFromFrame(int64_t step, size_t first_frame) {
  std::vector<Event> all;
  for (size_t i = first_frame; i < EventFrameCount(step); ++i) {
    const Result<std::vector<Event>> events = loader_->ReadEvents(EventFrames(*Locate(step))[i]);
    if (events.ok()) all.insert(all.end(), events->begin(), events->end());
  }
  return all;
}

void Trace::ForEachEvent(const std::function<void(int64_t, const Event&)>& visit) {
  const auto visit_step = [&](const FrameLocation& commit) {
    for (const FrameLocation& frame : EventFrames(commit)) {
      const Result<std::vector<Event>> events = loader_->ReadEvents(frame);
      for (size_t i = 0; events.ok() && i < events->size(); ++i) visit(commit.step, (*events)[i]);
    }
  };
  if (initial_) visit_step(*initial_);
  std::ranges::for_each(commits_, visit_step);
}

void Trace::ForEachDistinctStep(const std::function<bool(const Step&)>& visit) {
  std::set<int64_t> first_uses;
  for (const auto& [attempt, first_step] : shown_)
    first_uses.insert(frames_.at(attempt).new_programs.begin(), frames_.at(attempt).new_programs.end());
  const std::vector<int64_t> all = StepsWithInitial();
  auto next = all.begin();
  for (const int64_t first_use : first_uses) {
    // The step that brought a program in may be lost, and then the one after it stands in.
    for (next = std::lower_bound(next, all.end(), first_use); next != all.end();) {
      const Result<std::shared_ptr<const Step>> step = LoadOwn(*Locate(*next++));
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
    if (const Result<std::shared_ptr<const Step>> step = LoadOwn(*Locate(number)); step.ok() && !visit(**step)) return;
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

std::optional<int64_t> Trace::FindStepWith(std::string_view name) {
  return FindStep([name](const Step& step) { return !step.layout->CallsAndSlot(name).first.empty(); });
}

bool Trace::Has(const Selector& pattern) {
  const auto is_picked = [&](const Entry& entry) {
    return pattern.MatchesAnySlot(entry.node->name, entry.node->outputs, entry.node->kind);
  };
  return FindStep([&](const Step& step) { return std::ranges::any_of(step.layout->entries(), is_picked); }).has_value();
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

void Trace::ScanRollUps(const std::function<bool(int64_t, int64_t)>& wanted,
                        const std::function<void(uint32_t, const RollUp&)>& visit) {
  for (const auto& level :
       {std::pair(FileKind::kCoarseRollUps, kCoarseRollUpSpan), std::pair(FileKind::kFineRollUps, kFineRollUpSpan)}) {
    for (const TraceFiles::File& file : files_->FilesOf(rank())) {
      if (file.name.kind != level.first || !frames_.contains(file.name.id.attempt) ||
          focus_.value_or(file.name.id.attempt) != file.name.id.attempt)
        continue;
      const auto is_wanted = [&](const FrameHeader& header) {
        const int64_t first = header.step - header.step % level.second;
        return header.kind == FrameKind::kRollUp && wanted(first, first + level.second - 1);
      };
      const auto visit_frame = [&](const FrameHeader& header, uint64_t, Bytes stored) -> Status {
        STEPTAPE_ASSIGN(const Bytes payload, DecodePayload(header, std::move(stored)));
        STEPTAPE_ASSIGN(const RollUp rollup, DecodeRollUp(payload));
        visit(file.name.id.attempt, rollup);
        return {};
      };
      std::vector<Gap> ignored;  // Without a roll-up its steps are read, or reported as not recorded.
      if (const auto reader = files_->Open(file.name); reader.ok())
        std::ignore = (*reader)->Scan(visit_frame, ignored, sizeof(FileHeader), is_wanted);
    }
  }
}

void Trace::ForEachRollUp(const std::function<bool(int64_t, int64_t)>& wanted, const RollUpVisitor& visit) {
  ScanRollUps(wanted, [&](uint32_t attempt, const RollUp& rollup) {
    uint64_t event_frames = 0;
    std::vector<int64_t> steps;
    for (const int64_t step : rollup.steps) {
      event_frames += FramesOf(step, frames_.at(attempt).events).size();
      const FrameLocation* commit = Locate(step);
      if (commit != nullptr && commit->segment.attempt == attempt) steps.push_back(step);
    }
    if (event_frames == rollup.event_frames) visit(rollup, steps);  // Otherwise an event came after it was written.
  });
}

void Trace::ForEachEvictedRollUp(const std::function<bool(int64_t, int64_t)>& wanted, const RollUpVisitor& visit) {
  if (evicted_.empty()) return;
  const auto has_evicted = [&](int64_t first, int64_t last) {
    const auto range = std::ranges::lower_bound(evicted_, first, {}, &StepRange::last);
    return range != evicted_.end() && range->first <= last && wanted(first, last);
  };
  ScanRollUps(has_evicted, [&](uint32_t attempt, const RollUp& rollup) {
    std::vector<int64_t> steps = rollup.steps;
    std::erase_if(steps, [&](int64_t step) { return !IsEvicted(step) || AttemptOf(step) != attempt; });
    if (!steps.empty()) visit(rollup, steps);
  });
}

std::vector<std::string> AbsentFrom(const Trace& trace, const StepSet& wanted) {
  std::vector<std::string> absent;
  for (const Gap& gap : trace.gaps()) {
    if (!trace.IsReplaced(gap)) absent.push_back(gap.Describe());
  }
  if (const std::vector<StepRange> evicted = trace.EvictedAmong(wanted); !evicted.empty())
    absent.push_back(NameSteps(FormatRanges(evicted), "was", "were") + " removed to stay within the budget");
  if (const std::string missing = wanted.MissingFrom(trace.StepsWithInitial(), trace.evicted()); !missing.empty())
    absent.push_back(NameSteps(missing, "is", "are") + " not in the trace");
  return absent;
}

}  // namespace steptape
