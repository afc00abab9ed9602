#pragma once

#include <memory>
#include <unordered_map>
#include <vector>

#include "recorder/arrangement.h"
#include "recorder/frame_file.h"

namespace steptape {

// Writes one segment. Programs and blocks of values are stored once each, and nothing refers to another segment.
class SegmentWriter {
 public:
  // Creates the steps file, which claims the segment's name: kAlreadyExists if another writer has it.
  static Result<std::shared_ptr<SegmentWriter>> Create(Destination& destination, const SegmentInfo& info);
  SegmentWriter(Destination& destination, const SegmentId& id);

  Result<BlockRef> WriteBlock(const CapturedBlock& block);
  Status WriteStep(const CapturedStep& step, const Arrangement& arrangement, std::vector<StoredValue> values);
  Status WriteLateEvents(int64_t step, const std::vector<Event>& events);
  Status WriteRollUp(FileKind level, const RollUp& rollup);
  // Writes the index. `last` says that the recorder was closed, and no segment follows.
  Status Finish(bool last);

  uint64_t size() const { return steps_.size() + values_.size(); }
  bool has_steps() const { return !index_.commits.empty(); }

 private:
  Result<uint64_t> AddProgram(const Arrangement::ProgramSlice& program, int64_t step);
  Result<uint64_t> AddEvents(int64_t step, const std::vector<Event>& events);

  FrameFile steps_;
  FrameFile values_;
  FrameFile fine_rollups_;
  FrameFile coarse_rollups_;
  SegmentIndex index_;
  std::unordered_map<ContentId, uint64_t, Hasher> program_offsets_;
  std::unordered_map<ContentId, uint64_t, Hasher> block_offsets_;
};

}  // namespace steptape
