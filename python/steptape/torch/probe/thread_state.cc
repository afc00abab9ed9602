#include "thread_state.h"

#include <unordered_set>

namespace steptape::probe {
namespace {

// An op that gathers from a data set reads little of it, and summarising all of it would cost far more than the op.
constexpr int64_t kLargestIntroduction = int64_t{64} << 20;

struct KnownThreads {
  std::mutex mutex;
  std::unordered_set<uint64_t> ids;

  static KnownThreads& Get() {
    static auto* known = new KnownThreads;  // Threads may outlive static destructors.
    return *known;
  }
};

}  // namespace

void known_threads::Add(uint64_t id) {
  const std::lock_guard lock(KnownThreads::Get().mutex);
  KnownThreads::Get().ids.insert(id);
}

void known_threads::Remove(uint64_t id) {
  const std::lock_guard lock(KnownThreads::Get().mutex);
  KnownThreads::Get().ids.erase(id);
}

bool known_threads::Has(uint64_t id) {
  const std::lock_guard lock(KnownThreads::Get().mutex);
  return KnownThreads::Get().ids.contains(id);
}

void ThreadState::Locate(const char* type, Entry& entry) {
  const Scope* scope = scopes.innermost();
  entry.type = type;
  entry.phase = scopes.Phase();
  entry.graph = Graph();
  entry.forward = entry.phase == STEPTAPE_BACKWARD && scope != nullptr ? scope->forward : Producer();
  const bool shared = scope != nullptr && scope->source != nullptr && entry.phase != STEPTAPE_RECOMPUTE;
  if (const GraphRun* run = PlacingRun()) {
    entry.source = run->Place().source;
  } else if (shared && scope->caller != nullptr) {  // A backward() or a hook of the script's has lines of its own.
    const char* line = host->source_line();
    entry.source = std::string_view(line) == scope->caller ? scope->source : line;
  } else {
    entry.source = shared ? scope->source : host->source_line();
  }
  entry.inputs.clear();
}

void ThreadState::NameOp(std::string_view label, StepMemory& memory, Entry& entry) {
  if (GraphRun* run = PlacingRun(); run != nullptr && run->NameOp(label, memory, entry)) return;
  Names& names = memory.names;
  Scope* scope = scopes.innermost();
  if (scope == nullptr) {
    entry.name = &names.NextOp(names.outside_modules(), label, memory.outside_modules);
    return;
  }
  if (scope->name == nullptr) scope->name = &names.Get(scope->text, scope->path);
  entry.name = &names.NextOp(*scope->name, label, scope->ops);
}

Writers::Contents ThreadState::Link(c10::TensorImpl& tensor, Unknown unknown, StepMemory& memory, Entry& entry) {
  if (IsNoTensor(tensor) || WhyUnreadable(tensor) != nullptr || tensor.numel() == 0) return Writers::Contents::kWritten;
  const Writers::Contents contents = memory.writers.Find(tensor, entry.inputs);
  if (contents == Writers::Contents::kWritten || unknown == Unknown::kIgnore) return contents;

  const Entry input = {.name = &memory.names.Numbered(*entry.name, "input", entry.inputs.size()),
                       .source = entry.source,
                       .graph = entry.graph,
                       .kind = STEPTAPE_INPUT,
                       .phase = entry.phase,
                       .keep = unknown == Unknown::kIntroduceAndKeep};
  Output output[] = {{&tensor}};
  if (!input.keep && tensor.numel() > kLargestIntroduction / static_cast<int64_t>(tensor.itemsize())) {
    output->skipped = "it comes from outside the step, and is larger than 64 MiB";
  }
  entry.inputs.push_back(input.keep ? memory.Show(input, output) : memory.entries.Record(input, output));
  memory.writers.Note(tensor, entry.inputs.back());
  return Writers::Contents::kWritten;
}

}  // namespace steptape::probe
