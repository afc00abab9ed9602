#pragma once

#include <optional>
#include <vector>

#include "schema/model.h"
#include "steptape/run_facts.h"

// How the facts of steptape/run_facts.h are stored as events, and what counts as a step's batch.
namespace steptape {

Event EventOf(const MemoryUse& memory);
Event EventOf(const HeldGraph& held);
Event EventOf(const LoaderProgress& loader);

std::optional<MemoryUse> MemoryIn(const std::vector<Event>& events);
std::vector<HeldGraph> HeldGraphsIn(const std::vector<Event>& events);
std::vector<LoaderProgress> LoaderProgressIn(const std::vector<Event>& events);

// The arguments of the model in the training pass make up the batch.
inline bool IsBatch(const Node& node, std::string_view graph) {
  return node.Is(TensorRole::kBatch) && !IsSidePass(graph) && node.phase == Phase::kForward;
}
// Adds one tensor to a digest that tells batches apart. The digest of no tensor is 0.
constexpr uint64_t WithBatchTensor(uint64_t digest, const Summary& summary) {
  return (digest + summary.count) * 0x9E3779B97F4A7C15 + summary.fingerprint;
}

}  // namespace steptape
