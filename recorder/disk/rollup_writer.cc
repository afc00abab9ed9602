#include "recorder/disk/rollup_writer.h"

#include <optional>

#include "core/errors.h"

namespace steptape {

Status RollUpWriter::AddStep(const CapturedStep& step, const Arrangement& arrangement, SegmentWriter& segment) {
  if (!fine_.Takes(step.number)) STEPTAPE_TRY(FinishFine(segment));
  fine_.AddStep(step, arrangement);
  if (!step.events.empty()) fine_.AddEvents(step.number, step.events);
  return {};
}

void RollUpWriter::AddLateEvents(int64_t step, const std::vector<Event>& events) {
  fine_.AddEvents(step, events);
  coarse_.AddLateEvents(step, events);
}

Status RollUpWriter::Finish(SegmentWriter& segment) {
  if (!fine_.empty()) STEPTAPE_TRY(FinishFine(segment));
  return coarse_.empty() ? Status() : segment.WriteRollUp(FileKind::kCoarseRollUps, coarse_.Finish());
}

Status RollUpWriter::FinishFine(SegmentWriter& segment) {
  const RollUp fine = fine_.Finish();
  const std::optional<RollUp> coarse =
      coarse_.Takes(fine.steps.front()) ? std::nullopt : std::optional(coarse_.Finish());
  coarse_.AddRollUp(fine);
  if (coarse) STEPTAPE_TRY(segment.WriteRollUp(FileKind::kCoarseRollUps, *coarse));
  return segment.WriteRollUp(FileKind::kFineRollUps, fine);
}

}  // namespace steptape
