#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <span>

#include "replayer/trace/step.h"

namespace steptape {

struct FrameLocation {
  int64_t step = 0;
  SegmentId segment;
  uint64_t offset = 0;
  bool is_draft = false;

  FrameKind frame_kind() const { return is_draft ? FrameKind::kDraft : FrameKind::kCommit; }
  auto operator<=>(const FrameLocation&) const = default;
};

// Builds steps from their frames, and caches what consecutive steps share. Not thread-safe.
class StepLoader {
 public:
  explicit StepLoader(std::shared_ptr<TraceFiles> files) : files_(std::move(files)) {}

  // Reads the step whose commit is `at`. Fails if that or a program is lost. Lost summaries or events only make the
  // step incomplete.
  Result<std::shared_ptr<const Step>> Read(const FrameLocation& at, std::span<const FrameLocation> event_frames);
  // The same, through a cache, and with the parameters that a trigger kept for it in a later step. `read_later` gives
  // that step, or null.
  Result<std::shared_ptr<const Step>> Load(const FrameLocation& at, std::span<const FrameLocation> event_frames,
                                           const std::function<std::shared_ptr<const Step>(int64_t)>& read_later);
  // For when steps may have got more events.
  void ForgetSteps() { recent_.clear(); }
  Result<std::vector<Event>> ReadEvents(const FrameLocation& frame);
  Result<std::shared_ptr<const Program>> ProgramAt(const FrameReader& file, const SegmentId& segment, uint64_t offset);

 private:
  Result<std::shared_ptr<Step>> Build(const FrameLocation& at, std::span<const FrameLocation> event_frames);
  Status ReadSummaries(const FrameReader& file, uint64_t offset, Step& step);
  Result<std::shared_ptr<const Placement>> PlacementOf(const std::string& text);
  Result<std::shared_ptr<const Layout>> LayoutOf(const FrameReader& file, const Step& step, Commit& commit);

  std::shared_ptr<TraceFiles> files_;
  // By content, so that segments and ranks share their programs, and with those their layouts.
  std::map<std::pair<SegmentId, uint64_t>, ContentId> program_ids_;
  std::unordered_map<ContentId, std::shared_ptr<const Program>, Hasher> programs_;
  StringMap<std::shared_ptr<const Placement>> placements_;  // By text.
  std::deque<std::shared_ptr<const Layout>> layouts_;
  std::deque<std::pair<FrameLocation, std::shared_ptr<const Step>>> recent_;
};

}  // namespace steptape
