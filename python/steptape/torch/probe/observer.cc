#include "observer.h"

#include <c10/util/ScopeExit.h>

namespace steptape::probe {

Observer& Observer::OfThisThread() {
  thread_local Observer observer;
  return observer;
}

Observer::~Observer() {
  if (thread_.id != 0) known_threads::Remove(thread_.id);
}

void Observer::Begin(const at::RecordFunction& call) {
  if (running_ != nullptr || thread_.scopes.is_opaque()) return;
  const bool wants_ops = thread_.IsRecordingOps() || thread_.IsFollowing(),
             distributed = RankObserver::is_distributed();
  const OpTraits* traits = wants_ops || distributed || thread_.IsWatching() ? traits_.Of(call) : nullptr;
  if (traits == nullptr) return autograd_.BeginRange(call);
  if (distributed && BeginAmongRanks(call, *traits)) return;
  if ((traits->mutates || traits->precedes_assignment) && thread_.IsWatching()) writes_.Begin(call, *traits);
  if (!wants_ops) return;
  if (traits->effect != OpTraits::Effect::kHidden) {
    if (AutocastIntervenes(call, *traits)) return;
    running_ = &call;
    is_ordinary_ = true;
    ops_.Begin(call, *traits, composite_number_);
  } else if (traits->builtin && composite_ == nullptr && thread_.tape->rerunnable()) {
    static std::atomic<uint64_t> calls = 0;
    composite_ = &call;
    composite_number_ = ++calls;
  }
}

bool Observer::BeginAmongRanks(const at::RecordFunction& call, const OpTraits& traits) {
  using enum RankObserver::Verdict;
  const RankObserver::Verdict verdict = ranks_.Classify(call, traits);
  if (verdict == kUnrecorded || verdict == kCollective) {
    running_ = &call;
    is_ordinary_ = false;
  }
  if (verdict == kCollective) ranks_.BeginCollective(call, traits);
  return verdict != kOrdinary;
}

void Observer::End(const at::RecordFunction& call) {
  EndOpOrRange(call);
  writes_.End(call);
}

void Observer::EndOpOrRange(const at::RecordFunction& call) {
  if (running_ == &call) {
    const auto finish = c10::make_scope_exit([this] { running_ = nullptr; });
    return is_ordinary_ ? ranks_.NoteOp(ops_.End(call)) : ranks_.End(call);
  }
  if (running_ != nullptr) return;
  if (composite_ == &call) {
    composite_ = nullptr;
    composite_number_ = 0;
  }
  ranks_.NoteEnd(call);
  autograd_.EndForeignCode(call);
  autograd_.EndRange(call);
}

void Observer::Join(std::shared_ptr<Tape> tape, const char* graph) {
  if (thread_.id == 0) known_threads::Add(thread_.id = at::RecordFunction::currentThreadId());
  if (is_in_op()) return;
  if (!thread_.scopes.in_backward_node() || tape != thread_.tape) thread_.scopes.LeaveAll();
  if (tape != thread_.tape) autograd_.Forget();
  thread_.tape = std::move(tape);
  thread_.graph = graph;
  thread_.ops_between_calls = 0;
}

void Observer::ReportFault(const char* cause) {
  if (thread_.tape == nullptr) return;
  const std::string_view text = cause;  // Torch's messages go on with a stack trace.
  const std::string message = "an op is not recorded: " + std::string(text.substr(0, text.find('\n')));
  if (const Tape::Lock memory(*thread_.tape); memory) memory->entries.ReportFault(message.c_str());
}

}  // namespace steptape::probe
