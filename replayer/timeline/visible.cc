#include "replayer/timeline/visible.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {
namespace {

uint32_t SlotOf(const Step& step, std::string_view name) { return step.layout->CallsAndSlot(name).second; }

Result<OwnedTensor> Own(Trace& trace, const std::shared_ptr<const Step>& step, std::string_view name,
                        std::optional<uint32_t> call) {
  STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, name, call));
  return OwnedTensor{step, tensor};
}

std::optional<OwnedTensor> OutputIfRun(const Timeline& timeline, const Entry& op, uint32_t slot) {
  if (!timeline.HasRun(op) || slot >= op.node->outputs) return std::nullopt;
  return OwnedTensor{timeline.step(), Tensor(*timeline.step(), op, slot)};
}

std::string_view NameOf(const Subject& subject, const Entry& entry) {
  return subject.name.empty() ? entry.node->name : subject.name;
}

}  // namespace

Result<const Entry*> EntryOf(Trace& trace, const Timeline& timeline, const Subject& subject) {
  if (subject.name.empty()) {
    if (timeline.current_op() == nullptr) return Invalid("no op has just run here, so name a tensor");
    return timeline.current_op();
  }
  const Step* step = timeline.step().get();
  const std::span<const Entry* const> calls =
      step != nullptr ? step->layout->CallsAndSlot(subject.name).first : std::span<const Entry* const>();
  if (calls.empty() && timeline.at_start()) {
    if (!trace.FindStepWith(subject.name)) return trace.UnknownName(subject.name);
    return MakeError(ErrorCode::kNotRecorded, "{} has no recorded value before the first step", subject.name);
  }
  if (subject.call.value_or(0) >= calls.size()) return trace.Find(*step, subject.name, subject.call).error();
  if (subject.call) return calls[*subject.call];
  const auto latest = std::find_if(calls.rbegin(), calls.rend(), [&](const Entry* call) {
    return IsHeld(call->node->kind) || timeline.HasRun(*call);
  });
  return latest != calls.rend() ? *latest : calls.front();
}

Result<OwnedTensor> CurrentValue(Trace& trace, const Timeline& timeline, const Subject& subject) {
  STEPTAPE_ASSIGN(const Entry* entry, EntryOf(trace, timeline, subject));
  const std::string_view name = NameOf(subject, *entry);
  const int64_t number = timeline.step()->number;
  if (!IsHeld(entry->node->kind) || entry->node->kind == Kind::kBefore) {
    if (entry->node->kind != Kind::kBefore && !timeline.HasRun(*entry))
      return Invalid("{} has not run yet in step {}", name, number);
    return Own(trace, timeline.step(), name, entry->call);
  }
  const std::shared_ptr<const Step> state = timeline.held_state();
  if (state == nullptr)
    return MakeError(ErrorCode::kNotRecorded, "the value with which {} began step {} is not recorded", name, number);
  return Own(trace, state, name, {});
}

Result<OwnedTensor> PreviousValue(Trace& trace, const Timeline& timeline, const Subject& subject) {
  STEPTAPE_ASSIGN(const Entry* entry, EntryOf(trace, timeline, subject));
  const std::string_view name = NameOf(subject, *entry);
  const bool held = IsHeld(entry->node->kind);
  const std::shared_ptr<const Step> before = timeline.previous_state(held);
  if (before == nullptr)
    return MakeError(ErrorCode::kNotRecorded, "no value of {} is recorded for the step before", name);
  return Own(trace, before, name, held ? std::nullopt : std::optional(entry->call));
}

Result<std::vector<Neighbour>> InputsOf(Trace& trace, const Timeline& timeline, const Subject& subject) {
  STEPTAPE_ASSIGN(const Entry* user, EntryOf(trace, timeline, subject));
  const Step& step = *timeline.step();
  std::vector<Neighbour> inputs;
  for (const Edge& edge : user->node->inputs) {
    Neighbour& input = inputs.emplace_back(Neighbour{edge.tensor, step.layout->Resolve(edge, *user), {}});
    if (input.entry == nullptr) continue;
    if (!IsHeld(input.entry->node->kind)) {
      input.value = OutputIfRun(timeline, *input.entry, SlotOf(step, edge.tensor));
    } else if (const std::shared_ptr<const Step> began_with = trace.LoadPrevious(step)) {
      const Result<Tensor> tensor = FindTensor(*began_with, edge.tensor);
      if (tensor.ok()) input.value = OwnedTensor{began_with, *tensor};
    }
  }
  return inputs;
}

Result<std::vector<Neighbour>> UsersOf(Trace& trace, const Timeline& timeline, const Subject& subject) {
  STEPTAPE_ASSIGN(const Entry* used, EntryOf(trace, timeline, subject));
  const Step& step = *timeline.step();
  const bool any_slot = NameOf(subject, *used) == used->node->name;
  std::vector<Neighbour> users;
  for (const Entry& op : step.layout->ops()) {
    const auto reads_it = [&](const Edge& edge) {
      return step.layout->Resolve(edge, op) == used &&
             (any_slot || SlotOf(step, edge.tensor) == SlotOf(step, subject.name));
    };
    if (std::ranges::any_of(op.node->inputs, reads_it))
      users.push_back({op.node->name, &op, OutputIfRun(timeline, op, 0)});
  }
  return users;
}

}  // namespace steptape
