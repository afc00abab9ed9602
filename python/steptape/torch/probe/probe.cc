// The probe's entry points. They keep exceptions from torch and from Python. They do nothing in a child that was forked
// while the probe was in use, because any lock may be held for good there.
#include "probe.h"

#include <pthread.h>

#include "observer.h"

namespace steptape::probe {

struct Step {
  std::shared_ptr<Tape> tape;
};

namespace {

const Host* probe_host = nullptr;
std::atomic<bool> forked = false;
std::atomic<int32_t> listeners = 0;
std::atomic<int32_t> live_steps = 0;

template <typename Action>
void Contained(const Action& action) noexcept try {
  if (forked.load(std::memory_order_relaxed)) return;
  Observer& observer = Observer::OfThisThread();
  try {
    action(observer);
  } catch (const std::exception& exception) {
    observer.ReportFault(exception.what());
  }
} catch (const std::exception&) {
  // No memory even to say so.
}

template <typename Action>
void WithTape(Step* step, const Action& action) noexcept {
  Contained([&](Observer& observer) {
    const Observer::Unobserved unobserved(observer);
    if (step == nullptr) return;
    if (Tape::Lock tape(*step->tape); tape) action(tape);
  });
}

template <typename Action>
void WithRecipe(Step* step, const Action& action) noexcept {
  WithTape(step, [&](Tape::Lock& tape) { tape.recipe() != nullptr ? action(tape) : void(); });
}

std::unique_ptr<at::ObserverContext> OnBegin(const at::RecordFunction& call) {
  Contained([&](Observer& observer) { observer.Begin(call); });
  return nullptr;
}

void OnEnd(const at::RecordFunction& call, at::ObserverContext*) {
  Contained([&](Observer& observer) { observer.End(call); });
}

// One global callback serves every thread. It is never removed, which would not be safe while ops run, only disabled.
// The GIL orders the calls.
void AddListeners(int32_t count) {
  Contained([&](Observer&) {
    static const at::CallbackHandle handle =
        at::addGlobalCallback(at::RecordFunctionCallback(OnBegin, OnEnd)
                                  .needsInputs(true)
                                  .needsOutputs(true)
                                  .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    const bool were_any = listeners > 0, are_any = (listeners += count) > 0;
    if (were_any == are_any) return;
    are_any ? at::reenableCallback(handle) : at::disableCallback(handle);
    // A thread takes a lock to learn of the change. This one does so now, and not in a child that it forks later.
    at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  });
}

Step* BeginStep(StepSettings settings) {
  Step* step = nullptr;
  Contained([&](Observer&) { step = new Step{std::make_shared<Tape>(*probe_host, settings)}; });
  if (step != nullptr) ++live_steps;
  return step;
}

void FreeStep(Step* step) {
  if (forked || step == nullptr) return;
  delete step;
  --live_steps;
}

void Declare(Step* step, const Member* members, size_t count) {
  WithTape(step, [&](Tape::Lock& tape) {
    for (const Member& member : std::span(members, count)) tape.Declare(member);
  });
}

void RecordUpdate(Step* step, const Member* members, size_t count, const char* name, const char* type,
                  const char* arguments, const char* source) {
  WithTape(step, [&](Tape::Lock& tape) {
    for (const Member& member : std::span(members, count)) {
      const auto* tensor = static_cast<const c10::TensorImpl*>(member.tensor);
      Name* gradient = tape.GradientOf(tensor);
      if (gradient == nullptr || !tensor->grad().defined()) continue;
      const bool is_new =
          tape.names().CallsOf(*gradient) == 0 ||
          (tape.recipe() != nullptr && tape.recipe()->HasChanged(tape, *tensor->grad().unsafeGetTensorImpl()));
      if (is_new) tape.RecordGradient(*tensor, "", /*unchanged=*/false);
    }
    tape.Record({.name = &tape.names().Get(name, ""),
                 .type = type,
                 .source = source,
                 .phase = STEPTAPE_OPTIMIZER,
                 .arguments = arguments},
                {});
  });
}

void RecordMembers(Step* step, const Member* members, size_t count, const char* update_source) {
  WithTape(step, [&](Tape::Lock& tape) {
    Entry entry;
    for (const Member& member : std::span(members, count)) {
      entry.name = &tape.names().Get(member.name, member.scope);
      entry.kind = member.kind;
      entry.phase = member.phase;
      entry.source = member.phase == STEPTAPE_OPTIMIZER ? update_source : "";
      Output output[] = {OutputOf(member)};
      tape.CompleteFor(*output->tensor);
      tape.Show(entry, output);
    }
  });
}

const char* EndStep(Step* step) {
  const char* error = nullptr;
  WithTape(step, [&](Tape::Lock& tape) { error = tape.End(); });
  return error;
}

constexpr Probe kProbe = {
    .add_listeners = AddListeners,
    .follow_ranks = [](steptape_recorder* recorder) { Contained([&](Observer&) { Observer::FollowRanks(recorder); }); },
    .begin_step = BeginStep,
    .declare = Declare,
    .begin_recipe =
        [](Step* step, const Member* members, size_t count, StateRequest request) {
          WithTape(step, [&](Tape::Lock& tape) { tape.BeginRecipe({members, count}, request); });
        },
    .keep_untouched =
        [](Step* step, const Member* members, size_t count) {
          WithRecipe(step, [&](Tape::Lock& tape) { tape.recipe()->KeepUntouched(tape, {members, count}); });
        },
    .seal_parameters =
        [](Step* step, const Member* members, size_t count) {
          WithRecipe(step, [&](Tape::Lock& tape) { tape.recipe()->SealParameters({members, count}); });
        },
    .listen = [](Step* step, bool on) { step != nullptr ? step->tape->Listen(on) : void(); },
    .record_update = RecordUpdate,
    .record_members = RecordMembers,
    .end_step = EndStep,
    .free_step = FreeStep,
    .join =
        [](Step* step, bool evaluating) {
          Contained([&](Observer& observer) { observer.Join(step != nullptr ? step->tape : nullptr, evaluating); });
        },
    .enter = [](ScopeKind kind, const char* name,
                const char* scope) { Contained([&](Observer& observer) { observer.Enter(kind, name, scope); }); },
    .leave = [](ScopeKind kind) { Contained([&](Observer& observer) { observer.Leave(kind); }); },
    .leave_as_op =
        [](const char* type, TensorHandles inputs, TensorHandles outputs) {
          Contained([&](Observer& observer) { observer.LeaveAsOp(type, inputs, outputs); });
        },
    .record =
        [](int32_t kind, const char* name, const char* type, const char* scope, TensorHandles tensors, bool unchanged) {
          Contained([&](Observer& observer) { observer.Record(kind, name, type, scope, tensors, unchanged); });
        },
};

}  // namespace

extern "C" STEPTAPE_API const Probe* steptape_load_probe(const Host* host) {
  probe_host = host;
  Observer::SetHost(*host);
  pthread_atfork(nullptr, nullptr, [] { forked = forked || listeners > 0 || live_steps > 0; });
  return &kProbe;
}

}  // namespace steptape::probe
