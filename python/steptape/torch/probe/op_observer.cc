#include "op_observer.h"

#include <ATen/SequenceNumber.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

namespace steptape::probe {
namespace {

using Effect = OpTraits::Effect;
using Use = OpTraits::Use;
using Unknown = ThreadState::Unknown;

constexpr uint64_t kMostOpsBetweenCalls = 50'000;

// The host's memory is still being filled when the op returns.
void ReadSourceInstead(Output& target, c10::TensorImpl& source, bool is_only_target) {
  const c10::TensorImpl& tensor = *target.tensor;
  target.is_written = true;
  if (is_only_target && tensor.dtype() == source.dtype() && tensor.sizes() == source.sizes()) {
    target.stand_in = &source;
  } else {
    target.skipped = "it is the target of a copy from a device that does not block";
  }
}

bool JoinsAutograd(Values arguments) {
  bool any = false;
  for (const c10::IValue& argument : c10::GradMode::is_enabled() ? arguments : Values())
    ForEachTensor(argument, [&](const at::Tensor& tensor) { any |= tensor.defined() && tensor.requires_grad(); });
  return any;
}

}  // namespace

bool AutocastIntervenes(const at::RecordFunction& call, const OpTraits& traits) {
  using c10::DispatchKey;
  const bool cpu = traits.has_cpu_autocast && !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCPU);
  const bool cuda = traits.has_cuda_autocast && !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutocastCUDA);
  if (!cpu && !cuda) return false;
  bool intervenes = false;
  for (const c10::IValue& argument : Last(traits.arguments.size(), call.inputs())) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      const c10::DispatchKeySet keys = tensor.key_set();
      intervenes |= (cpu && keys.has(DispatchKey::AutocastCPU)) || (cuda && keys.has(DispatchKey::AutocastCUDA));
    });
  }
  return intervenes;
}

void OpObserver::Begin(const at::RecordFunction& call, const OpTraits& traits, uint64_t composite) {
  traits_ = nullptr;
  has_entry_ = thread_.IsRecordingOps();
  if (!has_entry_ && (traits.effect == Effect::kViews || traits.effect == Effect::kAllocates)) return;
  exceptions_ = std::uncaught_exceptions();
  first_node_ = at::sequence_number::peek();
  stretch_ = CurrentStretch();
  // Torch may take the GIL when a tensor or a generator gains a reference, so that comes before the lock.
  const Values arguments = Last(traits.arguments.size(), call.inputs());
  const bool follows_side_call = *thread_.graph != 0 && thread_.scopes.innermost() == nullptr;
  const bool evaluates = follows_side_call && std::string_view(thread_.graph) == "evaluation";
  const bool resumes_training = has_entry_ && follows_side_call && !evaluates && JoinsAutograd(arguments);
  if (resumes_training) thread_.graph = "";
  // What goes on for this long after an evaluation's last call is other work between the steps.
  if (evaluates && ++thread_.ops_between_calls > kMostOpsBetweenCalls) thread_.tape->Listen(false);
  if (has_entry_) thread_.Locate(traits.type.c_str(), entry_);
  HoldWritten(traits, arguments);
  unwritten_results_ = traits.UnwrittenResults(arguments);
  if (const c10::IValue* source = traits.SourceOfCopyThatDoesNotBlock(arguments)) {
    ForEachTensor(*source, [&](const at::Tensor& tensor) {
      if (SummarizerOf(*tensor.unsafeGetTensorImpl(), thread_.tape->settings().summarizers) > 0)
        source_on_device_ = tensor;
    });
  }
  pending_.draw = Draw::Of(traits, arguments);
  pending_.fate = PendingCall::Fate::kIgnored;
  pending_.composite = composite;

  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  if (resumes_training) memory->EndTentative(nullptr, 0);
  RecipeBuilder* recipe = RecipeOf(*memory);
  if (recipe != nullptr) recipe->Plan(traits, arguments, stretch_, pending_);
  if (has_entry_) BeginEntry(traits, arguments, *memory);
  if (recipe != nullptr) recipe->Prepare(traits, arguments, pending_);
  traits_ = &traits;
}

RecipeBuilder* OpObserver::RecipeOf(StepMemory& memory) {
  return thread_.Run() != nullptr && thread_.Run()->is_inductors() ? nullptr : memory.recipe();
}

void OpObserver::HoldWritten(const OpTraits& traits, Values arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Use use = traits.arguments[i];
    if (use == Use::kUpdated || use == Use::kOverwritten) {
      ForEachTensor(arguments[i], [&](const at::Tensor& tensor) { written_.emplace_back(tensor, nullptr); });
    } else if (use == Use::kReadAndUpdated && thread_.tape->rerunnable()) {
      ForEachTensor(arguments[i], [&](const at::Tensor& tensor) { updated_unsaid_.push_back(tensor); });
    }
  }
}

void OpObserver::BeginEntry(const OpTraits& traits, Values arguments, StepMemory& memory) {
  memory.writers.DropFreed();
  thread_.NameOp(traits.label, memory, entry_);
  entry_.meaning.effects = traits.stated_effects | (pending_.draw ? STEPTAPE_EFFECT_RANDOM : 0);
  DescribeArguments(traits, arguments, pending_.draw ? &*pending_.draw : nullptr, *entry_.name);
  entry_.arguments = arguments_.assign(entry_.name->arguments).c_str();  // Another thread may run an op of this name.
  const Unknown unknown = pending_.fate == PendingCall::Fate::kExecuted ? Unknown::kIntroduceAndKeep
                          : traits.effect == Effect::kComputes          ? Unknown::kIntroduce
                                                                        : Unknown::kIgnore;
  auto written = written_.begin();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Use use = traits.arguments[i];
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      c10::TensorImpl& input = *tensor.unsafeGetTensorImpl();
      if (use == Use::kRead || use == Use::kReadAndUpdated) ThreadState::Link(input, unknown, memory, entry_);
      if (use == Use::kUpdated &&
          ThreadState::Link(input, Unknown::kIgnore, memory, entry_) == Writers::Contents::kUninitialised) {
        written->second = "part of it may still be uninitialised";
      }
      if (use == Use::kUpdated || use == Use::kOverwritten) ++written;
    });
  }
  // What the loop itself does with gradients, such as clipping or unscaling them, is part of the update.
  const auto from_gradients = [](const Producer& input) {
    return input.phase == STEPTAPE_BACKWARD || input.phase == STEPTAPE_OPTIMIZER;
  };
  const auto from_master = [](const Producer& input) { return input.phase == STEPTAPE_OPTIMIZER && input.call < 0; };
  if (thread_.scopes.innermost() == nullptr && entry_.phase == STEPTAPE_FORWARD &&
      (std::ranges::any_of(entry_.inputs, from_master) ||
       (!c10::GradMode::is_enabled() && std::ranges::any_of(entry_.inputs, from_gradients)))) {
    entry_.phase = STEPTAPE_OPTIMIZER;
  }
  if (const GraphRun* run = thread_.Run()) {
    entry_.meaning.effects |= run->NoGradEffect(entry_);
  } else if (thread_.scopes.innermost() != nullptr) {
    entry_.meaning.effects |= NoGradEffect(entry_);
  }
  memory.entries.Begin(entry_);
}

Outputs OpObserver::OutputsOf(const OpTraits& traits, Values results) const {
  Outputs outputs;
  if (traits.effect == Effect::kViews) return outputs;
  for (size_t i = 0; i < results.size(); ++i) {
    if (!traits.new_results[i]) continue;
    const bool unwritten = i < 32 && (unwritten_results_ >> i & 1) != 0;
    ForEachTensor(results[i], [&](const at::Tensor& result) {
      outputs.push_back({.tensor = result.unsafeGetTensorImpl(),
                         .skipped = unwritten ? "it is a workspace, and only partly written" : nullptr,
                         .is_written = true});
    });
  }
  for (const auto& [tensor, skipped] : written_) outputs.push_back({tensor.unsafeGetTensorImpl(), skipped});
  for (Output& output : source_on_device_.defined() ? std::span(outputs) : std::span<Output>()) {
    if (output.tensor->is_cpu())
      ReadSourceInstead(output, *source_on_device_.unsafeGetTensorImpl(), outputs.size() == 1);
  }
  return outputs;
}

Producer OpObserver::End(const at::RecordFunction& call) {
  const auto finish = c10::make_scope_exit([this] {
    written_.clear();
    updated_unsaid_.clear();
    source_on_device_.reset();
    pending_.draw.reset();
    traits_ = nullptr;
  });
  if (traits_ == nullptr || thread_.tape == nullptr) return {};
  if (!has_entry_ && pending_.fate == PendingCall::Fate::kIgnored) return {};
  const OpTraits& traits = *traits_;
  const bool raised = std::uncaught_exceptions() != exceptions_;
  const Values results = raised ? Values() : Last(traits.new_results.size(), call.outputs());
  Outputs outputs = OutputsOf(traits, results);

  const Tape::Lock memory(*thread_.tape);
  if (!memory) return {};
  RecipeBuilder* recipe = RecipeOf(*memory);
  // That is how checkpointing stops once it has all that it needs.
  const bool stopped_early = raised && thread_.scopes.Phase() == STEPTAPE_RECOMPUTE;
  if (raised) {
    if (stopped_early) pending_.fate = PendingCall::Fate::kIgnored;
    if (recipe != nullptr) recipe->Raised(traits, outputs, pending_);
    pending_.fate = PendingCall::Fate::kIgnored;
    outputs.clear();
  }
  RecipeBuilder::Reconsider(outputs, pending_);
  Producer op;
  if (has_entry_) {
    const bool computes = traits.effect == Effect::kComputes;
    const std::span<Output> recorded = std::span(outputs).first(computes ? outputs.size() : 0);
    GraphRun* run = thread_.PlacingRun();
    // When a rerun executes a graph, it takes these results from the trace.
    const bool stands_in = run != nullptr && run->pending && (pending_.draw || !traits.builtin);
    entry_.keep = pending_.loads_outputs() || stands_in;
    op = memory->entries.Record(entry_, recorded);
    if (run != nullptr && !raised) run->Note(op, recorded, *memory);
    memory->NoteWrites(computes ? op : Producer(), outputs);
    memory->forward_ops.Note(first_node_, at::sequence_number::peek(), op);
    // The journal stays inside this op, so that an exception that ends the run is placed there.
    if (raised && !stopped_early) memory->entries.Begin(entry_);
  }
  if (recipe != nullptr)
    recipe->Finish(traits, results, outputs, updated_unsaid_, has_entry_ ? &op : nullptr, stretch_, pending_);
  return op;
}

Stretch OpObserver::CurrentStretch() const {
  const int32_t phase = thread_.scopes.Phase();
  if (!has_entry_) return phase == STEPTAPE_OPTIMIZER ? Stretch::kOptimizer : Stretch::kBetween;
  const Scope* scope = thread_.scopes.innermost();
  return phase == STEPTAPE_BACKWARD && scope != nullptr && !scope->foreign ? Stretch::kBackward : Stretch::kForward;
}

}  // namespace steptape::probe
