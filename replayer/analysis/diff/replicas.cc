// Each rank sends a digest for each step, and only a step whose digests differ is looked at tensor by tensor.
#include "replayer/analysis/diff/replicas.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/text.h"
#include "replayer/analysis/diff/replica_tasks.h"
#include "replayer/trace/step_phrase.h"

namespace steptape {
namespace {

// Digests also differ where a rank lacks a tensor, which may be so in every step.
constexpr size_t kMostStepsLookedAt = 16;

// Finds the majority of some values, if they have one, in constant space. This is Boyer and Moore's vote.
struct Vote {
  uint64_t leader = 0;
  uint32_t lead = 0;
  uint32_t voters = 0;
  bool unanimous = true;

  void Cast(uint64_t value) {
    unanimous &= voters++ == 0 || value == leader;
    if (lead == 0) leader = value;
    lead = value == leader ? lead + 1 : lead - 1;
  }
};

class ReplicaDiff {
 public:
  ReplicaDiff(RankPool& pool, const DiffOptions& options) : pool_(pool), steps_(options.steps) {
    for (const Selector& selector : options.include) choice_.include.push_back(selector.text());
    for (const Selector& selector : options.exclude) choice_.exclude.push_back(selector.text());
  }

  Result<DiffReport> Run() && {
    for (const std::string& problem : pool_.problems()) report_.Undecided(problem);
    if (choice_.include.empty()) STEPTAPE_TRY(LeaveOutWhatIsNoCopy());
    STEPTAPE_TRY(GatherDigests());
    size_t looked_at = 0;
    std::vector<int64_t> compared;
    for (const auto& [step, tally] : tallies_) {
      uint64_t tensors = 0;
      for (const auto& [set, digests] : tally.sets) tensors += digests.vote.voters > 1 ? digests.tensors : 0;
      report_.tensors += tensors;
      if (tensors > 0) compared.push_back(step.number);
      if (std::ranges::all_of(tally.sets, [](const auto& set) { return set.second.vote.unanimous; })) continue;
      if (looked_at++ < kMostStepsLookedAt) STEPTAPE_TRY(FindDivergence(step));
      if (report_.first) break;
      report_.Undecided(
          fmt::format("in step {} the ranks did not all record the same copies", FormatStep(step.number)));
    }
    compared.erase(std::unique(compared.begin(), compared.end()), compared.end());
    report_.steps = compared.size() - std::ranges::count(compared, kInitialStep);
    NoteStepsThatSomeLack();
    if (tallies_.empty()) {
      report_.Undecided(steps_.is_all() ? "no rank has a step" : "no rank has " + NameSteps(steps_.text()));
    } else if (report_.tensors == 0) {
      report_.Undecided(choice_.include.empty()
                            ? "no tensor is known to have copies on several ranks. --include names some"
                            : "no two ranks have a tensor that --include names, or they hold different parts of it");
    } else if (const std::string missing = report_.first ? "" : steps_.MissingFrom(compared); !missing.empty()) {
      report_.Undecided("no two ranks have " + NameSteps(missing));
    }
    return std::move(report_);
  }

 private:
  struct SetTally {
    Vote vote;
    uint64_t tensors = 0;
  };
  struct StepTally {
    size_t ranks = 0;
    std::map<uint64_t, SetTally> sets;
  };
  struct Candidate {
    Replica replica;
    Vote vote = {};
    uint32_t backers = 0;  // Of the vote's leader.
  };
  using Key = std::pair<uint64_t, uint64_t>;

  void NoteStepsThatSomeLack() {
    std::map<int64_t, bool> on_all;  // In any attempt.
    for (const auto& [step, tally] : tallies_) {
      const auto end =
          step.world_size > 0 ? std::ranges::lower_bound(pool_.ranks(), step.world_size) : pool_.ranks().end();
      on_all[step.number] |= std::cmp_greater_equal(tally.ranks, end - pool_.ranks().begin());
    }
    std::vector<int64_t> lacking;
    bool lost = false;
    for (const auto& [step, complete] : on_all) {
      if (complete || (report_.first && step > report_.first->place().step)) continue;
      lacking.push_back(step);
      lost |= due_.Contains(step) || !steps_.is_all();
    }
    if (lacking.empty()) return;
    const std::string which = NameSteps(FormatSteps(lacking));
    lost ? report_.Undecided("not all ranks have " + which)
         : report_.notes.push_back(fmt::format("Not all ranks have {}.", which));
  }

  template <typename Visit>
  Status ForEachReplica(const SharedStep& step, const Visit& visit) {
    return pool_.Map(pool_.ranks(), ListReplicas{choice_, step},
                     [&](uint32_t, const Result<std::vector<Replica>>& replicas) -> Result<bool> {
                       STEPTAPE_TRY(replicas);
                       std::ranges::for_each(*replicas, visit);
                       return true;
                     });
  }

  // Those of a step on which the ranks disagree, in the order of the lowest rank that has each.
  Result<std::vector<Candidate>> Disputed(const SharedStep& step) {
    std::vector<Candidate> all;
    std::map<Key, size_t> index;
    STEPTAPE_TRY(ForEachReplica(step, [&](const Replica& replica) {
      const auto [entry, added] = index.try_emplace({replica.set, replica.identity}, all.size());
      (added ? all.emplace_back(Candidate{replica}) : all[entry->second]).vote.Cast(replica.value);
    }));
    std::erase_if(all, [](const Candidate& candidate) { return candidate.vote.unanimous; });
    return all;
  }

  // Sharding by hand leaves tensors of one name that are not meant to agree. They show in the first state.
  Status LeaveOutWhatIsNoCopy() {
    std::optional<SharedStep> first;
    STEPTAPE_TRY(pool_.Map(pool_.ranks(), DigestSteps{choice_, steps_.text(), /*only_first=*/true},
                           [&](uint32_t, const Result<Digests>& own) {
                             if (own.ok() && !own->all.empty())
                               first = std::max(first.value_or(own->all[0].step), own->all[0].step);
                             return true;
                           }));
    if (!first) return {};
    STEPTAPE_ASSIGN(const std::vector<Candidate> disputed, Disputed(*first));
    std::map<Key, Candidate> presumed;
    for (const Candidate& candidate : disputed) {
      if (candidate.replica.presumed)
        presumed.emplace(Key(candidate.replica.set, candidate.replica.identity), candidate);
    }
    if (presumed.empty()) return {};
    std::set<Key> constants;
    STEPTAPE_TRY(ForEachReplica(*first, [&](const Replica& replica) {
      if (replica.presumed && replica.constant) constants.emplace(replica.set, replica.identity);
      const auto found = presumed.find({replica.set, replica.identity});
      if (found != presumed.end() && found->second.vote.leader == replica.value) ++found->second.backers;
    }));
    std::set<uint64_t> mixed_sets;
    for (const auto& [key, candidate] : presumed) {
      if (2 * candidate.backers > candidate.vote.voters) continue;
      mixed_sets.insert(key.first);
      choice_.own.push_back(key.second);
    }
    // Among ranks that are no plain replicas, starting from the same zeros or ones says nothing.
    for (const auto& [set, identity] : constants) {
      if (mixed_sets.contains(set)) choice_.own.push_back(identity);
    }
    std::ranges::sort(choice_.own);
    return {};
  }

  Status GatherDigests() {
    return pool_.Map(pool_.ranks(), DigestSteps{choice_, steps_.text()},
                     [&](uint32_t rank, const Result<Digests>& own) {
                       if (!own.ok()) {
                         report_.Undecided(fmt::format("rank {}: {}", rank, own.error().message));
                         return true;
                       }
                       for (const std::string& gap : own->gaps) report_.Undecided(gap);
                       due_ = {std::max(due_.first, own->first_due), std::min(due_.last, own->last_due)};
                       for (const SharedStep& step : own->steps) ++tallies_[step].ranks;
                       for (const Digest& digest : own->all) {
                         SetTally& set = tallies_[digest.step].sets[digest.set];
                         set.vote.Cast(digest.value);
                         set.tensors = digest.tensors;
                       }
                       if (own->own_count > 0 && report_.notes.empty()) {
                         report_.notes.push_back(
                             fmt::format("Left out: {} like {}, which no placement or first state shows to be copies. "
                                         "If they should agree, name them with --include.",
                                         Counted(own->own_count, "tensor"), own->first_own));
                       }
                       return true;
                     });
  }

  Status FindDivergence(const SharedStep& step) {
    STEPTAPE_ASSIGN(const std::vector<Candidate> disputed, Disputed(step));
    if (disputed.empty()) return {};
    const Replica& wanted = disputed.front().replica;
    std::vector<std::pair<Witness, RankList>> camps;
    std::map<uint64_t, size_t> camp_of_value;
    std::vector<uint32_t> all;
    STEPTAPE_TRY(
        pool_.Map(pool_.ranks(), DescribeReplica{{choice_, step}, wanted},
                  [&](uint32_t rank, Result<std::optional<Witness>> reply) -> Result<bool> {
                    STEPTAPE_ASSIGN(const std::optional<Witness> witness, std::move(reply));
                    if (!witness) return true;
                    const auto [entry, added] = camp_of_value.try_emplace(witness->value, camps.size());
                    (added ? camps.emplace_back(*witness, RankList()) : camps[entry->second]).second.Append(rank);
                    all.push_back(rank);
                    return true;
                  }));
    if (camps.size() < 2) return {};
    const auto largest = std::ranges::max_element(camps, {}, [](const auto& camp) { return camp.second.size(); });
    const Witness &usual = largest->first, &odd = camps[largest == camps.begin() ? 1 : 0].first;
    Divergence found = {usual.place, odd.place, Cause::kState, ""};
    found.agreeing = largest->second;
    found.by_majority = 2 * size_t{found.agreeing.size()} > all.size();
    for (const uint32_t rank : all) {
      if (!found.agreeing.IndexOf(rank)) found.outliers.Append(rank);
    }
    Explain(odd, wanted.presumed, found);
    if (odd.place.attempt != usual.place.attempt) {
      found.message += fmt::format(" They are of attempts {} and {}, so they may not have run together.",
                                   odd.place.attempt, usual.place.attempt);
    }
    found.evidence = fmt::format("On rank {} it is {}. On rank {} it is {}.", odd.place.rank, odd.described,
                                 usual.place.rank, usual.described);
    report_.first = std::move(found);
    return {};
  }

  static void Explain(const Witness& odd, bool presumed, Divergence& found) {
    if (odd.place.step == kInitialStep) {
      found.message = "It differs before the first step: the ranks made or loaded it differently.";
    } else if (IsHeld(odd.kind)) {
      found.message =
          "All copies before it agree, so its update gave another result, or something on that rank wrote to it or to "
          "its gradient.";
    } else if (odd.received) {
      found.cause = Cause::kKernel;
      found.message = "One collective gave the ranks different results, or something wrote to one before it was read.";
    } else {
      found.cause = Cause::kInput;
      found.message =
          "All copies before it agree, so it comes from something that each rank has for itself, such as its batch or "
          "its random numbers, or from a kernel that is not deterministic.";
    }
    if (presumed)
      found.message += " It has no placement, and counts as a copy because most ranks agreed on it at first.";
  }

  RankPool& pool_;
  const StepSet& steps_;
  ReplicaChoice choice_;
  std::map<SharedStep, StepTally> tallies_;
  StepRange due_ = {kInitialStep, std::numeric_limits<int64_t>::max()};  // On all ranks.
  DiffReport report_;
};

}  // namespace

Result<DiffReport> DiffRanks(const std::string& path, const DiffOptions& options,
                             const std::optional<Cluster>& cluster) {
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, options.a, cluster, options.progress));
  if (pool.ranks().size() == 1 && pool.problems().empty())
    return Invalid("'{}' has one rank, so there are none to compare", path);
  return ReplicaDiff(pool, options).Run();
}

}  // namespace steptape
