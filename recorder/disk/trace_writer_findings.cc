// The part of TraceWriter that notes findings, and stores drafts of the steps that have one.
#include <utility>

#include "core/errors.h"
#include "recorder/disk/trace_writer.h"
#include "schema/limits.h"

namespace steptape {

// The journal comes first: it needs no room on the disk.
void TraceWriter::NoteFinding(int64_t step, const std::optional<Pin>& finding, bool is_draft) {
  const bool changed = findings_.Note(step, finding, is_draft, ExpectedSegmentOf(step));
  const Pin* gravest = findings_.gravest();
  const bool undecided = is_draft && finding && !finding->harmful;
  if (undecided || drafts_.undecided_step == step) drafts_.undecided_step = undecided ? step : kNoStep;
  drafts_.harmed_step = gravest != nullptr && gravest->harmful ? gravest->step : kMaxStep;
  if (!changed) return;
  journal_->Set(kFindingCell, gravest != nullptr ? std::optional(CellOf(*gravest)) : std::nullopt);
  if (!is_draft && findings_.is_settled() && announces_findings_) faults_.Warn(announcer_.OfFinding(*gravest));
  ledger_is_stale_ = true;
  retry_at_ = next_update_ = {};  // Its step matters most.
}

void TraceWriter::TakeDrafts(bool asked) {
  const Clock::time_point start = Clock::now();
  if (findings_.is_settled() || (!asked && start < next_draft_)) return;
  for (const std::unique_ptr<CapturedStep>& draft : drafts_.TakeDrafts(last_drafted_)) {
    if (!findings_.HasHarmfulBefore(draft->number)) TakeDraft(*draft);
  }
  next_draft_ = Clock::now() + 4 * (Clock::now() - start);  // A huge step must not keep this thread from its queue.
}

void TraceWriter::TakeDraft(CapturedStep& draft) {
  const Arrangement arrangement(draft);
  const std::optional<Pin> finding = judge_.JudgeDraft(draft, arrangement);
  if (!finding && last_drafted_ != draft.number) return;
  // Each stored draft repeats the step so far. So a later one must have another verdict, or be twice as long.
  const std::pair verdict(finding ? finding->tensor : "", finding && finding->harmful);
  if (last_drafted_ == draft.number && verdict == drafted_verdict_ && draft.nodes.size() < 2 * drafted_nodes_) return;
  last_drafted_ = finding ? draft.number : kNoStep;
  drafted_verdict_ = verdict;
  drafted_nodes_ = draft.nodes.size();
  NoteFinding(draft.number, finding, /*is_draft=*/true);
  TryWrite([&]() -> Status {
    const bool has_values = pending_.contains(draft.number);
    Commit commit = {draft.facts, {}, arrangement.order(), 0, 0, {}, std::move(draft.events)};
    STEPTAPE_TRY(AddProgramsAndSummaries(draft, arrangement, commit));
    SegmentWriter& segment = *pending_[draft.number].segment;
    // A draft may overtake many steps in the queue. Unless values tie its step to this segment, the step comes later.
    if (!has_values) pending_.erase(draft.number);
    STEPTAPE_TRY(segment.WriteDraft(draft.number, commit));
    ledger_is_stale_ |= findings_.pins().NoteLateEvent(draft.number, segment.number());
    if (!journal_->is_local()) STEPTAPE_TRY(segment.Sync());  // Another machine may be asked why the job hangs.
    return SaveLedgerIfStale();
  });
}

}  // namespace steptape
