#include "replayer/timeline/moment.h"

#include <utility>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"

namespace steptape {

Moment MomentAfter(int64_t step, const Entry& entry) {
  return {step, step == kInitialStep || IsHeld(entry.node->kind) ? Moment::kEnded : entry.position + 1};
}

Result<Moment> MomentAfter(Trace& trace, int64_t step, std::string_view op, std::optional<uint32_t> call) {
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> loaded, trace.Load(step));
  const auto [calls, slot] = loaded->layout->CallsAndSlot(op);
  if (call.value_or(0) < calls.size() && (slot == 0 || slot < calls[call.value_or(0)]->node->outputs))
    return MomentAfter(step, *calls[call.value_or(0)]);
  return trace.Find(*loaded, op, call).error();
}

Result<Moment> MomentAfter(Trace& trace, const Place& place) {
  const Result<std::shared_ptr<const Step>> step = trace.Load(place.step);
  const uint32_t attempt = step.ok() ? (*step)->segment.attempt : trace.AttemptOf(place.step);
  if (!place.whole && place.rank != trace.rank())
    return Invalid("that place is on rank {}. Open that rank to go there", place.rank);
  if (place.attempt != attempt)
    return Invalid("that place is in attempt {}. Open that attempt to go there", place.attempt);
  if (place.step == kInitialStep) return Moment();
  return MomentAfter(trace, place.step, place.tensor, place.call);
}

Result<Moment> ParseMoment(Trace& trace, std::string_view text) {
  const auto [first, op] = SplitWord(text);
  const std::string word = Lowercase(first);
  if (op.empty() && (word == "start" || word == "initial")) return Moment();
  const std::optional<int64_t> number =
      word == "end" && !trace.steps().empty() ? trace.steps().back() : ParseInteger(word);
  if (!number || *number < 0) return Invalid("'{}' is not a place. Write STEP, STEP OP, start or end", Trim(text));
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(*number));
  if (op.empty()) return Moment{*number};
  if (const auto place = ParseInteger(op); place && step->layout->Calls(op).empty()) {
    const size_t ops = step->layout->ops().size();
    if (*place < 1 || std::cmp_greater(*place, ops)) return Invalid("step {} has {}", *number, Counted(ops, "op"));
    return Moment{*number, static_cast<uint32_t>(*place)};
  }
  const auto [name, call] = SplitCall(op, step.get());
  return MomentAfter(trace, *number, name, call);
}

NameAndCall SplitCall(std::string_view text, const Step* step) {
  const auto is_name = [step](std::string_view name) {
    return step != nullptr && !step->layout->CallsAndSlot(name).first.empty();
  };
  if (is_name(text)) return {text, {}};
  text = Unquote(text);
  const size_t mark = text.rfind('#');
  const int64_t call = mark == std::string_view::npos ? -1 : ParseInteger(text.substr(mark + 1)).value_or(-1);
  if (is_name(text) || call < 0 || call >= Moment::kEnded) return {text, {}};
  return {Unquote(text.substr(0, mark)), static_cast<uint32_t>(call)};
}

}  // namespace steptape
