#include "replayer/analysis/findings/diagnoser.h"

#include <algorithm>
#include <map>

namespace steptape {

void Diagnoser::Add(std::shared_ptr<const Step> step, int64_t when) {
  if (step->number ==
      kInitialStep) {  // In a view of its own: the other finders must see each change of view_'s layout.
    StepView initial;
    initial.Show(std::move(step));
    return non_finite_.Add(initial, when);
  }
  view_.Show(std::move(step));
  non_finite_.Add(view_, when);
  scale_.Add(view_, non_finite_.routine_overflow());
  instability_.Add(view_);
  growth_.Add(view_);
  starvation_.Add(view_);
  if (updates_) stuck_.Add(view_);
  if (const std::optional<StepView::Loss> loss = view_.loss()) loss_name_ = loss->entry->node->name;
}

void Diagnoser::AddAgain(std::shared_ptr<const Step> step) {
  StepView again;
  const int64_t when = step->number;
  again.Show(std::move(step));
  non_finite_.Add(again, when);
}

void Diagnoser::Finish(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes) {
  non_finite_.Finish(diagnoses);
  scale_.Finish(diagnoses, notes);
  instability_.Finish(diagnoses);
  growth_.Finish(diagnoses);
  starvation_.Finish(diagnoses);
  stuck_.Finish(diagnoses);
}

std::optional<std::vector<int64_t>> Diagnoser::Sample(const RollUp& rollup) const {
  if (rollup.overflows > 0 || rollup.losses > 0) return std::nullopt;
  std::vector<int64_t> steps = {rollup.steps.front()};
  Extreme largest_gradient = {0};
  for (const RollUpRow& row : rollup.rows) {
    if (row.nan > 0 || (row.inf > 0 && !non_finite_.IsKnownMask(row.name))) return std::nullopt;
    if (row.name == kUpdateSkipped && row.max.value > 0) return std::nullopt;
    if (row.name == loss_name_ && row.slot == 0) steps.push_back(row.max.step);
    if (row.kind == Kind::kGradient && row.highest_abs_mean.value > largest_gradient.value) {
      largest_gradient = row.highest_abs_mean;
    }
  }
  steps.push_back(largest_gradient.step);
  return steps;
}

void Prioritize(std::vector<Diagnosis>& diagnoses) {
  using Key = std::pair<Symptom, std::string>;
  std::map<Key, uint32_t> found_by, first_rank;
  int64_t first_made = std::numeric_limits<int64_t>::max();
  for (const Diagnosis& found : diagnoses) {
    ++found_by[{found.symptom, found.place.tensor}];
    if (IsNonFinite(found.symptom) && !found.received) first_made = std::min(first_made, found.when);
  }
  std::erase_if(diagnoses, [&](const Diagnosis& found) {
    return found_by[{found.symptom, found.place.tensor}] < found.ranks_needed ||
           (found.received && found.when + 1 >= first_made);  // A pipeline's stage receives before its step begins.
  });
  std::ranges::stable_sort(diagnoses, {}, [](const Diagnosis& found) {
    // Between ranks, the phase is all that tells which came first.
    const bool by_phase = IsNonFinite(found.symptom) && found.place.step != kInitialStep;
    return std::tuple(IsNonFinite(found.symptom) ? Symptom::kOverflow : found.symptom, found.when,
                      by_phase ? found.place.phase : Phase::kForward);
  });
  const int64_t earliest = diagnoses.empty() ? 0 : diagnoses.front().when;
  std::erase_if(diagnoses, [&](const Diagnosis& diagnosis) {
    if (diagnosis.may_be_aftermath && diagnosis.when > earliest) return true;
    const auto entry = first_rank.try_emplace({diagnosis.symptom, diagnosis.place.tensor}, diagnosis.place.rank).first;
    return entry->second != diagnosis.place.rank;
  });
}

}  // namespace steptape
