#include "replayer/trace/peers.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {
namespace {

// A step's values may lie with a later one, as those that a snapshot has do.
constexpr int64_t kWindowMargin = 16;

// The attempts that may be of the launch. That of one whose description is lost cannot be told.
std::vector<const Attempt*> AttemptsOf(const Trace& trace, const Attempt& like) {
  std::vector<const Attempt*> found;
  for (const Attempt& attempt : trace.attempts()) {
    if (!attempt.first_step && attempt.number != like.number) continue;
    if (attempt.info && like.info ? LaunchOf(*attempt.info) == LaunchOf(*like.info) : attempt.number == like.number)
      found.push_back(&attempt);
  }
  return found;
}

bool EndedBefore(const Step& step, const Attempt& attempt) {
  return attempt.info && step.facts.end_ns < attempt.info->started_ns;
}

}  // namespace

Result<std::shared_ptr<Trace>> Peers::Open(uint32_t rank) {
  if (const auto known = open_.find(rank); known != open_.end()) return known->second;
  Result<Trace> opened = home_.OpenPeer(rank);
  if (!opened.ok()) return open_.emplace(rank, opened.error()).first->second;
  auto trace = std::make_shared<Trace>(*std::move(opened));
  if (indexed_steps_ < most_indexed_steps_) {
    indexed_steps_ += trace->steps().size();
    open_.emplace(rank, trace);
  }
  return trace;
}

Result<std::shared_ptr<Trace>> Peers::OpenNear(uint32_t rank, int64_t step) {
  if (const auto known = windows_.find(rank); known != windows_.end() && known->second.steps.Contains(step))
    return known->second.trace;
  STEPTAPE_ASSIGN(std::shared_ptr<Trace> trace, Open(rank));
  if (open_.contains(rank)) return trace;
  const int64_t every = trace->attempts().back().every();
  const auto reach = static_cast<int64_t>(most_indexed_steps_ / home_.rank_count()) * std::min<int64_t>(every, 1 << 20);
  const StepRange steps = {step - reach / 4, step + reach};
  trace->IndexOnly({steps.first, steps.last + kWindowMargin});
  windows_[rank] = {trace, steps};
  return trace;
}

Result<std::shared_ptr<const Step>> Peers::StepOf(const Step& own, uint32_t rank, int64_t number) {
  const auto lacking = [rank](std::string_view why) {
    return MakeError(ErrorCode::kNotRecorded, "rank {} {}", rank, why);
  };
  if (!home_.HasRank(rank)) return lacking("is missing");
  const Result<std::shared_ptr<Trace>> opened = OpenNear(rank, number);
  if (!opened.ok()) return lacking("cannot be read: " + opened.error().message);
  const Attempt* attempt = home_.FindAttempt(own.segment.attempt);
  if (attempt == nullptr) return lacking("is from another run");
  // A rank that missed a restart, or moved to another folder, has fewer attempts. So they are paired from the last.
  const std::vector<const Attempt*> ours = AttemptsOf(home_, *attempt), theirs = AttemptsOf(**opened, *attempt);
  const auto from_last = static_cast<size_t>(std::find(ours.rbegin(), ours.rend(), attempt) - ours.rbegin());
  const char* const kElsewhere = "is from another run, or had no part in this attempt";
  if (theirs.empty()) return lacking(kElsewhere);
  const Attempt& paired = *theirs[theirs.size() - 1 - std::min(from_last, theirs.size() - 1)];
  std::shared_ptr<const Step> step = (*opened)->LoadOfAttempt(paired.number, number);
  if (step == nullptr) return lacking(fmt::format("lacks step {}", FormatStep(number)));
  const bool apart = number != kInitialStep && (EndedBefore(*step, *attempt) || EndedBefore(own, paired));
  if (ours.size() != theirs.size() && apart) return lacking(kElsewhere);
  return step;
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
    if (rank == whole.rank()) continue;
    Result<Trace> peer = whole.OpenPeer(rank);
    if (!peer.ok()) continue;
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
