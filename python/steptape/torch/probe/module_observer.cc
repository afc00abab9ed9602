#include "module_observer.h"

namespace steptape::probe {
namespace {

// Records the results of collectives among the outputs, and at level "ops" links the entry to what wrote them.
void LinkToWriters(std::span<const Output> outputs, StepMemory& memory, Entry& entry) {
  for (const Output& output : outputs) {
    if (output.skipped != nullptr) continue;
    memory.exchanges.CompleteFor(*output.tensor);
    if (memory.settings().records_ops) ThreadState::Link(*output.tensor, ThreadState::Unknown::kIgnore, memory, entry);
  }
}

}  // namespace

void ModuleObserver::Enter(ScopeKind kind, const char* name, const char* scope, const char* type) {
  Tape* tape = thread_.tape.get();
  if (kind == ScopeKind::kOpaque && tape != nullptr && tape->awaits_results()) {  // It may overwrite them unseen.
    const Scopes::Hidden hidden(thread_.scopes);
    if (const Tape::Lock memory(*tape); memory) memory->exchanges.CompleteThoseDue();
  } else if (kind == ScopeKind::kModule && thread_.IsRecording() && !tape->settings().records_ops) {
    if (const Tape::Lock memory(*tape); memory)
      memory->entries.Begin({.name = &memory->names.Get(name, scope), .type = type, .phase = PhaseOfCall()});
  }
  thread_.scopes.Enter(kind, name, scope);
}

void ModuleObserver::LeaveModule(const ModuleCall& call) {
  const bool had_ops = thread_.scopes.Leave(ScopeKind::kModule);  // If not, it only handed on what it was given.
  if (!thread_.IsRecording()) return;
  const bool records_ops = thread_.tape->settings().records_ops;
  Entry entry = {.type = call.type,
                 .source = ThreadState::host->source_line(),
                 .graph = thread_.Graph(),
                 .phase = PhaseOfCall(),
                 .unchanged = records_ops && call.is_plain_layer && had_ops,
                 .meaning = {STEPTAPE_EFFECT_MODULE, call.is_outermost ? STEPTAPE_ROLE_MODEL_OUTPUT : 0, 0,
                             call.training ? STEPTAPE_YES : STEPTAPE_NO, 0, 0, nullptr, nullptr}};
  if (!records_ops) entry.meaning.effects |= NoGradEffect(entry);
  Outputs outputs = OutputsOf(call.outputs);
  const Scopes::Hidden hidden(thread_.scopes);
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  entry.name = &memory->names.Get(call.name, call.scope);
  LinkToWriters(outputs, *memory, entry);
  if (!records_ops) memory->lineage.FindInputs(call, entry.inputs);
  const Producer recorded = memory->Show(entry, outputs);
  if (!records_ops) memory->lineage.Note(recorded, call.results);
}

void ModuleObserver::RecordCarried(const char* name, const char* scope, const GivenTensor& gradient) {
  if (!thread_.IsRecording()) return;
  const Scopes::Hidden hidden(thread_.scopes);
  if (const Tape::Lock memory(*thread_.tape); memory)
    memory->RecordCarried(memory->names.Get(name, scope), OutputOf(gradient));
}

void ModuleObserver::Record(int32_t kind, const char* name, const char* scope, const GivenTensor& tensor,
                            TensorHandle whole) {
  if (!thread_.IsRecording()) return;
  const bool records_ops = thread_.tape->settings().records_ops, is_gradient = kind == STEPTAPE_GRADIENT;
  Entry entry = {.source = records_ops ? ThreadState::host->source_line() : "",
                 .graph = thread_.Graph(),
                 .kind = kind,
                 .phase = is_gradient ? STEPTAPE_BACKWARD : PhaseOfCall()};
  Output output[] = {OutputOf(tensor)};
  const Scopes::Hidden hidden(thread_.scopes);
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  Name& named = memory->names.Get(name, scope);
  entry.name = is_gradient ? &memory->names.GradientOf(named) : &named;
  LinkToWriters(output, *memory, entry);
  if (is_gradient && !records_ops) memory->LinkToParameter(named, entry);
  entry.keep = !is_gradient && memory->recipe() != nullptr;
  const Producer recorded = memory->Show(entry, output);
  if (is_gradient) entry.name->shown_as = StateOf(*output->tensor);
  if (is_gradient || (records_ops && entry.inputs.empty())) memory->NoteWrites(recorded, output);
  const GivenTensor as_given = {whole, {}, nullptr};
  if (!is_gradient && !records_ops) memory->lineage.Note(recorded, {&as_given, 1});
}

}  // namespace steptape::probe
