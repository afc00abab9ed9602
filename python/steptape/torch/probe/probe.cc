// The probe's entry points. They keep exceptions from torch and from Python. They do nothing in a child that was forked
// while the probe was in use, because any lock may be held for good there.
#include "probe.h"

#include <pthread.h>

#include "graph_writes.h"
#include "held_tensors.h"
#include "observer.h"

namespace steptape::probe {

struct Step {
  std::shared_ptr<Tape> tape;
};

namespace {

std::atomic<bool> forked = false;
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
void OutsideOps(const Action& action) noexcept {
  Contained([&](Observer& observer) {
    if (!observer.is_in_op()) action(observer);
  });
}

template <typename Action>
void WithMemory(Step* step, const Action& action) noexcept {
  Contained([&](Observer& observer) {
    const Scopes::Hidden hidden(observer.scopes());
    if (step == nullptr) return;
    if (const Tape::Lock memory(*step->tape); memory) action(*memory);
  });
}

template <typename Action>
void WithRecipe(Step* step, const Action& action) noexcept {
  WithMemory(step, [&](StepMemory& memory) { memory.recipe() != nullptr ? action(*memory.recipe()) : void(); });
}

// A global callback of torch's, which serves every thread. It is never removed, which would not be safe while ops run,
// only disabled. The GIL orders the calls.
class Callback {
 public:
  explicit Callback(const at::RecordFunctionCallback& callback) : callback_(callback) {}

  void AddListeners(int32_t count) {
    const bool were_any = listeners_ > 0, are_any = (listeners_ += count) > 0;
    if (were_any == are_any) return;
    if (!handle_) handle_ = at::addGlobalCallback(callback_);
    are_any ? at::reenableCallback(*handle_) : at::disableCallback(*handle_);
    // A thread takes a lock to learn of the change. This one does so now, and not in a child that it forks later.
    at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  }
  bool is_on() const { return listeners_ > 0; }

 private:
  const at::RecordFunctionCallback callback_;
  std::optional<at::CallbackHandle> handle_;
  std::atomic<int32_t> listeners_ = 0;
};

using Context = std::unique_ptr<at::ObserverContext>;

Callback& OpCallback() {
  constexpr auto kBegin = [](const at::RecordFunction& call) -> Context {
    Contained([&](Observer& observer) { observer.Begin(call); });
    return nullptr;
  };
  constexpr auto kEnd = [](const at::RecordFunction& call, at::ObserverContext*) {
    Contained([&](Observer& observer) { observer.End(call); });
  };
  static Callback callback(at::RecordFunctionCallback(kBegin, kEnd)
                               .needsInputs(true)
                               .needsOutputs(true)
                               .scopes({at::RecordScope::FUNCTION}));
  return callback;
}

Callback& BackwardCallback() {
  constexpr auto kBegin = [](const at::RecordFunction& node) -> Context {
    OutsideOps([&](Observer& observer) {
      observer.autograd().BeginNode();
      if (std::string_view(node.name()).ends_with("::AccumulateGrad")) observer.autograd().BeginAccumulation();
    });
    return nullptr;
  };
  constexpr auto kEnd = [](const at::RecordFunction&, at::ObserverContext*) {
    OutsideOps([](Observer& observer) { observer.autograd().EndNode(); });
  };
  static Callback callback(at::RecordFunctionCallback(kBegin, kEnd).scopes({at::RecordScope::BACKWARD_FUNCTION}));
  return callback;
}

void AddListeners(int32_t for_ops, int32_t for_backward) {
  Contained([&](Observer&) {
    OpCallback().AddListeners(for_ops);
    BackwardCallback().AddListeners(for_backward);
  });
}

Step* BeginStep(StepSettings settings) {
  Step* step = nullptr;
  Contained([&](Observer&) { step = new Step{std::make_shared<Tape>(*ThreadState::host, settings)}; });
  if (step != nullptr) ++live_steps;
  return step;
}

void FreeStep(Step* step) {
  if (forked || step == nullptr) return;
  delete step;
  --live_steps;
}

void Declare(Step* step, const Member* members, size_t count) {
  WithMemory(step, [&](StepMemory& memory) {
    for (const Member& member : std::span(members, count)) memory.Declare(member);
  });
}

void RecordUpdate(Step* step, const Member* members, size_t count, int32_t optimizer, const char* name,
                  const char* type, const char* arguments, const char* source) {
  WithMemory(step, [&](StepMemory& memory) {
    memory.watch.awaits_update = false;
    memory.ShowGradientsFor(optimizer, {members, count});
    memory.NoteUpdateStreams();
    memory.entries.Record({.name = &memory.names.Get(name, ""),
                           .type = type,
                           .source = source,
                           .phase = STEPTAPE_OPTIMIZER,
                           .arguments = arguments,
                           .meaning = {STEPTAPE_EFFECT_UPDATE, 0, 0, 0, optimizer + 1, 0, nullptr, nullptr}},
                          {});
  });
}

void RecordMembers(Step* step, const Member* members, size_t count, const char* update_source, bool in_model_call,
                   bool early) {
  Contained([&](Observer& observer) {
    const Scopes::Hidden hidden(observer.scopes());
    if (step != nullptr) ShowMembers(*step->tape, {members, count}, update_source, in_model_call, early);
  });
}

bool BeginTentative(Step* step) {
  bool began = false;
  WithMemory(step, [&](StepMemory& memory) { began = memory.BeginTentative(); });
  return began;
}

const char* EndStep(Step* step) {
  const char* error = nullptr;
  Contained([&](Observer& observer) {
    const Scopes::Hidden hidden(observer.scopes());
    if (step != nullptr) error = step->tape->End();
  });
  return error;
}

GraphWrites* TakeGraphWrites(Step* capture) {
  GraphWrites* writes = nullptr;
  WithMemory(capture, [&](StepMemory& memory) {
    memory.exchanges.CompleteAll();
    writes = new GraphWrites(memory);
  });
  return writes;
}

void NoteReplay(Step* step, const GraphWrites* writes) {
  WithMemory(step, [&](StepMemory& memory) {
    memory.DropRecipe();
    ++memory.replays;
    memory.NoteUpdateStreams();
    memory.Distrust();
    if (writes != nullptr) writes->AddTo(memory);
  });
}

constexpr Probe kProbe = {
    .add_listeners = AddListeners,
    .follow_ranks =
        [](steptape_recorder* recorder) { Contained([&](Observer&) { RankObserver::FollowRanks(recorder); }); },
    .begin_step = BeginStep,
    .declare = Declare,
    .begin_recipe =
        [](Step* step, const Member* members, size_t count, StateRequest request) {
          WithMemory(step, [&](StepMemory& memory) { memory.BeginRecipe({members, count}, request); });
        },
    .keep_untouched =
        [](Step* step, const Member* members, size_t count) {
          WithRecipe(step, [&](RecipeBuilder& recipe) { recipe.KeepUntouched({members, count}); });
        },
    .seal_parameters =
        [](Step* step, const Member* members, size_t count) {
          WithRecipe(step, [&](RecipeBuilder& recipe) { recipe.SealParameters({members, count}); });
        },
    .listen = [](Step* step, bool on) { step != nullptr ? step->tape->Listen(on) : void(); },
    .watch =
        [](Step* step, const Member* members, size_t count, Watch how) {
          WithMemory(step, [&](StepMemory& memory) { memory.watch.Begin({members, count}, how, memory.names); });
        },
    .record_update = RecordUpdate,
    .record_members = RecordMembers,
    .begin_tentative = BeginTentative,
    .end_tentative =
        [](Step* step, const char* graph, uint64_t calls) {
          WithMemory(step, [&](StepMemory& memory) { memory.EndTentative(graph, calls); });
        },
    .end_step = EndStep,
    .free_step = FreeStep,
    .take_graph_writes = TakeGraphWrites,
    .note_replay = NoteReplay,
    .free_graph_writes = [](GraphWrites* writes) { delete writes; },
    .join =
        [](Step* step, const char* graph) {
          Contained([&](Observer& observer) { observer.Join(step != nullptr ? step->tape : nullptr, graph); });
        },
    .enter =
        [](ScopeKind kind, const char* name, const char* scope, const char* type) {
          OutsideOps([&](Observer& observer) { observer.modules().Enter(kind, name, scope, type); });
        },
    .leave = [](ScopeKind kind) { OutsideOps([&](Observer& observer) { observer.scopes().Leave(kind); }); },
    .is_hidden =
        [] {
          bool hidden = false;
          Contained([&](Observer& observer) { hidden = observer.is_in_op() || observer.scopes().is_opaque(); });
          return hidden;
        },
    .is_rerunnable =
        [] {
          bool rerunnable = false;
          OutsideOps([&](Observer& observer) { rerunnable = observer.is_rerunnable(); });
          return rerunnable;
        },
    .begin_graph =
        [](const GraphCall* call, Items<GraphValue> arguments) {
          OutsideOps([&](Observer& observer) { observer.graphs().Begin(*call, arguments); });
        },
    .begin_site = [](uint64_t site) { OutsideOps([&](Observer& observer) { observer.graphs().BeginSite(site); }); },
    .end_site =
        [](uint64_t site, TensorHandles tensors) {
          OutsideOps([&](Observer& observer) { observer.graphs().EndSite(site, tensors); });
        },
    .end_graph = [](const GraphEnd* end) { OutsideOps([&](Observer& observer) { observer.graphs().End(*end); }); },
    .leave_module =
        [](const ModuleCall* call) { OutsideOps([&](Observer& observer) { observer.modules().LeaveModule(*call); }); },
    .record =
        [](int32_t kind, const char* name, const char* scope, GivenTensor tensor, TensorHandle whole) {
          OutsideOps([&](Observer& observer) { observer.modules().Record(kind, name, scope, tensor, whole); });
        },
    .record_carried =
        [](const char* name, const char* scope, GivenTensor gradient) {
          OutsideOps([&](Observer& observer) { observer.modules().RecordCarried(name, scope, gradient); });
        },
};

}  // namespace

extern "C" STEPTAPE_API const Probe* steptape_load_probe(const Host* host) {
  ThreadState::host = host;
  static const Callback* const callbacks[] = {&OpCallback(), &BackwardCallback()};
  pthread_atfork(nullptr, nullptr,
                 [] { forked = forked || std::ranges::any_of(callbacks, &Callback::is_on) || live_steps > 0; });
  return &kProbe;
}

}  // namespace steptape::probe
