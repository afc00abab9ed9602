#include "write_observer.h"

#include <algorithm>

#include "held_tensors.h"

namespace steptape::probe {
namespace {

// Of one parameter in one step. Of those beyond, the last is recorded when the step ends.
constexpr uint32_t kMostLaterWrites = 8;

}  // namespace

void WriteObserver::Begin(const at::RecordFunction& call, const OpTraits& traits) {
  // A module may write to its own parameters, as an embedding with max_norm does. That is no update.
  if (call_ != nullptr || thread_.scopes.in_module() || thread_.scopes.Phase() == STEPTAPE_OPTIMIZER) return;
  const Values arguments = Last(traits.arguments.size(), call.inputs());
  if (traits.precedes_assignment) return NoteAssignment(arguments[0].toTensor());
  const bool is_first = FindWritten(traits, arguments);
  if (written_.empty()) return;
  call_ = &call;
  traits_ = &traits;
  const Scopes::Hidden hidden(thread_.scopes);
  if (is_first) ThreadState::host->before_write();
}

// FSDP assigns to its parameters during the passes, so an assignment begins no update by hand.
void WriteObserver::NoteAssignment(const at::Tensor& tensor) {
  const c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
  written_.clear();
  bool is_unread = false;
  if (const Tape::Lock memory(*thread_.tape); memory && !memory->watch.awaits_update) {
    if (!IsNoTensor(target) && WhyUnreadable(target) == nullptr) memory->watch.FindIn(target, written_);
    for (const Name* name : written_) is_unread |= memory->watch.Find(*name)->state == Watched::State::kUpdated;
  }
  if (written_.empty()) return;
  const char* source = ThreadState::host->source_line();
  const Scopes::Hidden hidden(thread_.scopes);
  if (is_unread) ThreadState::host->before_write();
  if (thread_.tape == nullptr) return;
  if (const Tape::Lock memory(*thread_.tape); memory) {
    for (const Name* name : written_) {
      if (Watched* watched = memory->watch.Find(*name)) watched->writer_source = source;
    }
  }
}

bool WriteObserver::FindWritten(const OpTraits& traits, Values arguments) {
  written_.clear();
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return false;
  ParameterWatch& watch = memory->watch;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (traits.arguments[i] != OpTraits::Use::kUpdated && traits.arguments[i] != OpTraits::Use::kOverwritten) continue;
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      const c10::TensorImpl& target = *tensor.unsafeGetTensorImpl();
      if (!IsNoTensor(target) && WhyUnreadable(target) == nullptr) watch.FindIn(target, written_);
    });
  }
  const bool is_first = std::ranges::any_of(written_, [&](const Name* name) {
    const Watched& watched = *watch.Find(*name);
    return watch.awaits_update ? watched.trainable : watched.state == Watched::State::kUpdated;
  });
  if (is_first) watch.awaits_update = false;
  return is_first;
}

void WriteObserver::NoteWrites() {
  using enum Watched::State;
  call_ = nullptr;
  if (thread_.tape == nullptr) return;
  const char* source = ThreadState::host->source_line();
  const Scopes::Hidden hidden(thread_.scopes);
  std::vector<Watched> overwritten;
  if (const Tape::Lock memory(*thread_.tape); memory) {
    for (const Name* name : written_) {
      Watched* watched = memory->watch.Find(*name);
      if (watched == nullptr) continue;
      if (watched->state == kRead && ++watched->later_writes <= kMostLaterWrites) {
        overwritten.push_back(*watched);
        continue;
      }
      if (watched->state == kAwaitsCopy) {  // What it holds was made by its optimizer.
        watched->state = kUpdated;
        continue;
      }
      watched->writer = traits_->type;
      watched->writer_source = source;
    }
  }
  for (const Watched& watched : overwritten) {
    const at::Tensor tensor = watched.Revive();
    if (!tensor.defined()) continue;
    const Output output = {.tensor = tensor.unsafeGetTensorImpl(), .placing = watched.placing()};
    if (const Tape::Lock memory(*thread_.tape); memory)
      ShowLaterWrite(*watched.name, output, traits_->type.c_str(), source, *memory);
  }
}

}  // namespace steptape::probe
