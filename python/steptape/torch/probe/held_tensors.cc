#include "held_tensors.h"

#include <map>
#include <vector>

namespace steptape::probe {
namespace {

using WatchState = Watched::State;

// The memory that the update wrote, of each parameter that has been given other memory since. By the member's place.
std::map<size_t, at::Tensor> FormerMemory(Tape& tape, std::span<const Member> members) {
  std::vector<std::pair<size_t, Watched>> moved;
  if (const Tape::Lock memory(tape); memory && memory->watch.is_on()) {
    for (size_t i = 0; i < members.size(); ++i) {
      if (members[i].kind != STEPTAPE_PARAMETER) continue;
      const Watched* watched = memory->watch.Find(memory->names.Get(members[i].name, members[i].scope));
      if (watched != nullptr && watched->state == WatchState::kUpdated && watched->HasMoved(members[i]))
        moved.emplace_back(i, *watched);
    }
  }
  std::map<size_t, at::Tensor> former;
  for (const auto& [place, watched] : moved) {
    if (at::Tensor tensor = watched.Revive(); tensor.defined()) former.emplace(place, std::move(tensor));
  }
  return former;
}

Entry EntryOfMember(const Member& member, Name& name, const Watched* watched, const char* update_source) {
  const bool has_writer = watched != nullptr && !watched->writer.empty();
  return {.name = &name,
          .type = has_writer ? watched->writer.c_str() : "",
          .source = has_writer                           ? watched->writer_source
                    : member.phase == STEPTAPE_OPTIMIZER ? update_source
                                                         : "",
          .kind = member.kind,
          .phase = member.phase,
          .meaning = MeaningOf(member)};
}

}  // namespace

void ShowMembers(Tape& tape, std::span<const Member> members, const char* update_source, bool in_model_call,
                 bool early) {
  const std::map<size_t, at::Tensor> former = FormerMemory(tape, members);
  const Tape::Lock memory(tape);
  if (!memory) return;
  std::vector<Entry> shown;
  std::vector<Output> outputs;
  std::vector<std::pair<const Member*, Watched*>> rewritten;
  shown.reserve(members.size());
  outputs.reserve(members.size());
  for (size_t i = 0; i < members.size(); ++i) {
    const Member& member = members[i];
    Name& name = memory->names.Get(member.name, member.scope);
    Watched* watched = memory->watch.Find(name);
    const auto old = former.find(i);
    if (watched != nullptr && (old != former.end() || (watched->state == WatchState::kRead &&
                                                       (watched->HasMoved(member) || !watched->writer.empty()))))
      rewritten.emplace_back(&member, watched);
    if (memory->names.CallsOf(name) > 0 || (early && watched != nullptr && watched->state < WatchState::kUpdated))
      continue;
    Entry& entry = shown.emplace_back(EntryOfMember(member, name, watched, update_source));
    Output& output = outputs.emplace_back(OutputOf(member));
    if (old != former.end()) output.tensor = old->second.unsafeGetTensorImpl();
    if (watched != nullptr) watched->state = WatchState::kRead;
    memory->exchanges.CompleteFor(*output.tensor);
    if (!in_model_call) entry.stream = memory->UpdateStreamOf(output.tensor->device());
  }
  const std::vector<Producer> recorded = memory->entries.RecordTogether(shown, outputs);
  for (const Entry& entry : shown) {
    if (Watched* watched = memory->watch.Find(*entry.name)) {
      watched->writer.clear();
      watched->writer_source = "";
    }
  }
  for (size_t i = 0; memory->recipe() != nullptr && i < recorded.size(); ++i) {
    if (shown[i].kind != STEPTAPE_BEFORE) memory->recipe()->Confirm(shown[i], recorded[i], {&outputs[i], 1});
  }
  for (const auto& [member, watched] : rewritten) {
    ShowLaterWrite(*watched->name, OutputOf(*member), watched->writer.c_str(), watched->writer_source, *memory);
    memory->watch.Follow(*member, *watched);
  }
}

void ShowLaterWrite(Name& parameter, Output output, const char* type, const char* source, StepMemory& memory) {
  Entry entry = {
      .name = &memory.names.Get(parameter.text + ".written", parameter.scope),
      .type = type,
      .source = source,
      .phase = STEPTAPE_OPTIMIZER,
      .inputs = {{.name = &parameter}},
      .meaning = {STEPTAPE_EFFECT_IN_PLACE, STEPTAPE_ROLE_LATER_WRITE, 0, 0, 0, 0, parameter.text.c_str(), nullptr}};
  if (memory.settings().records_ops) memory.writers.Find(*output.tensor, entry.inputs);
  const Producer recorded = memory.entries.Record(entry, {&output, 1});
  if (memory.recipe() != nullptr) memory.recipe()->ConfirmLaterWrite(parameter, recorded, output);
  if (memory.settings().records_ops) memory.NoteWrites(recorded, {&output, 1});
}

}  // namespace steptape::probe
