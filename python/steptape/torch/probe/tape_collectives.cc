// A collective's results are recorded when the run shows that it has them, because the probe never waits for one.
#include <algorithm>

#include "recipe_builder.h"
#include "tape.h"

namespace steptape::probe {
namespace {

// Each holds its results in memory.
constexpr size_t kMostUnderWay = 256;
constexpr int64_t kMostBytesHeld = 64 << 20;
constexpr const char* kNotCompleted = "its collective was not known to have completed";

}  // namespace

void Tape::Lock::Await(Exchange& exchange) {
  std::list<Exchange>& under_way = tape_.memory_->under_way;
  under_way.push_back(std::move(exchange));
  tape_.awaits_results_ = true;
  if (under_way.size() > kMostUnderWay) Complete(under_way.begin(), under_way.front().HasCompleted());
  // A backward pass holds its buckets anyway, and their order in the trace should not depend on timing.
  const auto is_loose = [](const Exchange& each) { return each.start.phase != STEPTAPE_BACKWARD; };
  int64_t held = 0;
  for (const Exchange& each : under_way)
    held += is_loose(each) && &each != &under_way.back() ? each.received_bytes() : 0;
  if (held > kMostBytesHeld)
    CompleteIf(
        [&](const Exchange& each) { return is_loose(each) && &each != &under_way.back() && each.HasCompleted(); });
}

template <typename Predicate>
bool Tape::Lock::CompleteIf(const Predicate& predicate) {
  std::list<Exchange>& under_way = tape_.memory_->under_way;
  const size_t before = under_way.size();
  for (auto next = under_way.begin(); next != under_way.end();) {
    if (const auto exchange = next++; predicate(*exchange)) Complete(exchange, /*arrived=*/true);
  }
  return under_way.size() < before;
}

bool Tape::Lock::CompleteFor(const c10::TensorImpl& tensor) {
  if (!tape_.awaits_results() || IsNoTensor(tensor) || WhyUnreadable(tensor) != nullptr) return false;
  return CompleteIf([&](const Exchange& exchange) { return exchange.Receives(tensor); });
}

void Tape::Lock::CompleteThoseDue() {
  CompleteIf([](const Exchange& exchange) { return exchange.IsDue(); });
}

void Tape::Lock::CompleteAll() {
  std::list<Exchange>& under_way = tape_.memory_->under_way;
  while (!under_way.empty()) Complete(under_way.begin(), under_way.front().HasCompleted());
}

bool Tape::Lock::Delivers(const c10::TensorImpl& target, const c10::TensorImpl& source) {
  if (WhyUnreadable(target) != nullptr || WhyUnreadable(source) != nullptr) return false;
  std::list<Exchange>& under_way = tape_.memory_->under_way;
  const auto exchange = std::ranges::find_if(under_way, [&](const Exchange& each) { return each.Receives(target); });
  Producers producers;
  if (exchange == under_way.end() || writers().Find(source, producers) != Writers::Contents::kUnknown) return false;
  exchange->NoteDelivered();
  return true;
}

void Tape::Lock::Complete(std::list<Exchange>::iterator exchange, bool arrived) {
  completed_.splice(completed_.end(), tape_.memory_->under_way, exchange);
  tape_.awaits_results_ = !tape_.memory_->under_way.empty();
  const Producer& start = exchange->start;
  const steptape_collective fields = exchange->Fields(/*completed=*/true);
  Entry entry = {.name = &names().Get(start.name->text + ".done", start.name->scope),
                 .type = exchange->type().c_str(),
                 .source = start.source,
                 .graph = exchange->graph,
                 .phase = start.phase,
                 .keep = recipe() != nullptr,
                 .collective = &fields};
  for (uint32_t slot = 0; slot < std::max<size_t>(exchange->sent_count, 1); ++slot)
    entry.inputs.emplace_back(start).slot = slot;
  c10::SmallVector<Output, 4> outputs;
  for (const at::Tensor& tensor : exchange->received()) {
    outputs.push_back({.tensor = tensor.unsafeGetTensorImpl(),
                       .skipped = arrived ? nullptr : kNotCompleted,
                       .placing = {exchange->placement(), nullptr}});
  }
  const Producer done = Record(entry, outputs);
  if (recipe() != nullptr) recipe()->Bridge(entry.type, nullptr, outputs, &done);
  if (arrived) NoteWrites(done, outputs);
}

}  // namespace steptape::probe
