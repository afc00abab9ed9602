#pragma once

#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "schema/value_writer.h"

namespace steptape {

// Writes one segment, which refers to no other. After an error nothing more may be written: a file may end in part of a
// frame.
class SegmentWriter {
 public:
  // Creates the steps file.
  static Result<std::shared_ptr<SegmentWriter>> Create(Destination& destination, const SegmentInfo& info,
                                                       uint64_t memory_for_bases);
  SegmentWriter(Destination& destination, const SegmentId& id, uint64_t memory_for_bases);

  ValueWriter& values() { return values_; }

  // These three buffer a frame, and return the offset by which a commit names it.
  Result<uint64_t> AddProgram(int64_t step, const ContentId& id, const std::function<Program()>& make);
  Result<uint64_t> AddSummaries(int64_t step, const TensorTable& tensors);
  Result<uint64_t> AddEvents(int64_t step, const std::vector<Event>& events);
  Status WriteCommit(int64_t step, const Commit& commit);

  // A step as far as it has got. Its commit, or a later draft, takes its place.
  Status WriteDraft(int64_t step, const Commit& draft);
  Status WriteLateEvents(int64_t step, const std::vector<Event>& events);
  Status WriteRollUp(FileKind level, const RollUp& rollup);
  // Of what no commit has written yet.
  Status Flush() { return steps_.Flush(); }
  Status Sync();
  // Writes the index. `last` says that the recorder was closed, and no segment follows.
  Status Finish(bool last);

  uint32_t number() const { return number_; }
  uint64_t size() const { return steps_.size() + values_.file().size(); }
  uint64_t steps_size() const { return steps_.size(); }
  bool empty() const { return index_.commits.empty() && index_.events.empty() && index_.drafts.empty(); }

 private:
  struct StoredProgram {
    uint64_t offset;
    uint32_t uses;
  };

  uint32_t number_;
  FrameFile steps_;
  ValueWriter values_;
  FrameFile fine_rollups_;
  FrameFile coarse_rollups_;
  SegmentIndex index_;
  std::unordered_map<ContentId, StoredProgram, Hasher> programs_;
};

}  // namespace steptape
