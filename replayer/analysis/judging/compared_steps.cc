#include "replayer/analysis/judging/compared_steps.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/magnitude.h"
#include "replayer/analysis/roles.h"
#include "replayer/rerun/plan.h"

namespace steptape {
namespace {

// Up to `most` of them, and none after one that trains.
Result<LoadedSteps> KeepingLayers(Trace& trace, const std::vector<int64_t>& wanted, size_t most) {
  LoadedSteps steps;
  for (const int64_t number : wanted) {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
    if (!KeepsLayers(*step)) continue;
    steps.push_back(step);
    if (steps.size() == most || Trains(*step)) break;
  }
  return steps;
}

std::vector<Tensor> BatchesIn(const LoadedSteps& steps) {
  std::vector<Tensor> batches;
  for (const std::shared_ptr<const Step>& step : steps) {
    for (const Entry& entry : step->layout->ops()) {
      if (!entry.node->Is(TensorRole::kBatch) || entry.node->outputs == 0) continue;
      if (const Tensor tensor(*step, entry, 0); tensor.summary() != nullptr) batches.push_back(tensor);
    }
  }
  return batches;
}

// A cast or another layout changes the fingerprint, and leaves the summary nearly as it is.
bool IsSameBatch(const Tensor& a, const Tensor& b) {
  const Summary &x = *a.summary(), &y = *b.summary();
  if (a.row().dtype == b.row().dtype && std::ranges::equal(a.shape(), b.shape())) return a.Equals(b);
  const double allowed = std::max({EpsilonOf(a.row().dtype), EpsilonOf(b.row().dtype), 1e-5}) * x.l2();
  return x.count == y.count && std::abs(x.l2() - y.l2()) <= allowed && std::abs(x.max - y.max) <= allowed;
}

}  // namespace

std::vector<int64_t> RerunnableAmong(Trace& trace, const std::vector<int64_t>& wanted) {
  const auto has_recipe = [](const Step& step) { return !step.layout->Calls(kRecipeName).empty(); };
  std::vector<int64_t> steps;
  if (!trace.FindStep(has_recipe)) return steps;
  for (const int64_t number : wanted) {
    const Result<std::shared_ptr<const Step>> step = trace.Load(number);
    if (step.ok() && has_recipe(**step)) steps.push_back(number);
  }
  return steps;
}

Result<StepsToProfile> ChooseStepsToProfile(Trace& a, const std::vector<int64_t>& wanted_of_a, Trace& b,
                                            const std::vector<int64_t>& wanted_of_b) {
  StepsToProfile chosen;
  STEPTAPE_ASSIGN(chosen.a, KeepingLayers(a, wanted_of_a, StepsToProfile::kMost + 1));
  STEPTAPE_ASSIGN(chosen.b, KeepingLayers(b, wanted_of_b, StepsToProfile::kMost + 1));
  if (chosen.a.empty() || chosen.b.empty()) return chosen;
  chosen.trains = Trains(*chosen.a.back()) || Trains(*chosen.b.back());
  for (LoadedSteps* steps : {&chosen.a, &chosen.b}) {
    chosen.is_cut_short |= !chosen.trains && steps->size() > StepsToProfile::kMost;
    steps->resize(chosen.trains ? 1 : std::min(steps->size(), StepsToProfile::kMost));
  }
  if (!chosen.trains) return chosen;
  std::vector<int64_t> shared;
  std::ranges::set_intersection(wanted_of_a, wanted_of_b, std::back_inserter(shared));
  for (const int64_t number : shared) {
    if (number < std::max(chosen.a.front()->number, chosen.b.front()->number)) continue;
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> ours, a.Load(number));
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> theirs, b.Load(number));
    if (KeepsLayers(*ours) && KeepsLayers(*theirs)) return StepsToProfile{{ours}, {theirs}, /*trains=*/true};
  }
  return chosen;
}

bool BatchesDiffer(const LoadedSteps& a, const LoadedSteps& b) {
  const std::vector<Tensor> ours = BatchesIn(a), theirs = BatchesIn(b);
  const auto has_own = [](const std::vector<Tensor>& these, const std::vector<Tensor>& those) {
    return std::ranges::any_of(these, [&](const Tensor& x) {
      return std::ranges::none_of(those, [&](const Tensor& y) { return IsSameBatch(x, y); });
    });
  };
  return has_own(ours, theirs) && has_own(theirs, ours);
}

}  // namespace steptape
