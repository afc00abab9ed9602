#include "autograd_observer.h"

#include <torch/csrc/autograd/graph_task.h>

namespace steptape::probe {
namespace {

constexpr std::string_view kBackwardRange = "autograd::engine::evaluate_function: ";
// The function in which torch.compile runs a forward graph. GraphObserver records what it does.
constexpr std::string_view kCompiledFunction = "CompiledFunction";

// The names of torch's own nodes end in the number of their overload.
bool RunsForeignCode(torch::autograd::Node& node, std::string_view name) {
  const bool builtin = std::isdigit(static_cast<unsigned char>(name.back())) != 0 ||
                       name.ends_with("::AccumulateGrad") || name.ends_with(": CompiledFunctionBackward");
  return !builtin || !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

}  // namespace

void AutogradObserver::BeginRange(const at::RecordFunction& range) {
  if (thread_.scopes.is_opaque()) return;
  if (std::string_view(range.name()).starts_with(kBackwardRange)) return BeginNodeRange(range);
  if (thread_.IsRecordingOps() && range.seqNr() >= 0 && range.name() != kCompiledFunction) BeginCustomFunction(range);
}

// It gets an entry of its own, for its backward ops to point to.
void AutogradObserver::BeginCustomFunction(const at::RecordFunction& range) {
  Entry entry;
  thread_.Locate(range.name(), entry);
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  thread_.NameOp(range.name(), *memory, entry);
  for (const c10::IValue& argument : range.inputs()) {
    ForEachTensor(argument, [&](const at::Tensor& input) {
      ThreadState::Link(*input.unsafeGetTensorImpl(), ThreadState::Unknown::kIgnore, *memory, entry);
    });
  }
  const auto node = static_cast<uint64_t>(range.seqNr());
  memory->forward_ops.Note(node, node + 1, memory->entries.Record(entry, {}));
  foreign_call_ = &range;
  foreign_entry_ = std::move(entry);
  memory->entries.Begin(foreign_entry_);
}

// A backward pass may reach a thread that is in no step. On a GPU it runs on threads of autograd's own.
void AutogradObserver::BeginNode() {
  if (thread_.IsRecording() || thread_.scopes.is_opaque()) return;
  const auto node = torch::autograd::get_current_node();
  const int pass = torch::autograd::get_current_graph_task_id();
  if (node == nullptr || std::exchange(last_backward_pass_, pass) == pass) return;
  if (thread_.id != 0 || known_threads::Has(node->thread_id())) ThreadState::host->backward_begins();
}

// At level "ops" the op that adds to a gradient shows what that held.
void AutogradObserver::BeginAccumulation() {
  if (!thread_.IsRecording() || thread_.tape->settings().records_ops) return;
  const c10::TensorImpl* parameter = AccumulatedBy(torch::autograd::get_current_node().get());
  if (parameter == nullptr) return;
  const Scopes::Hidden hidden(thread_.scopes);
  if (const Tape::Lock memory(*thread_.tape); memory) memory->ShowCarriedGradient(*parameter);
}

void AutogradObserver::BeginNodeRange(const at::RecordFunction& range) {
  BeginNode();
  const auto node = torch::autograd::get_current_node();
  if (node == nullptr || !thread_.IsRecordingOps()) return;
  const bool foreign = RunsForeignCode(*node, range.name());
  const char* caller = foreign ? ThreadState::host->source_line() : nullptr;
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  Scope& scope = thread_.scopes.EnterBackwardNode(range);
  scope.foreign = foreign;
  scope.caller = caller;
  const char* type = range.name() + kBackwardRange.size();
  if (const Producer* forward = memory->forward_ops.Find(node->thread_id(), node->sequence_nr())) {
    scope.name = &memory->names.BackwardOf(*forward->name);
    scope.forward = *forward;
    scope.source = forward->source;
  } else if (Name* gradient = memory->GradientOf(AccumulatedBy(node.get()))) {
    scope.name = gradient;
  } else {
    const std::string_view text = type;
    scope.name = &memory->names.Get(std::string("backward/").append(text.substr(text.rfind(':') + 1)), "");
  }
  if (!scope.foreign) return;
  foreign_call_ = &range;
  foreign_entry_ = {scope.name, type, scope.source, "", STEPTAPE_OUTPUT, STEPTAPE_BACKWARD};
  memory->entries.Begin(foreign_entry_);
}

void AutogradObserver::EndForeignCode(const at::RecordFunction& range) {
  if (foreign_call_ != &range) return;
  foreign_call_ = nullptr;
  if (const Tape::Lock memory(*thread_.tape); memory) {
    memory->entries.EndUnrecorded(foreign_entry_);
    memory->Distrust();
  }
}

void AutogradObserver::EndRange(const at::RecordFunction& range) {
  if (!thread_.scopes.in_backward_node() || !thread_.scopes.LeaveBackwardNode(range)) return;
  if (const Tape::Lock memory(*thread_.tape); memory) memory->Distrust();
}

void AutogradObserver::EndNode() {
  if (!thread_.IsRecording()) return;
  const c10::TensorImpl* parameter = AccumulatedBy(torch::autograd::get_current_node().get());
  if (parameter == nullptr) return;
  const Scope* scope = thread_.scopes.innermost();
  const bool unchanged = thread_.tape->settings().records_ops && scope != nullptr && !scope->foreign;
  const Scopes::Hidden hidden(thread_.scopes);
  if (const Tape::Lock memory(*thread_.tape); memory) {
    memory->EndTentative(nullptr, 0);
    memory->ShowGradient(*parameter, unchanged);
  }
}

}  // namespace steptape::probe
