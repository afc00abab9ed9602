#include "replayer/analysis/diff/replica_tasks.h"

#include <algorithm>
#include <map>

namespace steptape {
namespace {

uint64_t HashOf(std::string_view text) { return Hasher()(text); }
template <typename Word>
uint64_t HashOfWords(Span<Word> words) {
  return Checksum({reinterpret_cast<const uint8_t*>(words.data()), words.size_bytes()});
}
uint64_t HashOf(std::initializer_list<uint64_t> words) { return HashOfWords<uint64_t>(words); }

uint64_t ValueOf(const Tensor& tensor) {
  return HashOf(
      {static_cast<uint64_t>(tensor.row().dtype), tensor.row().summary.fingerprint, HashOfWords(tensor.shape())});
}

// Ranks may name a collective's result differently, and may differ in the calls that come before a placed one.
uint64_t IdentityOf(const Tensor& tensor, const std::vector<Turn>& turns) {
  if (const CollectiveOp* op = CollectiveOf(tensor.step(), tensor.entry())) {
    const Turn& turn = turns[op - tensor.step().tensors.collectives.data()];
    return HashOf({HashOf(op->group), turn.index, turn.count, op->completed ? 1U : 0U, tensor.slot()});
  }
  uint64_t call = 0;
  for (const Entry* earlier : tensor.step().layout->Calls(tensor.node().name).first(tensor.entry().call)) {
    const bool placed =
        tensor.slot() < earlier->node->outputs && Tensor(tensor.step(), *earlier, tensor.slot()).placement() != nullptr;
    call += placed == (tensor.placement() != nullptr) ? 1 : 0;
  }
  return HashOf({HashOf(tensor.node().name), tensor.slot(), call});
}

// That of the parameter, for its optimizer's state too.
uint64_t IdentityOfOwner(const Tensor& held) {
  const Node& node = held.node();
  return HashOf({HashOf(node.owner.empty() ? node.name : node.owner), 0, 0});
}

// As a rank's own gradient is, which comes before the reduced one.
bool IsPlacedLater(const Tensor& tensor) {
  const Entry& last = *tensor.step().layout->Calls(tensor.node().name).back();
  return tensor.slot() < last.node->outputs && Tensor(tensor.step(), last, tensor.slot()).placement() != nullptr;
}

// Finds a step's copies.
class Chooser {
 public:
  static Result<Chooser> Make(const ReplicaChoice& choice) {
    Chooser chooser;
    chooser.own_ = choice.own;
    STEPTAPE_ASSIGN(chooser.include_, ParseSelectors(choice.include));
    STEPTAPE_ASSIGN(chooser.exclude_, ParseSelectors(choice.exclude));
    return chooser;
  }

  struct Found {
    std::vector<std::pair<Replica, Tensor>> replicas;
    std::vector<Tensor> own;
  };

  Found In(const Step& step) const {
    std::map<const Placement*, uint64_t> sets;
    for (const std::shared_ptr<const Placement>& placement : step.placements) {
      if (!placement->Has(MeshAxis::Role::kBroadcast)) continue;
      if (const std::optional<uint32_t> index = placement->ranks().IndexOf(step.segment.rank))
        sets[placement.get()] = HashOf({HashOf(placement->text()), placement->PartAt(*index)});
    }
    const std::vector<Turn> turns = TurnsIn(step);
    Found found;
    for (const Entry& entry : step.layout->entries()) {
      const Node& node = *entry.node;
      const bool trained =
          node.kind == Kind::kParameter || (node.kind == Kind::kState && node.phase == Phase::kOptimizer);
      for (uint32_t slot = 0; node.kind != Kind::kBefore && slot < node.outputs; ++slot) {
        const Tensor tensor(step, entry, slot);
        const bool placed = tensor.row().placement > 0;
        const bool candidate = placed             ? sets.contains(tensor.placement())
                               : include_.empty() ? trained
                                                  : !IsPlacedLater(tensor);
        if (!candidate || tensor.summary() == nullptr || !IsPicked(include_, exclude_, tensor)) continue;
        const Replica replica = {placed ? sets[tensor.placement()] : 0, IdentityOf(tensor, turns), ValueOf(tensor),
                                 !placed && include_.empty(), !(tensor.summary()->min < tensor.summary()->max)};
        if (replica.presumed && (std::ranges::binary_search(own_, replica.identity) ||
                                 std::ranges::binary_search(own_, IdentityOfOwner(tensor)))) {
          found.own.push_back(tensor);
        } else {
          found.replicas.emplace_back(replica, tensor);
        }
      }
    }
    // A pipeline's stages have other parameters, and shards other shapes. Only ranks with the same may be replicas.
    uint64_t presumed_set = 0;
    for (const Entry& entry : step.layout->held()) {
      if (entry.node->kind == Kind::kParameter)
        presumed_set += HashOf({HashOf(entry.node->name), HashOfWords(Tensor(step, entry, 0).whole_shape())});
    }
    for (auto& [replica, tensor] : found.replicas) replica.set = replica.presumed ? presumed_set : replica.set;
    return found;
  }

 private:
  std::vector<Selector> include_, exclude_;
  std::vector<uint64_t> own_;
};

SharedStep SharedStepOf(const Trace& trace, const Step& step) {
  const SegmentInfo* info = trace.InfoOf(step);
  const Launch launch = info != nullptr ? LaunchOf(*info) : Launch();
  return {step.number, HashOf({HashOf(launch.run_id), static_cast<uint64_t>(launch.start_step)}), launch.world_size};
}

// Calls `use` with the copies of one step, or with none.
template <typename Use>
auto WithReplicas(const RankContext& context, const ListReplicas& among, const Use& use)
    -> Result<decltype(use(Chooser::Found()))> {
  STEPTAPE_ASSIGN(const Chooser chooser, Chooser::Make(among.choice));
  Result<Trace> trace = context.Open();
  const Result<std::shared_ptr<const Step>> step = trace.ok() ? trace->Load(among.step.number) : trace.error();
  return use(step.ok() && SharedStepOf(*trace, **step) == among.step ? chooser.In(**step) : Chooser::Found());
}

}  // namespace

Result<Digests> DigestSteps::Run(const RankContext& context) const {
  STEPTAPE_ASSIGN(const Chooser chooser, Chooser::Make(choice));
  STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(steps));
  STEPTAPE_ASSIGN(Trace trace, context.Open());
  Digests digests;
  if (!trace.gaps().empty()) digests.gaps.push_back(trace.gaps().front().Describe());
  const std::vector<int64_t> numbers = trace.StepsWithInitial();
  if (!trace.evicted().empty()) digests.first_due = trace.evicted().back().last + 1;
  if (trace.attempts().back().may_be_running() && !trace.steps().empty()) digests.last_due = trace.steps().back();
  for (size_t i = 0; i < numbers.size() && (!only_first || digests.all.empty()); ++i) {
    if (!wanted.Contains(numbers[i])) continue;
    context.progress(i, numbers.size());
    const Result<std::shared_ptr<const Step>> step = trace.Load(numbers[i]);
    const std::string gap = step.ok() ? (*step)->incomplete : step.error().message;
    if (!gap.empty())
      digests.gaps.push_back(fmt::format("step {} of rank {}: {}", FormatStep(numbers[i]), context.rank, gap));
    if (!step.ok()) continue;
    const SharedStep shared = digests.steps.emplace_back(SharedStepOf(trace, **step));
    const Chooser::Found found = chooser.In(**step);
    const auto unproven = [](const auto& copy) { return copy.second.summary()->lacks(Summary::kChecksum); };
    if (digests.gaps.empty() && std::ranges::any_of(found.replicas, unproven))
      digests.gaps.push_back(
          fmt::format("rank {} has only statistics, which may agree where values do not", context.rank));
    std::map<uint64_t, Digest> sets;
    for (const auto& [replica, tensor] : found.replicas) {
      Digest& digest = sets.try_emplace(replica.set, Digest{shared, replica.set}).first->second;
      digest.value += HashOf({replica.identity, replica.value});
      ++digest.tensors;
    }
    for (const auto& [set, digest] : sets) digests.all.push_back(digest);
    digests.own_count = found.own.size();
    digests.first_own = found.own.empty() ? "" : found.own.front().name();
  }
  return digests;
}

Result<std::vector<Replica>> ListReplicas::Run(const RankContext& context) const {
  return WithReplicas(context, *this, [](const Chooser::Found& found) {
    std::vector<Replica> replicas;
    replicas.reserve(found.replicas.size());
    for (const auto& [replica, tensor] : found.replicas) replicas.push_back(replica);
    return replicas;
  });
}

Result<std::optional<Witness>> DescribeReplica::Run(const RankContext& context) const {
  return WithReplicas(context, among, [this](const Chooser::Found& found) -> std::optional<Witness> {
    for (const auto& [replica, tensor] : found.replicas) {
      if (replica.set != wanted.set || replica.identity != wanted.identity) continue;
      return Witness{
          replica.value, tensor.place(), tensor.node().kind, CollectiveOf(tensor.step(), tensor.entry()) != nullptr,
          fmt::format("{}, fingerprint {:016x}", DescribeContents(tensor), tensor.row().summary.fingerprint)};
    }
    return std::nullopt;
  });
}

}  // namespace steptape
