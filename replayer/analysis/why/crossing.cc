// Takes a walk on from where a collective brought the value, on the rank that sent it.
#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "replayer/analysis/findings/lineage.h"
#include "replayer/analysis/why/walk.h"
#include "replayer/trace/peers.h"

namespace steptape {
namespace {

constexpr int kMostCrossings = 1024;
constexpr double kLeastSurgeOfSender = 2;

// What the ranks of a collective sent into it.
struct Senders {
  std::optional<OwnedTensor> culprit;
  RankList bad;
  std::string unknown;  // Why the first that could not be looked at could not.
};

const Entry* StartOf(const CollectiveOp& wanted, const Step& step) {
  for (const CollectiveOp& op : step.tensors.collectives) {
    if (!op.completed && op.sequence == wanted.sequence && op.group == wanted.group &&
        op.position < step.layout->ops().size())
      return &step.layout->ops()[op.position];
  }
  return nullptr;
}

// How far into its step a rank first computed something that is not finite, and is no mask.
size_t FirstBadPosition(const Step& step) {
  for (const Entry& entry : step.layout->ops()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const Summary* summary = Tensor(step, entry, slot).summary();
      if (summary != nullptr && summary->nan + summary->positive_inf > 0) return entry.position;
    }
  }
  return step.layout->ops().size();
}

// The culprit is the one that went bad first, or with `surge` the largest.
Senders FindSenders(Peers& peers, const Step& own, const CollectiveOp& collective, bool surge) {
  Senders senders;
  const auto note_unknown = [&](std::string why) {
    if (senders.unknown.empty()) senders.unknown = std::move(why);
  };
  const Result<RankList> members = RankList::Parse(collective.ranks);
  if (!members.ok()) return {.culprit = {}, .bad = {}, .unknown = members.error().message};
  double best = 0;
  for (const uint32_t rank : members->Expanded()) {
    if (rank == own.segment.rank) continue;
    const Result<std::shared_ptr<const Step>> step = peers.StepBeside(own, rank);
    const Entry* start = step.ok() ? StartOf(collective, **step) : nullptr;
    if (start == nullptr)
      note_unknown(step.ok() ? fmt::format("rank {} did not record it in that step", rank) : step.error().message);
    for (uint32_t slot = 0; start != nullptr && slot < start->node->outputs; ++slot) {
      const Tensor sent(**step, *start, slot);
      if (sent.summary() == nullptr) note_unknown(fmt::format("on rank {} {}", rank, sent.WhyNotRecorded()));
      if (sent.summary() == nullptr || (surge ? sent.summary()->finite() == 0 : !IsBad(sent))) continue;
      const double score = surge ? Peak(*sent.summary()) : -static_cast<double>(FirstBadPosition(**step));
      if (!senders.culprit || score > best) {
        senders.culprit = {*step, sent};
        best = score;
      }
      if (surge) continue;
      senders.bad.Append(rank);
      break;
    }
  }
  return senders;
}

// Without its collective, a reduced gradient leads to what a rank computed by itself: its own share of that gradient,
// or else the first thing that went bad on it.
std::optional<Tensor> OwnBadTensor(const Step& step, const std::string& gradient) {
  std::optional<Tensor> first;
  for (const Entry& entry : step.layout->ops()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const Tensor tensor(step, entry, slot);
      if (!IsBad(tensor) || OnlyNegativeInf(*tensor.summary()) || IsReceived(tensor)) continue;
      if (entry.node->name == gradient) return tensor;
      if (!first && entry.node->phase != Phase::kOptimizer) first = tensor;
    }
  }
  return first;
}

// The walk from there, on the rank that went bad first. Its chain is empty if none did.
Explanation WalkFromReducedGradient(const Trace& trace, const Tensor& gradient) {
  Peers peers(trace);
  std::optional<OwnedTensor> culprit;
  for (const uint32_t rank : gradient.placement()->ranks().Expanded()) {
    const Result<std::shared_ptr<const Step>> step = peers.StepBeside(gradient.step(), rank);
    const std::optional<Tensor> own = step.ok() ? OwnBadTensor(**step, gradient.node().name) : std::nullopt;
    if (own && (!culprit || FirstBadPosition(**step) < FirstBadPosition(*culprit->step))) culprit = {*step, *own};
  }
  if (!culprit) return {};
  const Result<std::shared_ptr<Trace>> theirs = peers.Open(culprit->step->segment.rank);
  return theirs.ok() ? WalkNonFinite(**theirs, culprit->step, culprit->tensor) : Explanation();
}

}  // namespace

Explanation CrossCollectives(const Trace& start, Explanation found) {
  const bool surge = found.symptom != "nan" && found.symptom != "inf" && found.symptom != "overflow";
  auto trace = std::make_shared<Trace>(start);
  for (int crossings = 0; found.received && crossings < kMostCrossings; ++crossings) {
    const Place place = found.chain.back().place;
    const std::shared_ptr<const Step> step = trace->LoadOfAttempt(place.attempt, place.step);
    const Result<Tensor> result =
        step ? FindTensor(*step, place.tensor, place.call) : Error{ErrorCode::kNotRecorded, ""};
    const CollectiveOp* collective = result.ok() ? CollectiveOf(*step, result->entry()) : nullptr;
    if (collective == nullptr) {
      Explanation rest = result.ok() && !surge ? WalkFromReducedGradient(*trace, *result) : Explanation();
      if (rest.chain.empty()) {
        found.outside = Explanation::Outside::kNotRecorded;
        found.message =
            "It is reduced over several ranks, so it may come from any. Level \"ops\" records what each sends.";
        break;
      }
      rest.chain.front().inferred = true;
      rest.chain.insert(rest.chain.begin(), found.chain.begin(), found.chain.end());
      return rest;
    }
    Peers peers(*trace);
    const Senders senders = FindSenders(peers, *step, *collective, surge);
    const std::string name = fmt::format("collective {} of group {}", collective->sequence, collective->group);
    Explanation rest;
    if (const Result<std::shared_ptr<Trace>> next =
            peers.Open(senders.culprit ? senders.culprit->step->segment.rank : place.rank);
        senders.culprit && next.ok()) {
      trace = *next;
      const auto& [their_step, sent] = *senders.culprit;
      rest = surge ? WalkSurge(*trace, their_step, sent, kLeastSurgeOfSender) : WalkNonFinite(*trace, their_step, sent);
    }
    if (rest.chain.empty()) {
      found.received = !senders.unknown.empty();
      if (found.received) found.outside = Explanation::Outside::kNotRecorded;
      found.message =
          found.received
              ? fmt::format("It came with {}, and not all that went into that is known: {}.", name, senders.unknown)
              : fmt::format("No rank sent anything like it into {}, so that made it. {}", name, found.message);
      break;
    }
    found.chain.back().evidence +=
        fmt::format(", from {}", surge ? fmt::format("rank {}", trace->rank()) : senders.bad.Describe());
    rest.chain.insert(rest.chain.begin(), found.chain.begin(), found.chain.end());
    if (surge) rest.symptom = found.symptom;
    found = std::move(rest);
  }
  return found;
}

}  // namespace steptape
