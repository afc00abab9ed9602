#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/selector.h"
#include "replayer/trace/rank_survey.h"
#include "replayer/trace/roster.h"
#include "replayer/trace/step_loader.h"

namespace steptape {

class Joiner;

// One rank of a trace, as it was when opened or refreshed. Opening reads indexes only, and steps are read on demand.
// Neither it nor its steps are thread-safe: open one for each thread.
class Trace {
 public:
  static Result<Trace> Open(const std::string& path, const TraceOptions& options = {});
  static Result<Trace> Open(std::shared_ptr<TraceFiles> files, const TraceOptions& options);
  // Another rank, for the same thread. It shares this one's files and programs.
  Result<Trace> OpenPeer(uint32_t rank) const;
  // A copy that joins no tensors.
  Trace AsOneRank() const;
  // Frees the index of all other steps but the initial one. Afterwards it is good for LoadOfAttempt alone.
  void IndexOnly(StepRange steps);
  // From here on it shows this attempt alone, with its drafts as steps. Without one, it shows again what it did at
  // first.
  void Focus(std::optional<uint32_t> attempt);
  // From here on it reads whole tensors.
  void BeginJoining();
  // Takes in what a running recorder has written and removed since. Steps that have been loaded stay valid.
  Status Refresh();
  // The same, if its files have just been refreshed.
  Status Resurvey();

  const std::string& path() const { return files_->directory(); }
  const std::vector<TraceFiles::File>& files() const { return files_->files(); }
  // Of all ranks.
  uint64_t bytes() const { return files_->bytes(); }
  uint32_t rank() const { return survey_.rank(); }
  std::vector<uint32_t> ranks() const { return files_->ranks(); }
  size_t rank_count() const { return files_->ranks().size(); }
  // The ranks of its run when it was opened, or only the one that the options named.
  const Roster& roster() const { return *roster_; }
  // A sentence for each folder whose files of some ranks are left out.
  const std::vector<std::string>& left_out() const { return files_->left_out(); }
  // Whether a `steptape record` has begun since the newest attempt did, and has recorded nothing.
  // Only the lowest rank says so, and not for an attempt that was asked for by number.
  bool HasUnrecordedCommand() const;
  bool HasRank(uint32_t rank) const { return !files_->FilesOf(rank).empty(); }
  bool is_whole() const { return joiner_ != nullptr; }
  const std::vector<Attempt>& attempts() const { return survey_.attempts(); }
  // Those of the job that the latest attempt belongs to.
  std::vector<const Attempt*> NewestJob() const;
  // Null if it has none of that number.
  const Attempt* FindAttempt(uint32_t number) const;
  // How the step's attempt described itself. Null if that is lost.
  const SegmentInfo* InfoOf(const Step& step) const;
  // Whether `steptape synth` made it.
  bool is_synthetic() const;
  // The triggers whose steps are held against the budget, oldest first.
  std::vector<Pin> pins() const;
  // The NaNs and Infs that the recorder found, and whose steps it holds likewise.
  std::vector<Pin> pinned_findings() const;
  // The damage that opening found.
  const std::vector<Gap>& gaps() const { return survey_.gaps(); }
  // Whether a later attempt replaces all that the gap may have held.
  bool IsReplaced(const Gap& gap) const;

  // The complete steps, ascending, without kInitialStep.
  const std::vector<int64_t>& steps() const { return steps_; }
  // Where the ring has removed steps that would be among them.
  const std::vector<StepRange>& evicted() const { return evicted_; }
  // Those that hold a wanted step.
  std::vector<StepRange> EvictedAmong(const StepSet& wanted) const;
  // Whether the state before the first of them was recorded.
  bool has_initial() const { return initial_.has_value(); }

  std::vector<int64_t> StepsWithInitial() const;
  // Fails with kNotRecorded unless it has some of them, and all that are named.
  Result<std::vector<int64_t>> Select(const StepSet& wanted) const;
  // Whether the step is the first of these that its attempt recorded.
  bool BeginsAttempt(int64_t step) const;
  // Whether a program is first used in the step, or first in its file.
  bool HasNewProgram(int64_t step) const;
  // The attempt that has this step, or had it.
  uint32_t AttemptOf(int64_t step) const;

  // Fails with kNotRecorded if the trace has no such step, or with kDamaged. For a step that never ended it gives the
  // draft, if there is one.
  Result<std::shared_ptr<const Step>> Load(int64_t step);
  // The step whose end state `step` began with, or null if that is not recorded.
  std::shared_ptr<const Step> LoadPrevious(const Step& step);
  // Even if a later attempt has replaced it. Null if it is not recorded.
  std::shared_ptr<const Step> LoadOfAttempt(uint32_t attempt, int64_t step);
  // The tensor at a place of this rank, in the place's attempt. Nothing if it is not recorded.
  std::optional<OwnedTensor> LoadTensor(const Place& place);
  // The state that the step's attempt began with, or null.
  std::shared_ptr<const Step> LoadInitialOf(const Step& step) {
    return LoadOfAttempt(step.segment.attempt, kInitialStep);
  }
  // FindTensor, with errors that know the whole trace: kNotRecorded for a name that other steps have, and kNotFound
  // with the nearest names for one that none has.
  Result<Tensor> Find(const Step& step, std::string_view name, std::optional<uint32_t> call);
  // A step gets more of these as events come after its end.
  size_t EventFrameCount(int64_t step) const;
  std::vector<Event> EventsFromFrame(int64_t step, size_t first_frame);
  // Reads no summaries, and skips damaged frames.
  void ForEachEvent(const std::function<void(int64_t step, const Event& event)>& visit);

  // Visits enough steps for every call of every node in the trace to occur in one, while `visit` returns true. Skips
  // steps that are damaged, and joins no tensors.
  void ForEachDistinctStep(const std::function<bool(const Step&)>& visit);
  // The first of those that has something.
  std::optional<int64_t> FindStep(const std::function<bool(const Step&)>& has);
  // The first of those that has NAME or NAME:SLOT.
  std::optional<int64_t> FindStepWith(std::string_view name);
  // Whether any step has a node that the pattern picks.
  bool Has(const Selector& pattern);
  // The name of every node.
  std::vector<std::string> Names();
  // An error that suggests the nearest names.
  Error UnknownName(std::string_view name);

  // Visits the roll-ups that tell the whole truth about their steps, coarse ones first, with those steps that have not
  // been replaced. `wanted` gets the range of step numbers that a roll-up may span, and can spare reading it.
  using RollUpVisitor = std::function<void(const RollUp& rollup, const std::vector<int64_t>& steps)>;
  void ForEachRollUp(const std::function<bool(int64_t first, int64_t last)>& wanted, const RollUpVisitor& visit);
  // The same for the roll-ups that have evicted steps, with those.
  void ForEachEvictedRollUp(const std::function<bool(int64_t first, int64_t last)>& wanted, const RollUpVisitor& visit);

 private:
  // The frames of one attempt, sorted by step.
  struct Frames {
    std::vector<FrameLocation> commits;
    std::vector<FrameLocation> drafts;  // The last of each step that has no commit.
    std::vector<FrameLocation> events;
    std::vector<int64_t> new_programs;
  };

  Trace(std::shared_ptr<TraceFiles> files, std::shared_ptr<StepLoader> loader, std::shared_ptr<const Roster> roster,
        RankSurvey survey)
      : files_(std::move(files)), loader_(std::move(loader)), roster_(std::move(roster)), survey_(std::move(survey)) {}
  static Result<Trace> Surveyed(Trace trace);
  Result<std::shared_ptr<const Step>> LoadOwn(const FrameLocation& commit);
  Status Survey();
  void IndexAttempt(const Attempt& attempt);
  void Show(const Attempt& attempt);
  const FrameLocation* LocateIn(uint32_t attempt, int64_t step) const;
  bool IsEvicted(int64_t step) const;
  void ScanRollUps(const std::function<bool(int64_t, int64_t)>& wanted,
                   const std::function<void(uint32_t attempt, const RollUp&)>& visit);
  const FrameLocation* Locate(int64_t step) const;
  std::span<const FrameLocation> EventFrames(const FrameLocation& commit) const;
  Result<std::shared_ptr<const Step>> LoadAt(const FrameLocation& commit);

  std::shared_ptr<TraceFiles> files_;
  std::shared_ptr<StepLoader> loader_;
  std::shared_ptr<const Roster> roster_;
  std::shared_ptr<Joiner> joiner_;  // Null unless it reads whole tensors.
  RankSurvey survey_;
  std::map<uint32_t, Frames> frames_;
  std::optional<uint32_t> focus_;
  std::vector<std::pair<uint32_t, std::optional<int64_t>>> shown_;  // Each attempt, and its first step.
  std::vector<StepRange> evicted_;
  std::vector<int64_t> steps_;
  std::vector<FrameLocation> commits_;  // One for each of steps_.
  std::optional<FrameLocation> initial_;
};

// A sentence for each gap, and for the wanted steps that were evicted or never recorded.
std::vector<std::string> AbsentFrom(const Trace& trace, const StepSet& wanted);

}  // namespace steptape
