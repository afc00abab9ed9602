#include "replayer/analysis/findings/diagnoser.h"

#include <algorithm>
#include <map>
#include <set>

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
  scale_.Add(view_, non_finite_.scaler_overflow());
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
  std::vector<Diagnosis> non_finite, collapse;
  std::vector<std::string> on_skips;
  non_finite_.Finish(non_finite);
  scale_.Finish(collapse, on_skips);
  // A singularity that brings the scale down is one finding, and its skipped steps are not routine.
  if (std::ranges::none_of(non_finite, &Diagnosis::skipped_by_scaler))
    std::ranges::move(on_skips, std::back_inserter(notes));
  std::erase_if(non_finite, [&](const Diagnosis& found) {
    return found.skipped_by_scaler && !collapse.empty() && collapse[0].place.tensor == found.place.tensor;
  });
  for (std::vector<Diagnosis>* found : {&non_finite, &collapse})
    std::ranges::move(*found, std::back_inserter(diagnoses));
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
    if ((row.name == kUpdateSkipped || row.name == kNewOptimizer) && row.max.value > 0) return std::nullopt;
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
  std::map<Key, std::set<uint32_t>> found_by;
  std::map<uint32_t, int64_t> first_made, first_non_finite;  // By round.
  const auto lower = [](std::map<uint32_t, int64_t>& firsts, const Diagnosis& found) {
    int64_t& first = firsts.try_emplace(found.round, found.when).first->second;
    first = std::min(first, found.when);
  };
  for (const Diagnosis& found : diagnoses) {
    found_by[{found.symptom, found.place.tensor}].insert(found.place.rank);
    if (IsNonFinite(found.symptom) && found.harmful) lower(first_non_finite, found);
    if (IsNonFinite(found.symptom) && !found.received) lower(first_made, found);
  }
  std::erase_if(diagnoses, [&](const Diagnosis& found) {
    const auto made = first_made.find(found.round), first = first_non_finite.find(found.round);
    // A pipeline's stage receives before its step begins.
    const bool came_from_known = found.received && made != first_made.end() && found.when + 1 >= made->second;
    const bool is_aftermath = found.may_be_aftermath && first != first_non_finite.end() && found.when > first->second;
    return found_by[{found.symptom, found.place.tensor}].size() < found.ranks_needed || came_from_known || is_aftermath;
  });

  std::ranges::stable_sort(diagnoses, {}, [](const Diagnosis& found) {
    const bool non_finite = IsNonFinite(found.symptom);
    const int gravity = non_finite && found.harmful ? 0
                        : non_finite                ? 2 * static_cast<int>(Symptom::kException) + 1
                                                    : 2 * static_cast<int>(found.symptom);
    // Between ranks, the phase is all that tells which NaN came first.
    const bool by_phase = non_finite && found.place.step != kInitialStep;
    const bool of_one_process = found.round % 2 == 0;
    return std::tuple(gravity, found.round, of_one_process ? found.place.attempt : 0, found.time_ns, found.when,
                      by_phase ? found.place.phase : Phase::kForward);
  });
  // A trend may show several times in one rank's run. A NaN or an exception that comes again is said once.
  std::map<Key, uint32_t> first_rank;
  std::set<std::tuple<Key, std::string, int64_t>> listed;
  std::erase_if(diagnoses, [&](const Diagnosis& found) {
    const Key key = {found.symptom, found.place.tensor};
    const bool is_trend = found.symptom > Symptom::kException;
    return first_rank.try_emplace(key, found.place.rank).first->second != found.place.rank ||
           !listed
                .emplace(key, found.symptom == Symptom::kException ? found.place.source : "", is_trend ? found.when : 0)
                .second;
  });
}

}  // namespace steptape
