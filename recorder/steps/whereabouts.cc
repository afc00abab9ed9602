#include "recorder/steps/whereabouts.h"

#include <fmt/core.h>

#include <algorithm>

#include "recorder/base/environment.h"

namespace steptape {

void Whereabouts::NotePosition(const OpStart& op, bool ended) {
  const StepLock lock = book_.Lock();
  const Slot* slot = book_.Current();
  if (slot == nullptr || !slot->step) return;
  book_.journal().Note({0, ended ? Mark::kOpFinished : Mark::kOpBegan, slot->number, slot->step->op_count(), op.phase,
                        op.name, op.type, op.source});
}

void Whereabouts::BeginCollective(const OpStart& op, const Collective& collective) {
  const StepLock lock = book_.Lock();
  if (!book_.closed()) NoteCollective(op, collective, book_.last_begun());
}

void Whereabouts::NoteCollective(const OpStart& op, const Collective& collective, int64_t step) {
  const std::string name = fmt::format("{} {}", collective.ranks, collective.group);
  book_.journal().NoteCollective({0, Mark::kCollective, step, std::clamp<int64_t>(collective.sequence, 0, kMaxStep),
                                  op.phase, name, op.type, op.source});
}

void Whereabouts::NoteRecord(const Slot& slot, const OpRecord& op) {
  if (IsHeld(op.kind)) return;
  book_.journal().Note(
      {0, Mark::kOpFinished, slot.number, slot.step->op_count(), op.phase, op.name, op.type, op.origin.source});
  if (op.collective != nullptr && !op.collective->completed)
    NoteCollective({op.name, op.type, op.phase, op.origin.source}, *op.collective, slot.number);
}

void Whereabouts::NoteStepEnd(const Slot& slot, bool interrupted) {
  interrupted_at_ = interrupted ? book_.journal().Latest() : std::nullopt;
  // A step may be ended inside the next, which is where the thread really is.
  if (book_.Current() == &slot) book_.journal().Note({.mark = Mark::kStepEnded, .step = slot.number});
}

void Whereabouts::NoteEarlyEnd(const EarlyEnd& end) {
  constexpr size_t kMaxMessageBytes = 2000, kMaxOtherBytes = 400;
  const StepLock lock = book_.Lock();
  if (book_.closed()) return;
  Ending ending = {static_cast<Ending::Cause>(end.cause),
                   end.type.substr(0, kMaxOtherBytes),
                   end.message.substr(0, kMaxMessageBytes),
                   end.source.substr(end.source.size() - std::min(end.source.size(), kMaxOtherBytes)),
                   end.follows_peer,
                   book_.last_begun(),
                   NowNs()};
  ending.lines = {end.source_text.substr(0, kMaxOtherBytes), end.user_source.substr(0, kMaxNameBytes),
                  end.user_text.substr(0, kMaxOtherBytes)};
  std::optional<Cell> last = book_.journal().Latest();
  if (last && last->mark == Mark::kStepEnded) last = interrupted_at_;
  if (last && last->mark == Mark::kOpBegan && end.inside_op) {
    ending.step = last->step;
    std::tie(ending.op, ending.op_type, ending.op_source, ending.phase) =
        std::tie(last->name, last->type, last->source, last->phase);
  }
  book_.journal().Set(kEndingCell, CellOf(ending));
  book_.writer().queue().PushAnyway(std::move(ending));
}

}  // namespace steptape
