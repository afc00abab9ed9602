#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "recorder/rollup_builder.h"
#include "recorder/segment_writer.h"

namespace steptape {

// Turns jobs into the segments of one attempt. One thread at a time may use it; the counters are for any thread.
class TraceWriter {
 public:
  // Takes the next free attempt of this rank, and writes the head of its first segment.
  static Result<std::unique_ptr<TraceWriter>> Create(const std::string& path, const RecorderOptions& options);
  TraceWriter(FileSystem& file_system, std::string directory, SegmentInfo info, uint64_t segment_bytes);

  // After an error nothing more may be written: the file may end in part of a frame.
  Status Write(Job& job);
  Status Close();

  uint32_t attempt() const { return info_.id.attempt; }
  uint64_t steps_written() const { return steps_written_; }
  uint64_t bytes_written() const { return destination_.bytes_written; }

 private:
  // A step that has blocks on disk but no commit. It holds their segment open, because its commit must go there too.
  struct PendingStep {
    std::shared_ptr<SegmentWriter> segment;
    std::map<uint32_t, std::vector<BlockRef>> blocks_by_row;
  };
  using PendingSteps = std::map<int64_t, PendingStep>;

  Status ClaimAttempt(IfExists if_exists);
  Result<PendingSteps::iterator> Pending(int64_t step);
  Status Release(PendingSteps::iterator step);
  Status WriteBlock(const CapturedBlock& block);
  Status WriteStep(CapturedStep& step);
  Status WriteLateEvent(LateEvent& late);
  Status FinishFineRollUp();

  Destination destination_;
  SegmentInfo info_;
  const uint64_t segment_bytes_;
  std::shared_ptr<SegmentWriter> segment_;
  PendingSteps pending_;
  RollUpBuilder fine_{kFineRollUpSpan};
  RollUpBuilder coarse_{kCoarseRollUpSpan};
  std::atomic<uint64_t> steps_written_ = 0;
};

}  // namespace steptape
