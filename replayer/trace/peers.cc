#include "replayer/trace/peers.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {
namespace {

const Attempt* AttemptNumbered(const Trace& trace, uint32_t number) {
  const auto found = std::ranges::find(trace.attempts(), number, &Attempt::number);
  return found == trace.attempts().end() ? nullptr : &*found;
}

bool OfOneRun(const Attempt* a, const Attempt* b) {
  if (a == nullptr || b == nullptr) return false;
  return !a->info || !b->info || (a->info->run_id == b->info->run_id && a->info->world_size == b->info->world_size);
}

}  // namespace

Result<std::shared_ptr<Trace>> Peers::Open(uint32_t rank) {
  if (const auto known = open_.find(rank); known != open_.end()) return known->second;
  Result<Trace> opened = home_.OpenPeer(rank);
  if (!opened.ok()) return open_.emplace(rank, opened.error()).first->second;
  auto trace = std::make_shared<Trace>(*std::move(opened));
  if (indexed_steps_ < kMostIndexedSteps) {
    indexed_steps_ += trace->steps().size();
    open_.emplace(rank, trace);
  }
  return trace;
}

Result<std::shared_ptr<const Step>> Peers::StepBeside(const Step& own, uint32_t rank) {
  const auto lacking = [rank](std::string_view why) {
    return MakeError(ErrorCode::kNotRecorded, "rank {} {}", rank, why);
  };
  if (!home_.HasRank(rank)) return lacking("is missing");
  const Result<std::shared_ptr<Trace>> opened = Open(rank);
  if (!opened.ok()) return lacking("cannot be read: " + opened.error().message);
  Trace& peer = **opened;
  // A rank that missed a restart, or moved to another folder, numbers its attempts otherwise.
  const Attempt* ours = AttemptNumbered(home_, own.segment.attempt);
  const Attempt* theirs = AttemptNumbered(peer, own.segment.attempt);
  if (ours == &home_.attempts().back() && (!OfOneRun(ours, theirs) || theirs->steps.empty()))
    theirs = &peer.attempts().back();
  if (!OfOneRun(ours, theirs)) return lacking("is from another run");
  if (std::shared_ptr<const Step> step = peer.LoadOfAttempt(theirs->number, own.number)) return step;
  return lacking(fmt::format("lacks step {}", FormatStep(own.number)));
}

Result<OwnedTensor> FindInRun(Trace& whole, std::span<const uint32_t> ranks, int64_t number, std::string_view name,
                              std::optional<uint32_t> call) {
  const auto find_in = [&](Trace& trace) -> Result<OwnedTensor> {
    STEPTAPE_ASSIGN(std::shared_ptr<const Step> step, trace.Load(number));
    STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, name, call));
    return OwnedTensor{std::move(step), tensor};
  };
  Result<OwnedTensor> found = find_in(whole);
  for (const uint32_t rank : ranks) {
    if (found.ok() && found->tensor.row().placement > 0) break;
    Result<Trace> peer = whole.OpenPeer(rank);
    if (rank == whole.rank() || !peer.ok()) continue;
    if (!found.ok()) peer->BeginJoining();
    Result<OwnedTensor> other = find_in(*peer);
    if (!other.ok()) continue;
    if (!found.ok()) {
      found = std::move(other);
    } else if (found->tensor.summary() != nullptr && other->tensor.summary() != nullptr &&
               !found->tensor.Equals(other->tensor)) {
      return Invalid("'{}' has {} ranks, and {} has no placement and differs between them. Choose one with rank=",
                     whole.path(), ranks.size(), name);
    }
  }
  return found;
}

}  // namespace steptape
