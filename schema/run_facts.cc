#include "schema/run_facts.h"

namespace steptape {
namespace {

constexpr std::string_view kShuffles = "shuffles";

// A damaged trace may hold any number.
int64_t WholeNumber(double value) { return value >= 0 && value < 0x1p62 ? static_cast<int64_t>(value) : 0; }

}  // namespace

Event EventOf(const MemoryUse& memory) {
  return {.kind = EventKind::kMemory, .value = static_cast<double>(memory.host_bytes), .count = memory.device_bytes};
}

Event EventOf(const HeldGraph& held) { return {.kind = EventKind::kHeldGraph, .name = held.name, .detail = held.kind}; }

Event EventOf(const LoaderProgress& loader) {
  return {.kind = EventKind::kLoader,
          .name = std::string(loader.shuffles ? kShuffles : ""),
          .value = static_cast<double>(loader.length),
          .stream = loader.fetched,
          .task = loader.position,
          .detail = loader.takes_first_at};
}

std::optional<MemoryUse> MemoryIn(const std::vector<Event>& events) {
  const auto event = std::ranges::find(events, EventKind::kMemory, &Event::kind);
  if (event == events.end()) return std::nullopt;
  return MemoryUse{static_cast<uint64_t>(WholeNumber(event->value)), event->count};
}

std::vector<HeldGraph> HeldGraphsIn(const std::vector<Event>& events) {
  std::vector<HeldGraph> all;
  for (const Event& event : events) {
    if (event.kind == EventKind::kHeldGraph) all.push_back({event.name, event.detail});
  }
  return all;
}

std::vector<LoaderProgress> LoaderProgressIn(const std::vector<Event>& events) {
  std::vector<LoaderProgress> all;
  for (const Event& event : events) {
    if (event.kind != EventKind::kLoader) continue;
    all.push_back({event.task, event.stream, WholeNumber(event.value), event.name == kShuffles, event.detail});
  }
  return all;
}

}  // namespace steptape
