#include "observer.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/graph_task.h>

#include <unordered_set>
#include <utility>

#include "tensors.h"

namespace steptape::probe {
namespace {

using Effect = OpTraits::Effect;
using Use = OpTraits::Use;

constexpr std::string_view kBackwardRange = "autograd::engine::evaluate_function: ";
// An op that gathers from a data set reads little of it, and summarising all of it would cost far more than the op.
constexpr int64_t kLargestIntroduction = int64_t{64} << 20;

constexpr const char* kCompiled = "it is a compiled region";

// The threads that have had to do with a recording. The backward passes of others are none of its business.
class KnownThreads {
 public:
  static KnownThreads& Get() {
    static auto* threads = new KnownThreads;  // Threads may outlive static destructors.
    return *threads;
  }
  void Add(uint64_t id) {
    With([&] { return ids_.insert(id).second; });
  }
  void Remove(uint64_t id) {
    With([&] { return ids_.erase(id) > 0; });
  }
  bool Has(uint64_t id) {
    return With([&] { return ids_.contains(id); });
  }

 private:
  template <typename Action>
  bool With(const Action& action) {
    const std::lock_guard lock(mutex_);
    return action();
  }
  std::mutex mutex_;
  std::unordered_set<uint64_t> ids_;
};

const c10::TensorImpl* AccumulatedBy(const torch::autograd::Node* node) {
  const auto* accumulate = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulate == nullptr ? nullptr : accumulate->variable.unsafeGetTensorImpl();
}

// The names of torch's own nodes end in the number of their overload.
bool RunsForeignCode(torch::autograd::Node& node, std::string_view name) {
  const bool builtin = std::isdigit(static_cast<unsigned char>(name.back())) != 0 || name.ends_with("::AccumulateGrad");
  return !builtin || !node.tensor_pre_hooks().empty() || !node.pre_hooks().empty() ||
         node.tensor_post_acc_grad_hooks() != nullptr;
}

c10::SmallVector<Output, 4> ToOutputs(TensorHandles tensors) {
  c10::SmallVector<Output, 4> outputs;
  for (const GivenTensor& given : std::span(tensors.data, tensors.size)) outputs.push_back(OutputOf(given));
  return outputs;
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

Observer& Observer::OfThisThread() {
  thread_local Observer observer;
  return observer;
}

Observer::~Observer() {
  if (thread_ != 0) KnownThreads::Get().Remove(thread_);
}

void Observer::Begin(const at::RecordFunction& call) {
  if (op_.call != nullptr || call.scope() != at::RecordScope::FUNCTION) return;
  if (distributed_.load(std::memory_order_relaxed) && opaque_ == 0 && BeginAmongRanks(call)) return;
  const OpTraits* traits = IsRecording() || IsFollowing() ? traits_.Of(call) : nullptr;
  if (traits == nullptr) {
    if (IsRecording()) return BeginRange(call);
    if (opaque_ == 0 && std::string_view(call.name()).starts_with(kBackwardRange)) BeginBackwardNode(call);
    return;
  }
  if (traits->effect == Effect::kHidden && traits->builtin && composite_.call == nullptr && tape_->rerunnable()) {
    static std::atomic<uint64_t> calls = 0;
    composite_ = {&call, ++calls};
  }
  if (traits->effect != Effect::kHidden && !AutocastIntervenes(call, *traits)) BeginOp(call, *traits);
}

void Observer::End(const at::RecordFunction& call) {
  if (composite_.call == &call) composite_ = {};
  if (wrapping_.call == &call) EndWrapping();
  if (foreign_.call == &call) {
    foreign_.call = nullptr;
    if (Tape::Lock tape(*tape_); tape) {
      tape.EndUnrecorded(foreign_.entry);
      tape.Distrust();
    }
  }
  if (op_.call != nullptr) {
    if (op_.call == &call) EndOp(call);
  } else if (call.scope() == at::RecordScope::BACKWARD_FUNCTION) {
    if (IsRecording()) EndBackwardNode();
  } else if (backward_depth_ > 0) {
    const auto scope = std::ranges::find(scopes_, &call, &Scope::backward);
    if (scope == scopes_.end()) return;
    const bool foreign = scope->foreign;
    PopTo(scope - scopes_.begin());
    if (!foreign) return;
    if (Tape::Lock tape(*tape_); tape) tape.Distrust();
  }
}

void Observer::BeginRange(const at::RecordFunction& call) {
  if (std::string_view(call.name()).starts_with(kBackwardRange)) return BeginBackwardNode(call);
  if (call.seqNr() < 0) return;
  // A custom autograd function. It gets an entry of its own, for its backward ops to point to.
  Entry entry;
  Locate(call.name(), entry);
  Tape::Lock tape(*tape_);
  if (!tape) return;
  NameOp(call.name(), tape, entry);
  for (const c10::IValue& argument : call.inputs()) {
    ForEachTensor(argument,
                  [&](const at::Tensor& input) { Link(*input.unsafeGetTensorImpl(), Unknown::kIgnore, tape, entry); });
  }
  const auto node = static_cast<uint64_t>(call.seqNr());
  tape.NoteForward(node, node + 1, tape.Record(entry, {}));
  foreign_ = {&call, std::move(entry)};
  tape.Begin(foreign_.entry);
}

void Observer::BeginBackwardNode(const at::RecordFunction& call) {
  const auto node = torch::autograd::get_current_node();
  if (node == nullptr) return;
  if (!IsRecording()) {
    const int pass = torch::autograd::get_current_graph_task_id();
    if (std::exchange(last_backward_pass_, pass) == pass) return;
    if (thread_ == 0 && !KnownThreads::Get().Has(node->thread_id())) return;
    host_->backward_begins();
    if (!IsRecording()) return;
  }
  Tape::Lock tape(*tape_);
  if (!tape) return;
  Scope& scope = scopes_.emplace_back();
  ++backward_depth_;
  scope.backward = &call;
  scope.foreign = RunsForeignCode(*node, call.name());
  scope.builds_graph = c10::GradMode::is_enabled();
  scope.source = "";
  if (const Producer* forward = tape.ForwardOf(node->thread_id(), node->sequence_nr())) {
    scope.name = &tape.names().BackwardOf(*forward->name);
    scope.forward = *forward;
    scope.source = forward->source;
  } else if (Name* gradient = tape.GradientOf(AccumulatedBy(node.get()))) {
    scope.name = gradient;
  } else {
    const std::string_view type = std::string_view(call.name()).substr(kBackwardRange.size());
    scope.name = &tape.names().Get(std::string("backward/").append(type.substr(type.rfind(':') + 1)), "");
  }
  if (!scope.foreign) return;
  foreign_ = {&call,
              {scope.name, call.name() + kBackwardRange.size(), scope.source, "", STEPTAPE_OUTPUT, STEPTAPE_BACKWARD}};
  tape.Begin(foreign_.entry);
}

void Observer::EndBackwardNode() {
  const auto node = torch::autograd::get_current_node();
  if (const c10::TensorImpl* parameter = AccumulatedBy(node.get())) {
    const Unobserved unobserved(*this);
    if (Tape::Lock tape(*tape_); tape) {
      tape.RecordGradient(*parameter, graph_, /*unchanged=*/!scopes_.empty() && !scopes_.back().foreign);
    }
  }
}

void Observer::BeginOp(const at::RecordFunction& call, const OpTraits& traits) {
  op_.call = &call;
  op_.traits = nullptr;  // Until it is ready to be recorded.
  op_.has_entry = IsRecording();
  if (!op_.has_entry && (traits.effect == Effect::kViews || traits.effect == Effect::kAllocates)) return;
  op_.exceptions = std::uncaught_exceptions();
  op_.first_node = at::sequence_number::peek();
  op_.stretch = CurrentStretch();
  if (op_.has_entry) Locate(traits.type.c_str(), op_.entry);
  // Torch may take the GIL when a tensor or a generator gains a reference, so that comes before the lock.
  const Values arguments = Last(traits.arguments.size(), call.inputs());
  HoldWritten(traits, arguments);
  op_.pending.draw = Draw::Of(traits, arguments);
  op_.pending.fate = PendingCall::Fate::kIgnored;
  op_.pending.composite = composite_.number;

  Tape::Lock tape(*tape_);
  if (!tape) return;
  RecipeBuilder* recipe = tape.recipe();
  if (recipe != nullptr) recipe->Plan(tape, traits, arguments, op_.stretch, op_.pending);
  if (op_.has_entry) BeginEntry(traits, arguments, tape);
  if (recipe != nullptr) recipe->Prepare(tape, traits, arguments, op_.pending);
  op_.traits = &traits;
}

void Observer::HoldWritten(const OpTraits& traits, Values arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Use use = traits.arguments[i];
    if (use == Use::kUpdated || use == Use::kOverwritten) {
      ForEachTensor(arguments[i], [&](const at::Tensor& tensor) { op_.written.emplace_back(tensor, nullptr); });
    } else if (use == Use::kReadAndUpdated && tape_->rerunnable()) {
      ForEachTensor(arguments[i], [&](const at::Tensor& tensor) { op_.updated_unsaid.push_back(tensor); });
    }
  }
}

void Observer::BeginEntry(const OpTraits& traits, Values arguments, Tape::Lock& tape) {
  Entry& entry = op_.entry;
  tape.writers().DropFreed();
  NameOp(traits.label, tape, entry);
  DescribeArguments(traits, arguments, op_.pending.draw ? &*op_.pending.draw : nullptr, *entry.name);
  entry.arguments = op_.arguments.assign(entry.name->arguments).c_str();  // Another thread may run an op of this name.
  const Unknown unknown = op_.pending.fate == PendingCall::Fate::kExecuted ? Unknown::kIntroduceAndKeep
                          : traits.effect == Effect::kComputes             ? Unknown::kIntroduce
                                                                           : Unknown::kIgnore;
  auto written = op_.written.begin();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const Use use = traits.arguments[i];
    ForEachTensor(arguments[i], [&](const at::Tensor& tensor) {
      c10::TensorImpl& input = *tensor.unsafeGetTensorImpl();
      if (use == Use::kRead || use == Use::kReadAndUpdated) Link(input, unknown, tape, entry);
      if (use == Use::kUpdated && Link(input, Unknown::kIgnore, tape, entry) == Writers::Contents::kUninitialised) {
        written->second = "part of it may still be uninitialised";
      }
      if (use == Use::kUpdated || use == Use::kOverwritten) ++written;
    });
  }
  // What the loop itself does with gradients, such as clipping or unscaling them, is part of the update.
  const auto from_gradients = [](const Producer& input) {
    return input.phase == STEPTAPE_BACKWARD || input.phase == STEPTAPE_OPTIMIZER;
  };
  if (scopes_.empty() && entry.phase == STEPTAPE_FORWARD && !c10::GradMode::is_enabled() &&
      std::ranges::any_of(entry.inputs, from_gradients)) {
    entry.phase = STEPTAPE_OPTIMIZER;
  }
  tape.Begin(entry);
}

void Observer::EndOp(const at::RecordFunction& call) {
  const auto finish = c10::make_scope_exit([this] {
    op_.written.clear();
    op_.updated_unsaid.clear();
    op_.pending.draw.reset();
    op_.call = nullptr;
  });
  if (std::optional<Exchange> exchange = std::exchange(op_.exchange, {}))
    return EndCollective(*std::move(exchange), call);
  if (op_.traits == nullptr || tape_ == nullptr) return;
  if (!op_.has_entry && op_.pending.fate == PendingCall::Fate::kIgnored) return;
  const OpTraits& traits = *op_.traits;
  const bool raised = std::uncaught_exceptions() != op_.exceptions;
  const Values results = raised ? Values() : Last(traits.new_results.size(), call.outputs());
  c10::SmallVector<Output, 4> outputs;
  if (traits.effect != Effect::kViews) {
    for (size_t i = 0; i < results.size(); ++i) {
      if (!traits.new_results[i]) continue;
      const char* skipped = std::cmp_equal(i, traits.workspace) ? kWorkspace : nullptr;
      ForEachTensor(results[i], [&](const at::Tensor& result) {
        outputs.push_back({result.unsafeGetTensorImpl(), skipped});
      });
    }
    for (const auto& [tensor, skipped] : op_.written) outputs.push_back({tensor.unsafeGetTensorImpl(), skipped});
  }

  Tape::Lock tape(*tape_);
  if (!tape) return;
  RecipeBuilder* recipe = tape.recipe();
  if (raised) {
    // That is how checkpointing stops once it has all that it needs.
    if (Phase() == STEPTAPE_RECOMPUTE) op_.pending.fate = PendingCall::Fate::kIgnored;
    if (recipe != nullptr) recipe->Raised(traits, outputs, op_.pending);
    op_.pending.fate = PendingCall::Fate::kIgnored;
    outputs.clear();
  }
  RecipeBuilder::Reconsider(outputs, op_.pending);
  Producer op;
  if (op_.has_entry) {
    const bool computes = traits.effect == Effect::kComputes;
    op_.entry.keep = op_.pending.loads_outputs();
    op = tape.Record(op_.entry, std::span(outputs).first(computes ? outputs.size() : 0));
    tape.NoteWrites(computes ? op : Producer(), outputs);
    tape.NoteForward(op_.first_node, at::sequence_number::peek(), op);
    wrapping_.last = op;
    // The journal stays inside this op, so that an exception that ends the run is placed there.
    if (raised && Phase() != STEPTAPE_RECOMPUTE) tape.Begin(op_.entry);
  }
  if (recipe == nullptr) return;
  recipe->Finish(traits, results, outputs, op_.updated_unsaid, op_.has_entry ? &op : nullptr, op_.stretch, op_.pending);
}

Stretch Observer::CurrentStretch() const {
  if (!op_.has_entry) return Phase() == STEPTAPE_OPTIMIZER ? Stretch::kOptimizer : Stretch::kBetween;
  return Phase() == STEPTAPE_BACKWARD && !scopes_.empty() && !scopes_.back().foreign ? Stretch::kBackward
                                                                                     : Stretch::kForward;
}

int32_t Observer::Phase() const {
  // DDP and FSDP finish their reductions in callbacks of the backward pass, outside its nodes.
  if (scopes_.empty()) return torch::autograd::get_current_graph_task_id() < 0 ? STEPTAPE_FORWARD : STEPTAPE_BACKWARD;
  const Scope& scope = scopes_.back();
  if (scope.kind == ScopeKind::kOptimizer) return STEPTAPE_OPTIMIZER;
  if (scope.backward == nullptr) return backward_depth_ > 0 ? STEPTAPE_RECOMPUTE : STEPTAPE_FORWARD;
  return c10::GradMode::is_enabled() && !scope.builds_graph ? STEPTAPE_RECOMPUTE : STEPTAPE_BACKWARD;
}

void Observer::Locate(const char* type, Entry& entry) const {
  const Scope* scope = scopes_.empty() ? nullptr : &scopes_.back();
  entry.type = type;
  entry.phase = Phase();
  entry.graph = graph_;
  entry.forward = entry.phase == STEPTAPE_BACKWARD && scope != nullptr ? scope->forward : Producer();
  const bool shared = scope != nullptr && scope->source != nullptr && entry.phase != STEPTAPE_RECOMPUTE;
  entry.source = shared ? scope->source : host_->source_line();
  entry.inputs.clear();
}

void Observer::NameOp(std::string_view label, Tape::Lock& tape, Entry& entry) {
  Names& names = tape.names();
  if (scopes_.empty()) {
    entry.name = &names.NextOp(names.outside_modules(), label, tape.outside_modules());
    return;
  }
  Scope& scope = scopes_.back();
  if (scope.name == nullptr) scope.name = &names.Get(scope.text, scope.path);
  entry.name = &names.NextOp(*scope.name, label, scope.ops);
}

Writers::Contents Observer::Link(c10::TensorImpl& tensor, Unknown unknown, Tape::Lock& tape, Entry& entry) const {
  if (IsNoTensor(tensor) || WhyUnreadable(tensor) != nullptr || tensor.numel() == 0) return Writers::Contents::kWritten;
  const Writers::Contents contents = tape.writers().Find(tensor, entry.inputs);
  if (contents == Writers::Contents::kWritten || unknown == Unknown::kIgnore) return contents;

  const Entry input = {.name = &tape.names().Numbered(*entry.name, "input", entry.inputs.size()),
                       .source = entry.source,
                       .graph = entry.graph,
                       .kind = STEPTAPE_INPUT,
                       .phase = entry.phase,
                       .keep = unknown == Unknown::kIntroduceAndKeep};
  Output output[] = {{&tensor}};
  if (!input.keep && tensor.numel() > kLargestIntroduction / static_cast<int64_t>(tensor.itemsize())) {
    output->skipped = "it comes from outside the step, and is larger than 64 MiB";
  }
  entry.inputs.push_back(input.keep ? tape.Show(input, output) : tape.Record(input, output));
  tape.writers().Note(tensor, entry.inputs.back());
  return Writers::Contents::kWritten;
}

void Observer::Join(std::shared_ptr<Tape> tape, bool evaluating) {
  if (thread_ == 0) KnownThreads::Get().Add(thread_ = at::RecordFunction::currentThreadId());
  if (op_.call != nullptr) return;  // A custom op is calling a model, and that is part of the op.
  if (backward_depth_ == 0 || tape != tape_) PopTo(0);
  if (tape != tape_) foreign_.call = nullptr;
  tape_ = std::move(tape);
  graph_ = evaluating ? "evaluation" : "";
}

void Observer::Enter(ScopeKind kind, const char* name, const char* scope_path) {
  if (op_.call != nullptr) return;
  if (kind == ScopeKind::kOpaque && tape_ != nullptr && tape_->awaits_results()) {  // It may overwrite them unseen.
    const Unobserved unobserved(*this);
    if (Tape::Lock tape(*tape_); tape) tape.CompleteThoseDue();
  }
  Scope& scope = scopes_.emplace_back();
  scope.kind = kind;
  opaque_ += kind == ScopeKind::kOpaque ? 1 : 0;
  scope.text = name;
  scope.path = scope_path;
  scope.first_node = at::sequence_number::peek();
}

void Observer::Leave(ScopeKind kind) {
  if (op_.call != nullptr) return;
  for (size_t i = scopes_.size(); i-- > 0;) {
    if (scopes_[i].backward != nullptr) return;
    if (scopes_[i].kind != kind) continue;
    left_scope_had_ops_ = !scopes_[i].ops.empty();
    return PopTo(i);
  }
}

void Observer::PopTo(size_t size) {
  for (; scopes_.size() > size; scopes_.pop_back()) {
    opaque_ -= scopes_.back().kind == ScopeKind::kOpaque ? 1 : 0;
    backward_depth_ -= scopes_.back().backward != nullptr ? 1 : 0;
  }
}

void Observer::LeaveAsOp(const char* type, TensorHandles inputs, TensorHandles results) {
  if (op_.call != nullptr || scopes_.empty() || scopes_.back().kind != ScopeKind::kOpaque) return;
  const uint64_t first_node = scopes_.back().first_node;
  Leave(ScopeKind::kOpaque);
  if (!IsRecording()) {
    if (!IsFollowing()) return;
    if (Tape::Lock tape(*tape_); tape && tape.recipe() != nullptr) {
      tape.Distrust();
      if (Phase() == STEPTAPE_OPTIMIZER) tape.recipe()->Bridge(type, kCompiled, ToOutputs(results), nullptr);
    }
    return;
  }
  Entry entry;
  Locate(type, entry);
  auto outputs = ToOutputs(results);
  const Unobserved unobserved(*this);
  Tape::Lock tape(*tape_);
  if (!tape) return;
  NameOp(type, tape, entry);
  for (const Output& input : ToOutputs(inputs)) Link(*input.tensor, Unknown::kIntroduce, tape, entry);
  entry.keep = tape.recipe() != nullptr;
  const Producer op = tape.Record(entry, outputs);
  tape.Distrust();
  if (entry.keep) tape.recipe()->Bridge(type, kCompiled, outputs, &op);
  tape.NoteWrites(op, outputs);
  tape.NoteForward(first_node, at::sequence_number::peek(), op);
}

void Observer::Record(int32_t kind, const char* name, const char* type, const char* scope, TensorHandles tensors,
                      bool unchanged) {
  if (op_.call != nullptr || !IsRecording()) return;
  const int32_t phase = kind == STEPTAPE_GRADIENT ? STEPTAPE_BACKWARD
                        : backward_depth_ > 0     ? STEPTAPE_RECOMPUTE
                                                  : STEPTAPE_FORWARD;
  Entry entry = {.type = type,
                 .source = host_->source_line(),
                 .graph = graph_,
                 .kind = kind,
                 .phase = phase,
                 .unchanged = unchanged && left_scope_had_ops_};
  auto outputs = ToOutputs(tensors);
  const Unobserved unobserved(*this);
  Tape::Lock tape(*tape_);
  if (!tape) return;
  entry.name = &tape.names().Get(name, scope);
  for (const Output& output : outputs) {
    if (output.skipped != nullptr) continue;
    tape.CompleteFor(*output.tensor);
    Link(*output.tensor, Unknown::kIgnore, tape, entry);
  }
  entry.keep = kind == STEPTAPE_INPUT && tape.recipe() != nullptr;
  const Producer recorded = tape.Show(entry, outputs);
  if (kind == STEPTAPE_GRADIENT || (kind == STEPTAPE_INPUT && entry.inputs.empty())) tape.NoteWrites(recorded, outputs);
}

void Observer::ReportFault(const char* cause) {
  if (tape_ == nullptr) return;
  const std::string_view text = cause;  // Torch's messages go on with a stack trace.
  const std::string message = "an op is not recorded: " + std::string(text.substr(0, text.find('\n')));
  if (Tape::Lock tape(*tape_); tape) tape.ReportFault(message.c_str());
}

}  // namespace steptape::probe
