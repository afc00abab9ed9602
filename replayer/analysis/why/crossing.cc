// Takes a walk on from where a collective brought the value, on the rank that sent it.
#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "core/text.h"
#include "judge/lineage.h"
#include "replayer/analysis/roles.h"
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

// By its turn. In a step that was cut short, by its sequence number.
const Entry* StartOf(const CollectiveOp& wanted, const Turn& turn, const Step& step) {
  const std::vector<Turn> turns = TurnsIn(step);
  for (size_t i = 0; i < turns.size(); ++i) {
    const CollectiveOp& op = step.tensors.collectives[i];
    const bool same = turns[i].count == turn.count ? turns[i] == turn : op.sequence == wanted.sequence;
    if (same && !op.completed && op.group == wanted.group && op.position < step.layout->ops().size())
      return &step.layout->ops()[op.position];
  }
  return nullptr;
}

// What was sent has the same bits. A pipeline's stage receives before its step begins, so it may be a step away.
Senders FindSenderOfMessage(Peers& peers, const Tensor& message, const RankList& members) {
  const Step& own = message.step();
  Senders senders;
  for (const uint32_t rank : members.Expanded()) {
    for (const int64_t number : {own.number, own.number + 1, own.number - 1}) {
      const Result<std::shared_ptr<const Step>> step = peers.StepOf(own, rank, number);
      if (!step.ok() && senders.unknown.empty() && number == own.number) senders.unknown = step.error().message;
      if (!step.ok() || rank == own.segment.rank) continue;
      for (const CollectiveOp& op : (*step)->tensors.collectives) {
        const Entry* entry =
            op.position < (*step)->layout->ops().size() ? &(*step)->layout->ops()[op.position] : nullptr;
        if (entry == nullptr || entry->node->outputs == 0 || entry->node->type.find("send") == std::string::npos)
          continue;
        const Tensor sent(**step, *entry, 0);
        if (sent.summary() == nullptr || sent.own_fingerprint() != message.own_fingerprint()) continue;
        senders.culprit = {*step, sent};
        senders.bad.Append(rank);
        return senders;
      }
    }
  }
  if (senders.unknown.empty()) senders.unknown = "no rank recorded sending it";
  return senders;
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
Senders FindSenders(Peers& peers, const Tensor& result, const CollectiveOp& collective, bool surge) {
  const Step& own = result.step();
  Senders senders;
  const auto note_unknown = [&](std::string why) {
    if (senders.unknown.empty()) senders.unknown = std::move(why);
  };
  const Result<RankList> members = RankList::Parse(collective.ranks);
  if (!members.ok()) return {.culprit = {}, .bad = {}, .unknown = members.error().message};
  if (result.node().type.find("recv") != std::string::npos) return FindSenderOfMessage(peers, result, *members);
  const Turn turn = TurnsIn(own).at(&collective - own.tensors.collectives.data());
  double best = 0;
  for (const uint32_t rank : members->Expanded()) {
    if (rank == own.segment.rank) continue;
    const Result<std::shared_ptr<const Step>> step = peers.StepBeside(own, rank);
    const Entry* start = step.ok() ? StartOf(collective, turn, **step) : nullptr;
    if (start == nullptr)
      note_unknown(step.ok() ? fmt::format("rank {} did not record it in that step", rank) : step.error().message);
    for (uint32_t slot = 0; start != nullptr && slot < start->node->outputs; ++slot) {
      const Tensor sent(**step, *start, slot);
      if (sent.summary() == nullptr) note_unknown(fmt::format("on rank {} {}", rank, sent.WhyNotRecorded()));
      if (sent.summary() == nullptr || (surge ? sent.summary()->finite() == 0 : !IsBad(sent))) continue;
      const double score = surge ? AbsMax(*sent.summary()) : -static_cast<double>(FirstBadPosition(**step));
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

// What a rank computed by itself: its own share of this gradient, or else the first thing that went bad on it.
std::optional<Tensor> OwnBadTensor(const Step& step, const std::string& gradient) {
  std::optional<Tensor> first;
  for (const Entry& entry : step.layout->ops()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const Tensor tensor(step, entry, slot);
      if (!IsBad(tensor) || OnlyNegativeInf(*tensor.summary()) || IsReceived(tensor)) continue;
      if (entry.node->kind == Kind::kGradient && entry.node->name == gradient) return tensor;
      if (!first && entry.node->phase != Phase::kOptimizer) first = tensor;
    }
  }
  return first;
}

// Where no collective leads on, the walk goes to the rank that went bad first. Its chain is empty if none did.
Explanation WalkFromFirstBadRank(const Trace& trace, const Tensor& start) {
  Peers peers(trace);
  std::optional<OwnedTensor> culprit;
  for (const uint32_t rank : IsReceived(start) ? start.placement()->ranks().Expanded() : trace.ranks()) {
    const Result<std::shared_ptr<const Step>> step = peers.StepBeside(start.step(), rank);
    const std::optional<Tensor> own = step.ok() ? OwnBadTensor(**step, start.node().name) : std::nullopt;
    if (own && (!culprit || FirstBadPosition(**step) < FirstBadPosition(*culprit->step))) culprit = {*step, *own};
  }
  if (!culprit) return {};
  const Result<std::shared_ptr<Trace>> theirs = peers.Open(culprit->step->segment.rank);
  return theirs.ok() ? WalkNonFinite(**theirs, culprit->step, culprit->tensor) : Explanation();
}

// An exchange that was not recorded may have brought it: in a hook of the backward pass, or before the update.
bool MayBeFromOtherRanks(const Explanation& found) {
  if (found.chain.empty() || (found.symptom != "nan" && found.symptom != "inf")) return false;
  const Link& origin = found.chain.back();
  if (origin.kind == Kind::kInput || origin.is_copy) return origin.place.phase == Phase::kBackward;
  // An op's input may be skipped because the collective that gives it is under way.
  return found.outside == (IsHeld(origin.kind) ? Explanation::Outside::kNo : Explanation::Outside::kNotRecorded);
}

// A pipeline's stage receives its input while the step before is still open.
void LinkInputToItsMessage(Trace& trace, Explanation& found) {
  if (found.chain.back().kind != Kind::kInput) return;
  const std::optional<OwnedTensor> input = trace.LoadTensor(found.chain.back().place);
  if (!input) return;
  const std::shared_ptr<const Step> before = trace.LoadPrevious(*input->step);
  if (before == nullptr) return;
  for (const Entry& entry : before->layout->ops()) {
    const Tensor message(*before, entry, 0);
    if (entry.node->outputs == 0 || !IsReceived(message) || !message.Equals(input->tensor)) continue;
    return AddLink(message, nullptr, {.place = message.place(), .evidence = "the same bits"}, found);
  }
}

}  // namespace

Explanation CrossCollectives(const Trace& start, Explanation found) {
  const bool surge = found.symptom != "nan" && found.symptom != "inf" && found.symptom != "overflow";
  auto trace = std::make_shared<Trace>(start);
  for (int crossings = 0; crossings < kMostCrossings; ++crossings) {
    LinkInputToItsMessage(*trace, found);
    if (!found.received && !MayBeFromOtherRanks(found)) break;
    const std::optional<OwnedTensor> result = trace->LoadTensor(found.chain.back().place);
    const CollectiveOp* collective = result ? CollectiveOf(*result->step, result->tensor.entry()) : nullptr;
    if (!result || collective == nullptr) {
      Explanation rest = result && !surge ? WalkFromFirstBadRank(*trace, result->tensor) : Explanation();
      if (!found.received && (rest.chain.empty() || MayBeFromOtherRanks(rest))) break;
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
    const Senders senders = FindSenders(peers, result->tensor, *collective, surge);
    const std::string name = fmt::format("collective {} of group {}", collective->sequence, collective->group);
    Explanation rest;
    if (senders.culprit) {
      const auto& [their_step, sent] = *senders.culprit;
      if (const Result<std::shared_ptr<Trace>> next = peers.Open(their_step->segment.rank); next.ok()) {
        trace = *next;
        rest =
            surge ? WalkSurge(*trace, their_step, sent, kLeastSurgeOfSender) : WalkNonFinite(*trace, their_step, sent);
      }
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
