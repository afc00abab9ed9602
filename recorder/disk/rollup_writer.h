#pragma once

#include "recorder/disk/rollup_builder.h"
#include "schema/limits.h"
#include "schema/segment_writer.h"

namespace steptape {

// Keeps an attempt's fine and coarse roll-ups, and writes each to the given segment when its window is over.
class RollUpWriter {
 public:
  Status AddStep(const CapturedStep& step, const Arrangement& arrangement, SegmentWriter& segment);
  void AddLateEvents(int64_t step, const std::vector<Event>& events);
  // Writes the windows that are under way.
  Status Finish(SegmentWriter& segment);

 private:
  Status FinishFine(SegmentWriter& segment);

  RollUpBuilder fine_{kFineRollUpSpan};
  RollUpBuilder coarse_{kCoarseRollUpSpan};
};

}  // namespace steptape
