#include "replayer/analysis/findings/drift_cause.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "replayer/analysis/findings/finder.h"

namespace steptape {
namespace {

// One step of two ranks, side by side.
class SideBySide {
 public:
  using Pair = std::pair<const WeightFacts*, const WeightFacts*>;

  SideBySide(const RankPair& ranks, int64_t step, bool initial = false)
      : usual(ranks.weights_of(ranks.usual, step, initial)), odd(ranks.weights_of(ranks.odd, step, initial)) {
    std::map<std::string_view, const WeightFacts*> theirs;
    for (const WeightFacts& weight : usual.weights) theirs.emplace(weight.place.tensor, &weight);
    for (const WeightFacts& weight : odd.weights) {
      const auto other = theirs.find(weight.place.tensor);
      if (other == theirs.end()) continue;
      pairs.emplace_back(other->second, &weight);
      by_name_.emplace(weight.place.tensor, pairs.back());
    }
  }
  SideBySide(const SideBySide&) = delete;
  SideBySide& operator=(const SideBySide&) = delete;

  std::optional<Pair> Find(const std::string& name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? std::nullopt : std::optional(found->second);
  }
  static bool Agree(const Pair& pair) { return pair.first->value == pair.second->value; }
  // The first of these parameters that differs.
  std::optional<Pair> FirstToDiffer(const std::set<std::string>& names) const {
    const auto found = std::ranges::find_if(
        pairs, [&](const Pair& pair) { return !Agree(pair) && names.contains(pair.second->place.tensor); });
    return found == pairs.end() ? std::nullopt : std::optional(*found);
  }

  const WeightsInStep usual, odd;
  std::vector<Pair> pairs;

 private:
  std::map<std::string_view, Pair> by_name_;
};

// Without a placement, a parameter is a copy only if the run shows that it is meant to be one.
bool IsMeantAsCopy(const std::string& name, const SideBySide& initial, const SideBySide& first) {
  const std::optional<SideBySide::Pair> start = initial.Find(name), trained = first.Find(name);
  if (!trained) return false;
  const bool has_own_batches = first.usual.batch != first.odd.batch;
  const bool shares_gradient =
      trained->first->applied_gradient != 0 && trained->first->applied_gradient == trained->second->applied_gradient;
  if (shares_gradient && first.odd.reduces_gradients && has_own_batches) return true;
  if (!start || !SideBySide::Agree(*start)) return false;
  if (SideBySide::Agree(*trained) && trained->first->value != start->first->value) return true;
  // Beside DTensors, a plain parameter is one that all ranks have.
  if (first.odd.has_shards) return true;
  // Where shards were made with different seeds, an equal start is deliberate. Ones and zeros are equal anyway.
  if (!std::ranges::all_of(initial.pairs, SideBySide::Agree)) return !start->first->is_constant;
  return has_own_batches && !first.odd.splits_model;
}

void ExplainFirstDifference(const SideBySide& step, const SideBySide::Pair& pair, Diagnosis& found) {
  const auto& [usual, odd] = pair;
  const auto explain = [&](std::string_view cause, const std::string& sentence, std::string_view remedy) {
    found.cause = cause;
    found.message += " " + sentence;
    found.remedy = remedy;
  };
  if (step.usual.update_skipped != step.odd.update_skipped)
    return explain("update", "Only one of them skipped the update.",
                   "Let the ranks agree on whether to skip an update.");
  if (usual->applied_gradient == odd->applied_gradient && usual->rate != odd->rate) {
    return explain("update", fmt::format("Their learning rates differ: {:.6g} and {:.6g}.", odd->rate, usual->rate),
                   "Step the scheduler on every rank, with the same metric.");
  }
  if (usual->applied_gradient == odd->applied_gradient) {
    return explain(
        "update",
        "They had the same gradient, so their optimizers' state differs, or something wrote to it on one rank.",
        "Load the optimizer's state, and change weights, alike on every rank.");
  }
  if (usual->applied_gradient == 0 || odd->applied_gradient == 0) {
    return explain("no_all_reduce", "Only one of them had a gradient for it, so that was not all-reduced.",
                   "All-reduce every gradient on every rank, as DDP does with find_unused_parameters=True.");
  }
  if (usual->shared_gradient == odd->shared_gradient) {
    return explain("gradient_changed",
                   "Its gradient was the same on both, and was then changed differently, as by clipping.",
                   "Clip or scale the gradients by a number that all ranks share.");
  }
  explain(
      "no_all_reduce",
      step.odd.reduces_gradients ? "Each rank updated it with a gradient of its own, so the all-reduce left it out."
                                 : "Each rank updated it with a gradient of its own, because there was no all-reduce.",
      IsPresumed(odd->set)
          ? "All-reduce this gradient before the update, as DistributedDataParallel does for the model that it wraps."
          : "Call the DistributedDataParallel wrapper and not its module, and run a step's last backward pass "
            "outside no_sync().");
}

}  // namespace

std::optional<Diagnosis> ExplainDrift(const RankPair& ranks, const DriftSteps& steps) {
  const SideBySide initial(ranks, steps.first, /*initial=*/true), first(ranks, steps.first), last(ranks, steps.last);
  std::set<std::string> copies;
  for (const SideBySide::Pair& pair : last.pairs) {
    const std::string& name = pair.second->place.tensor;
    // By the last step a parameter may have lost its placement, if the script has dropped its DDP wrapper.
    const std::optional<SideBySide::Pair> at_first = first.Find(name);
    const bool is_in_set = pair.second->set == ranks.set || (at_first && at_first->second->set == ranks.set);
    if (is_in_set && !SideBySide::Agree(pair) &&
        (!IsPresumed(ranks.set) || steps.last_agreed || IsMeantAsCopy(name, initial, first)))
      copies.insert(name);
  }
  if (copies.empty()) return std::nullopt;
  const std::string others = AndOthers(copies.size(), "parameter");
  if (const auto pair = steps.last_agreed ? std::nullopt : initial.FirstToDiffer(copies)) {
    Diagnosis found = {
        Symptom::kReplicaDrift, pair->second->place,
        fmt::format("It differs from its copy on rank {} before the first step, and still does in step {}.{}",
                    ranks.usual, steps.last, others)};
    found.when = found.until = steps.first;
    found.cause = "initial";
    found.remedy = "Load the same weights on every rank, or broadcast them from one.";
    return found;
  }
  // Not every step was read. A step that a rank lacks counts as one in which they agree.
  int64_t agreed = steps.last_agreed.value_or(steps.first - 1), differs = steps.last;
  while (differs - agreed > 1) {
    const int64_t middle = agreed + (differs - agreed) / 2;
    (SideBySide(ranks, middle).FirstToDiffer(copies) ? differs : agreed) = middle;
  }
  const SideBySide onset(ranks, differs);
  const std::optional<SideBySide::Pair> pair = onset.FirstToDiffer(copies);
  if (!pair) return std::nullopt;
  Diagnosis found = {Symptom::kReplicaDrift, pair->second->place,
                     fmt::format("It differs from its copy on rank {} from this step on, and still does in step {}.{}",
                                 ranks.usual, steps.last, others)};
  ExplainFirstDifference(onset, *pair, found);
  return found;
}

}  // namespace steptape
