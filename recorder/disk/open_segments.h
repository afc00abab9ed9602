#pragma once

#include <map>
#include <memory>
#include <set>

#include "recorder/disk/job_queue.h"
#include "recorder/disk/ring.h"
#include "schema/segment_writer.h"

namespace steptape {

inline constexpr std::string_view kWriteFailed = "a write failed";

// The segments that an attempt is writing: the newest, and older ones that wait for the commit of a step.
class OpenSegments {
 public:
  // A step that has blocks but no commit yet. It holds their segment open, because its commit must go there too.
  struct PendingStep {
    std::shared_ptr<SegmentWriter> segment;
    std::map<uint32_t, std::vector<BlockRef>> blocks_by_row;
    std::map<uint32_t, std::string_view> lost_rows;  // With the cause.
  };

  OpenSegments(Ring& ring, SegmentInfo info, const RecorderOptions& options);

  // False before the first OpenNext, and after Abandon.
  bool is_open() const { return newest_ != nullptr; }
  SegmentWriter& newest() { return *newest_; }
  Status OpenNext();
  // For after a failed write. A file may end in part of a frame then, so nothing more is appended to any of them.
  void Abandon();
  Status Sync();
  // Ends the attempt's last segment, once all steps are released. Returns its number.
  Result<uint32_t> FinishLast();

  // These two make the step pending. SegmentOf begins a new segment if the newest is full.
  PendingStep& Pending(int64_t step) { return pending_[step]; }
  Result<SegmentWriter*> SegmentOf(int64_t step);
  uint32_t ExpectedSegmentOf(int64_t step) const;
  bool IsPending(int64_t step) const { return pending_.contains(step); }
  bool has_pending_steps() const { return !pending_.empty(); }
  // For a step that has no blocks.
  void Forget(int64_t step) { pending_.erase(step); }
  // Lets go of `step` and of the earlier ones that are not open, and finishes the segments that only they held.
  Status ReleaseStepsUpTo(const CapturedStep& step);

 private:
  Status FinishIfUnused(const std::shared_ptr<SegmentWriter>& segment);

  Ring& ring_;
  SegmentInfo info_;  // Of the next segment.
  const uint64_t segment_bytes_;
  const uint64_t memory_for_bases_;
  std::shared_ptr<SegmentWriter> newest_;
  std::map<int64_t, PendingStep> pending_;
  std::set<uint32_t> unfinished_;
};

}  // namespace steptape
