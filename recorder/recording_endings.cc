#include "recorder/environment.h"
#include "recorder/recording.h"

namespace steptape {

void Recording::AwaitDraft(Slot& slot, Lock& lock) {
  const KnownNode* known = std::exchange(slot.awaited, nullptr);
  if (known == nullptr) return;
  bool served = false;
  {
    const Borrowed borrowed(*this, slot, lock);
    served = writer_.AwaitDrafts();
  }
  // If the run dies now, the journal at least shows that the trace lacks something that may matter.
  const Node& op = known->node;
  if (served || std::exchange(slot.has_unjudged, true)) return;
  journal().Set(kUnjudgedCell, CellView{0, Mark::kUnjudged, slot.number, 0, op.phase, op.name, op.type, op.source});
}

std::vector<std::unique_ptr<CapturedStep>> Recording::MakeDrafts(int64_t step_with_finding) {
  std::vector<std::unique_ptr<CapturedStep>> made;
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots_) {
    if (!slot.step || slot.ending || slot.number == kInitialStep) continue;
    if (slot.draft.Take(slot.step->op_count(), slot.number == step_with_finding)) made.push_back(slot.step->Draft());
  }
  return made;
}

void Recording::NoteEarlyEnd(const EarlyEnd& end) {
  constexpr size_t kMaxMessageBytes = 2000, kMaxOtherBytes = 400;
  const std::lock_guard lock(mutex_);
  if (closed_) return;
  Ending ending = {static_cast<Ending::Cause>(end.cause),
                   end.type.substr(0, kMaxOtherBytes),
                   end.message.substr(0, kMaxMessageBytes),
                   end.source.substr(end.source.size() - std::min(end.source.size(), kMaxOtherBytes)),
                   end.follows_peer,
                   last_begun_,
                   NowNs()};
  std::optional<Cell> last = journal().Latest();
  if (last && last->mark == Mark::kStepEnded) last = interrupted_at_;
  if (last && last->mark == Mark::kOpBegan && end.inside_op) {
    ending.step = last->step;
    std::tie(ending.op, ending.op_type, ending.op_source, ending.phase) =
        std::tie(last->name, last->type, last->source, last->phase);
  }
  journal().Set(kEndingCell, CellOf(ending));
  writer_.queue().PushAnyway(std::move(ending));
}

}  // namespace steptape
