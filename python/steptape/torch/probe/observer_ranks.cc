// What the observer does only in a distributed run: collectives, and tensors such as DTensor that wrap a local one.
#include <ATen/SequenceNumber.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <shared_mutex>

#include "observer.h"
#include "tensors.h"

namespace steptape::probe {
namespace {

// Collectives outside any step go to its journal.
struct JobRecorder {
  std::shared_mutex mutex;
  steptape_recorder* recorder = nullptr;

  static JobRecorder& Get() {
    static auto* job = new JobRecorder;  // Threads may outlive static destructors.
    return *job;
  }
};

template <typename Predicate>
bool AnyTensor(Values arguments, const Predicate& predicate) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    ForEachTensor(argument, [&](const at::Tensor& tensor) {
      found |= tensor.defined() && predicate(*tensor.unsafeGetTensorImpl());
    });
  }
  return found;
}

// DTensor works out a result's shape by running the op on tensors that have none.
bool IsRehearsal(Values arguments) {
  const auto is_meta = [](const c10::IValue& value) { return value.isDevice() && value.toDevice().is_meta(); };
  return c10::impl::TorchDispatchModeTLS::stack_len() > 0 || std::ranges::any_of(arguments, is_meta) ||
         AnyTensor(arguments, [](const c10::TensorImpl& tensor) { return tensor.is_meta(); });
}

}  // namespace

void Observer::FollowRanks(steptape_recorder* recorder) {
  const std::unique_lock lock(JobRecorder::Get().mutex);
  JobRecorder::Get().recorder = recorder;
  distributed_ = recorder != nullptr;
}

bool Observer::BeginAmongRanks(const at::RecordFunction& call) {
  const OpTraits* traits = traits_.Of(call);
  if (traits == nullptr || traits->effect == OpTraits::Effect::kHidden) return false;
  const Values arguments = Last(traits->arguments.size(), call.inputs());
  const auto leave_unrecorded = [&] {
    op_.call = &call;
    op_.traits = nullptr;
    return true;
  };
  if (wrapping_.call != nullptr && IsRehearsal(arguments)) return leave_unrecorded();
  if (AnyTensor(arguments, [](const c10::TensorImpl& tensor) { return tensor.is_python_dispatch(); })) {
    if (wrapping_.call == nullptr && !AutocastIntervenes(call, *traits))
      wrapping_ = {&call, at::sequence_number::peek(), {}};
    return true;
  }
  const bool reads = traits->effect == OpTraits::Effect::kComputes || traits->effect == OpTraits::Effect::kSends;
  if (reads && tape_ != nullptr && tape_->awaits_results() && !CompleteWhatItReads(*traits, arguments))
    return leave_unrecorded();
  if (traits->effect != OpTraits::Effect::kSends) return false;
  leave_unrecorded();
  BeginCollective(*traits, arguments);
  return true;
}

bool Observer::CompleteWhatItReads(const OpTraits& traits, Values arguments) {
  const Unobserved unobserved(*this);
  Tape::Lock tape(*tape_);
  if (!tape) return true;
  if (traits.type == "aten::copy_" &&
      tape.Delivers(*arguments[0].toTensor().unsafeGetTensorImpl(), *arguments[1].toTensor().unsafeGetTensorImpl())) {
    return false;
  }
  tape.CompleteThoseDue();
  AnyTensor(arguments, [&](const c10::TensorImpl& tensor) { return tape.CompleteFor(tensor); });
  return true;
}

void Observer::BeginCollective(const OpTraits& traits, Values arguments) {
  std::optional<Exchange> exchange = Exchange::Of(traits, arguments, *host_);
  if (!exchange) return;
  op_.exceptions = std::uncaught_exceptions();
  const std::vector<at::Tensor> sent = exchange->TakeSent();
  Entry& entry = op_.entry;
  Locate(traits.type.c_str(), entry);
  if (entry.source == nullptr || *entry.source == 0) entry.source = host_->source_line();  // As in DDP's hooks.
  op_.exchange = std::move(exchange);
  const steptape_collective start = op_.exchange->Fields(/*completed=*/false);
  if (tape_ != nullptr) {
    if (Tape::Lock tape(*tape_); tape) {
      NameOp(traits.label, tape, entry);
      c10::SmallVector<Output, 4> outputs;
      for (const at::Tensor& tensor : sent) {
        c10::TensorImpl& input = *tensor.unsafeGetTensorImpl();
        const bool written = Link(input, Unknown::kIgnore, tape, entry) != Writers::Contents::kUninitialised;
        outputs.push_back({&input, written ? nullptr : "part of it may still be uninitialised"});
      }
      const Entry first = {.name = entry.name,
                           .type = entry.type,
                           .source = entry.source,
                           .graph = entry.graph,
                           .phase = entry.phase,
                           .forward = entry.forward,
                           .inputs = entry.inputs,
                           .collective = &start};
      op_.exchange->start = IsRecording() ? tape.Show(first, outputs) : tape.Record(first, outputs);
      op_.exchange->sent_count = outputs.size();
      op_.exchange->graph = entry.graph;
      if (tape.recipe() != nullptr) tape.recipe()->Forget(op_.exchange->received());
      return;
    }
  }
  const std::shared_lock lock(JobRecorder::Get().mutex);
  host_->begin_collective(JobRecorder::Get().recorder, entry.type, entry.phase, entry.source, &start);
}

void Observer::EndCollective(Exchange exchange, const at::RecordFunction& call) {
  if (std::uncaught_exceptions() != op_.exceptions) return;
  exchange.Launched(Last(1, call.outputs()));
  if (tape_ == nullptr || exchange.start.name == nullptr) return;
  wrapping_.last = exchange.start;
  if (exchange.received().empty()) return;
  if (Tape::Lock tape(*tape_); tape) tape.Await(exchange);
}

void Observer::EndWrapping() {
  const auto [call, first_node, last] = std::exchange(wrapping_, {});
  if (last.name == nullptr || !IsRecording()) return;
  if (Tape::Lock tape(*tape_); tape) tape.NoteForward(first_node, at::sequence_number::peek(), last);
}

}  // namespace steptape::probe
