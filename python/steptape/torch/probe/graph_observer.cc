#include "graph_observer.h"

#include <c10/util/ScopeExit.h>

namespace steptape::probe {
namespace {

constexpr const char* kKernelType = "inductor::fused";
constexpr const char* kWholeType = "compiled";

template <typename T>
std::span<const T> All(const Items<T>& items) {
  return {items.data, items.size};
}

// Null if the site had something else there.
c10::TensorImpl* TensorAt(TensorHandles tensors, int32_t index) {
  return index >= 0 && std::cmp_less(index, tensors.size) ? static_cast<c10::TensorImpl*>(tensors.data[index].tensor)
                                                          : nullptr;
}

// The buffer in the shape that the module gives it, or null if it does not fit.
c10::intrusive_ptr<c10::TensorImpl> Reshaped(const c10::TensorImpl& buffer, Items<int64_t> wanted,
                                             Items<int64_t> sizes) {
  if (WhyUnreadable(buffer) != nullptr || !IsPlain(buffer)) return {};
  c10::SmallVector<int64_t, 6> shape;
  int64_t known = 1;
  for (const int64_t size : All(wanted)) {
    shape.push_back(size < -1 && std::cmp_less(-2 - size, sizes.size) ? sizes.data[-2 - size] : size);
    if (shape.back() >= 0) known *= shape.back();
  }
  for (int64_t& size : shape) {
    if (size < 0) known *= size = known > 0 ? buffer.numel() / known : 0;
  }
  if (known != buffer.numel()) return {};
  auto view = c10::make_intrusive<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(buffer.unsafe_storage()),
                                                   buffer.key_set(), buffer.dtype());
  view->set_sizes_contiguous(shape);
  view->set_storage_offset(buffer.storage_offset());
  return view;
}

}  // namespace

void GraphObserver::Begin(const GraphCall& call, Items<GraphValue> arguments) {
  GraphRun& run = thread_.runs.emplace_back(call);
  const bool records = thread_.IsRecordingOps();
  if (records || thread_.IsFollowing()) {
    if (records) thread_.Locate(kWholeType, run.whole);
    const Scopes::Hidden hidden(thread_.scopes);
    if (const Tape::Lock memory(*thread_.tape); memory) {
      memory->exchanges.CompleteThoseDue();
      run.replays = memory->replays;
      if (records && call.is_backward) RecordStartOfBackward(*memory, run.whole);
      if (memory->recipe() != nullptr && call.description != nullptr && *call.description != 0)
        run.pending = memory->recipe()->BeginGraph(call, arguments);
      const bool is_one_op = records && call.why_one_op != nullptr;
      if (is_one_op) thread_.NameOp(kWholeType, *memory, run.whole);
      for (const GraphValue& argument : records&& call.may_be_one_op ? All(arguments) : All<GraphValue>({})) {
        using enum ThreadState::Unknown;
        if (auto* tensor = static_cast<c10::TensorImpl*>(argument.tensor))
          ThreadState::Link(*tensor, is_one_op ? kIntroduce : kIgnore, *memory, run.whole);
      }
      if (is_one_op) memory->entries.Begin(run.whole);
    }
  }
  Hide(run, call.why_one_op != nullptr);
}

// The first op of a backward pass says which tensor is differentiated, and a graph's first kernel may not.
void GraphObserver::RecordStartOfBackward(StepMemory& memory, Entry& entry) {
  if (entry.forward.name == nullptr) return;
  Entry start = entry;
  start.type = "CompiledFunctionBackward";
  start.meaning.effects = STEPTAPE_EFFECT_COMPILED;
  thread_.NameOp("graph", memory, start);
  memory.entries.Record(start, {});
}

const GraphSite* GraphObserver::SiteOf(uint64_t number) {
  const GraphRun* run = thread_.Run();
  return run != nullptr && number - run->call.code < run->call.sites.size
             ? &run->call.sites.data[number - run->call.code]
             : nullptr;
}

void GraphObserver::Hide(GraphRun& run, bool on) {
  if (std::exchange(run.is_hiding, on) == on) return;
  on ? thread_.scopes.Enter(ScopeKind::kOpaque, "", "") : void(thread_.scopes.Leave(ScopeKind::kOpaque));
}

void GraphObserver::BeginSite(uint64_t number) {
  const GraphSite* site = SiteOf(number);
  if (site == nullptr) return;
  GraphRun& run = *thread_.Run();
  run.op = site->op_count > 0 ? &run.call.ops.data[site->first_op] : nullptr;
  if (site->runs_subgraph) run.subgraph = run.op;
  run.depth = thread_.scopes.depth();
  run.op_has_entry = false;
  run.has_run_a_site |= thread_.IsRecordingOps();
  run.entry.name = nullptr;
  if (!site->is_kernel) return;
  if (run.op != nullptr && thread_.IsRecordingOps()) {
    thread_.Locate(kKernelType, run.entry);
    const Scopes::Hidden hidden(thread_.scopes);
    if (const Tape::Lock memory(*thread_.tape); memory) {
      memory->exchanges.CompleteThoseDue();  // The kernel may overwrite their results.
      memory->writers.DropFreed();
      thread_.NameOp("fused", *memory, run.entry);
      memory->entries.Begin(run.entry);
    }
  }
  Hide(run, true);  // A Triton kernel's first call tries it out on copies.
}

void GraphObserver::EndSite(uint64_t number, TensorHandles tensors) {
  const GraphSite* site = SiteOf(number);
  if (site == nullptr) return;
  GraphRun& run = *thread_.Run();
  const auto finish = c10::make_scope_exit([&] { run.op = nullptr; });
  Hide(run, false);
  if (site->runs_subgraph) run.subgraph = nullptr;
  if (!thread_.IsRecording()) return;
  const bool went_unseen =
      site->writes_its_tensor && !run.op_has_entry && run.op != nullptr && thread_.IsRecordingOps();
  if (site->runs_subgraph) run.entry.name = nullptr;
  if (run.entry.name == nullptr && !went_unseen && site->results.size == 0) return;
  if (went_unseen) thread_.Locate(kKernelType, run.entry);
  const Scopes::Hidden hidden(thread_.scopes);
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  if (went_unseen) thread_.NameOp("fused", *memory, run.entry);
  if (run.entry.name != nullptr) RecordKernel(run, *site, tensors, *memory);
  for (const ModuleResult& result : All(site->results)) RecordResult(run, *site, result, tensors, *memory);
}

void GraphObserver::RecordKernel(GraphRun& run, const GraphSite& site, TensorHandles tensors, StepMemory& memory) {
  const std::span<const GraphOp> ops = All(run.call.ops).subspan(site.first_op, site.op_count);
  c10::SmallVector<Entry, 2> entries(ops.size(), run.entry);
  // Every edge leads to what the memory held before the kernel ran.
  for (size_t i = 0; i < ops.size(); ++i) {
    Entry& entry = entries[i];
    run.op = &ops[i];
    if (i > 0) thread_.NameOp("fused", memory, entry);
    entry.source = run.Place().source;
    entry.arguments = ops[i].arguments;
    entry.keep = run.pending && (ops[i].effects & STEPTAPE_EFFECT_RANDOM) != 0;  // A rerun cannot draw the same.
    entry.meaning.effects = (ops[i].effects & ~STEPTAPE_EFFECT_NO_GRAD) | run.NoGradEffect(entry);
    const auto link = [&](Items<int32_t> indices, ThreadState::Unknown unknown) {
      for (const int32_t index : All(indices)) {
        if (c10::TensorImpl* tensor = TensorAt(tensors, index)) {
          memory.exchanges.CompleteFor(*tensor);
          ThreadState::Link(*tensor, unknown, memory, entry);
        }
      }
    };
    link(ops[i].reads, ThreadState::Unknown::kIgnore);
    link(ops[i].given, ThreadState::Unknown::kIntroduce);
  }
  c10::SmallVector<Producer, 2> recorded;
  for (size_t i = 0; i < ops.size(); ++i) {
    Outputs outputs;
    for (const int32_t index : All(ops[i].writes)) {
      if (c10::TensorImpl* tensor = TensorAt(tensors, index))
        outputs.push_back({.tensor = tensor,
                           .skipped = ops[i].is_partly_written ? "part of it may still be uninitialised" : nullptr,
                           .is_written = true});
    }
    for (size_t pair = 0; pair + 1 < ops[i].follows.size; pair += 2) {
      entries[i].inputs.push_back(recorded[ops[i].follows.data[pair]]);
      entries[i].inputs.back().slot = ops[i].follows.data[pair + 1];
    }
    run.op = &ops[i];
    recorded.push_back(memory.entries.Record(entries[i], outputs));
    memory.NoteWrites(recorded.back(), outputs);
    run.Note(recorded.back(), outputs, memory);
  }
}

void GraphObserver::RecordResult(GraphRun& run, const GraphSite& site, const ModuleResult& result,
                                 TensorHandles tensors, StepMemory& memory) {
  const GraphModule* module = run.ModuleAt(result.module);
  c10::TensorImpl* tensor = TensorAt(tensors, result.tensor);
  if (module == nullptr || (tensor == nullptr && result.tensor >= 0)) return;
  const auto reshaped = result.is_reshaped ? Reshaped(*tensor, result.shape, run.call.sizes) : nullptr;
  if (result.is_reshaped && reshaped == nullptr) return;
  const bool records_ops = memory.settings().records_ops;
  const bool training = run.call.training.data[result.module] != 0;
  Entry entry = {
      .name = &memory.names.Get(module->name, module->scope),
      .type = module->type,
      .source = result.source,
      .graph = thread_.Graph(),
      .phase = thread_.scopes.InBackwardPass() ? STEPTAPE_RECOMPUTE : STEPTAPE_FORWARD,
      .unchanged = records_ops,
      .meaning = {STEPTAPE_EFFECT_MODULE, 0, 0, training ? STEPTAPE_YES : STEPTAPE_NO, 0, 0, nullptr, nullptr}};
  Outputs outputs;
  if (tensor != nullptr) outputs.push_back({reshaped != nullptr ? reshaped.get() : tensor});
  if (tensor != nullptr && records_ops) ThreadState::Link(*tensor, ThreadState::Unknown::kIgnore, memory, entry);
  if (!run.is_inductors()) return void(memory.Show(entry, outputs));
  const Producer recorded = memory.entries.Record(entry, outputs);
  for (int32_t op = site.first_op; run.pending && !entry.inputs.empty() && op < site.first_op + site.op_count; ++op) {
    const Producer &writer = run.pending->ops[op].first, &buffer = entry.inputs.front();
    if (writer.name == buffer.name && writer.call == buffer.call)
      run.pending->aliases.emplace_back(recorded, op, buffer.slot);
  }
}

void GraphObserver::RecordWhole(GraphRun& run, const GraphEnd& end, StepMemory& memory) {
  Outputs outputs;
  for (const GraphValue& result : All(end.results).first(std::min(end.visible, end.results.size))) {
    if (result.tensor != nullptr) outputs.push_back({static_cast<c10::TensorImpl*>(result.tensor)});
  }
  if (run.whole.name == nullptr) thread_.NameOp(kWholeType, memory, run.whole);
  if (run.call.why_one_op != nullptr) run.whole.arguments = run.call.why_one_op;
  run.whole.keep = memory.recipe() != nullptr;
  const Producer op = memory.entries.Record(run.whole, outputs);
  if (run.whole.keep) memory.recipe()->Bridge(kWholeType, "its kernels are not understood", outputs, &op);
  memory.NoteWrites(op, outputs);
  if (run.call.node >= 0 && !run.call.is_backward) memory.forward_ops.Note(run.call.node, run.call.node + 1, op);
}

void GraphObserver::End(const GraphEnd& end) {
  if (thread_.runs.empty()) return;
  GraphRun& run = thread_.runs.back();
  const auto finish = c10::make_scope_exit([this] { thread_.runs.pop_back(); });
  Hide(run, false);
  run.op = nullptr;
  const bool records = thread_.IsRecordingOps();
  if (!records && !thread_.IsFollowing()) return;
  const Scopes::Hidden hidden(thread_.scopes);
  const Tape::Lock memory(*thread_.tape);
  if (!memory) return;
  RecipeBuilder* recipe = memory->recipe();
  const bool went_unseen = !run.has_run_a_site && run.replays == memory->replays;
  if (run.is_inductors() && went_unseen) memory->Distrust();
  if (records && run.call.may_be_one_op && went_unseen && !end.raised) return RecordWhole(run, end, *memory);
  if (run.pending && recipe != nullptr) recipe->EndGraph(*run.pending, end);
  const auto ops = memory->compiled_ops.find(run.call.node);
  if (!run.call.is_backward && ops != memory->compiled_ops.end() && run.call.first_result >= 0) {
    if (const Producer& op = ops->second[run.call.first_result]; op.name != nullptr)
      memory->forward_ops.Note(run.call.node, run.call.node + 1, op);
  }
}

}  // namespace steptape::probe
