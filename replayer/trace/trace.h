#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "replayer/trace/segment.h"
#include "replayer/trace/step_loader.h"

namespace steptape {

struct TraceOptions {
  // By default the lowest there is.
  std::optional<uint32_t> rank = {};
  // By default all of them, each replacing the earlier ones from its first step on.
  std::optional<uint32_t> attempt = {};
  // Smaller files are checked in full when the trace is opened, and larger ones as they are read.
  uint64_t trust_index_from = 8 << 20;
  FileSystem* file_system = nullptr;
};

struct Attempt {
  uint32_t number = 0;
  std::optional<SegmentInfo> info;
  bool finished = false;       // Its recorder was closed. If not, it is still running, or died, or its end was cut off.
  std::vector<int64_t> steps;  // All that it recorded, including those that a later attempt replaces.
};

// One rank of a trace, as it was when opened. Opening reads indexes only, and steps are read on demand. Neither it nor
// its steps are thread-safe: open one for each thread.
class Trace {
 public:
  static Result<Trace> Open(const std::string& path, const TraceOptions& options = {});

  const std::string& path() const { return files_->directory(); }
  const std::vector<TraceFiles::File>& files() const { return files_->files(); }
  uint32_t rank() const { return rank_; }
  std::vector<uint32_t> ranks() const;
  const std::vector<Attempt>& attempts() const { return attempts_; }
  // The damage that opening found.
  const std::vector<Gap>& gaps() const { return gaps_; }
  // Whether a later attempt replaces all that the gap may have held.
  bool IsReplaced(const Gap& gap) const;

  // The complete steps, ascending, without kInitialStep.
  const std::vector<int64_t>& steps() const { return steps_; }
  // Whether the state before the first of them was recorded.
  bool has_initial() const { return initial_.has_value(); }

  std::vector<int64_t> StepsWithInitial() const;
  // Whether the step is the first of these that its attempt recorded.
  bool BeginsAttempt(int64_t step) const;

  // Fails with kNotRecorded if the trace has no such step, or with kDamaged.
  Result<std::shared_ptr<const Step>> Load(int64_t step);
  // The step whose end state `step` began with, or null if that is not recorded.
  std::shared_ptr<const Step> LoadPrevious(const Step& step);
  // The state that the step's attempt began with, or null.
  std::shared_ptr<const Step> LoadInitialOf(const Step& step) {
    return LoadOfAttempt(step.segment.attempt, kInitialStep);
  }
  // FindTensor, with errors that know the whole trace: kNotRecorded for a name that other steps have, and kNotFound
  // with the nearest names for one that none has.
  Result<Tensor> Find(const Step& step, std::string_view name, std::optional<uint32_t> call);
  // Reads no summaries, and skips damaged frames.
  void ForEachEvent(const std::function<void(int64_t step, const Event& event)>& visit);

  // Visits enough steps for every call of every node in the trace to occur in one, while `visit` returns true. Skips
  // steps that are damaged.
  void ForEachDistinctStep(const std::function<bool(const Step&)>& visit);
  // The first of those that has something.
  std::optional<int64_t> FindStep(const std::function<bool(const Step&)>& has);
  // The name of every node.
  std::vector<std::string> Names();
  // An error that suggests the nearest names.
  Error UnknownName(std::string_view name);

  // Visits the roll-ups that tell the whole truth about their steps, coarse ones first, with those steps that have not
  // been replaced. `wanted` gets the range of step numbers that a roll-up may span, and can spare reading it.
  using RollUpVisitor = std::function<void(const RollUp& rollup, const std::vector<int64_t>& steps)>;
  void ForEachRollUp(const std::function<bool(int64_t first, int64_t last)>& wanted, const RollUpVisitor& visit);

 private:
  // The frames of one attempt, sorted by step.
  struct Frames {
    std::vector<FrameLocation> commits;
    std::vector<FrameLocation> events;
    std::vector<int64_t> new_programs;
  };

  explicit Trace(std::shared_ptr<TraceFiles> files) : files_(files), loader_(std::move(files)) {}
  Status ReadSegments(const TraceOptions& options);
  void AddAttempt(std::vector<Segment> segments);
  void MergeAttempts();
  void NoteStepsCutOff();
  const FrameLocation* Locate(int64_t step) const;
  std::span<const FrameLocation> EventFrames(const FrameLocation& commit) const;
  Result<std::shared_ptr<const Step>> LoadAt(const FrameLocation& commit);
  std::shared_ptr<const Step> LoadOfAttempt(uint32_t attempt, int64_t step);

  std::shared_ptr<TraceFiles> files_;
  StepLoader loader_;
  uint32_t rank_ = 0;
  std::vector<Attempt> attempts_;
  std::map<uint32_t, Frames> frames_;
  std::vector<Gap> gaps_;
  std::set<SegmentId> unended_;  // The segments without an end frame.
  std::vector<int64_t> steps_;
  std::vector<FrameLocation> commits_;  // One for each of steps_.
  std::optional<FrameLocation> initial_;
};

}  // namespace steptape
