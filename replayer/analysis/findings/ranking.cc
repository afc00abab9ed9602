#include "replayer/analysis/findings/ranking.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "replayer/analysis/findings/episodes.h"

namespace steptape {
namespace {

// A loss spike and exploding gradients that come close together are one finding, the one that came first.
void MergeInstabilities(std::vector<Diagnosis>& diagnoses) {
  std::vector<Diagnosis> unstable;
  const auto is_unstable = [](const Diagnosis& found) { return ComesInEpisodes(found.symptom); };
  std::ranges::copy_if(diagnoses, std::back_inserter(unstable), is_unstable);
  std::erase_if(diagnoses, is_unstable);
  std::ranges::stable_sort(
      unstable, {}, [](const Diagnosis& found) { return std::pair(found.when, found.symptom != Symptom::kLossSpike); });
  for (auto next = unstable.begin(); next != unstable.end();) {
    Diagnosis& first = diagnoses.emplace_back(std::move(*next++));
    for (bool has_companion = false; next != unstable.end() && next->when <= first.until + kEpisodeGap; ++next) {
      first.until = std::max(first.until, next->until);
      if (next->symptom == first.symptom || std::exchange(has_companion, true)) continue;
      first.message += fmt::format(" With it came {} in step {}, which reached {:.4g}.", Title(next->symptom),
                                   next->when, next->measures.front().actual);
    }
    if (first.until > first.when) first.message += fmt::format(" It went on until step {}.", first.until);
  }
}

void MergeVanishing(std::vector<Diagnosis>& diagnoses) {
  const auto explanation = std::ranges::find_if(diagnoses, [](const Diagnosis& found) {
    return found.symptom == Symptom::kStarvedModule || found.symptom == Symptom::kDeadActivation ||
           found.symptom == Symptom::kSaturatedActivation;
  });
  const auto vanishing = std::ranges::find(diagnoses, Symptom::kVanishingGradients, &Diagnosis::symptom);
  if (explanation == diagnoses.end() || vanishing == diagnoses.end()) return;
  explanation->message += " Vanishing gradients follow from it.";
  diagnoses.erase(vanishing);
}

// A singularity that brings the loss scale down is one finding.
void MergeSingularities(std::vector<Diagnosis>& diagnoses) {
  const auto collapse = std::ranges::find(diagnoses, Symptom::kLossScaleCollapse, &Diagnosis::symptom);
  if (collapse == diagnoses.end()) return;
  std::erase_if(diagnoses, [tensor = collapse->place.tensor](const Diagnosis& found) {
    return found.skipped_by_scaler && found.place.tensor == tensor;
  });
}

// One rank's bad batch gives all ranks large gradients, and only that rank a spike.
void DropSharedExplosions(std::vector<Diagnosis>& diagnoses) {
  std::set<std::pair<uint32_t, int64_t>> spikes;
  for (const Diagnosis& found : diagnoses) {
    if (found.symptom == Symptom::kLossSpike) spikes.emplace(found.round, found.when);
  }
  std::erase_if(diagnoses, [&](const Diagnosis& found) {
    return found.symptom == Symptom::kExplodingGradients && spikes.contains({found.round, found.when});
  });
}

}  // namespace

void MergeRelated(std::vector<Diagnosis>& diagnoses) {
  MergeSingularities(diagnoses);
  MergeInstabilities(diagnoses);
  MergeVanishing(diagnoses);
}

void CompareAllRanks(std::vector<RankSeries> series, const JobEvidence& job, std::vector<Diagnosis>& diagnoses) {
  const auto set_of = [](const RankSeries& one) { return std::pair(one.symptom, one.set); };
  std::ranges::stable_sort(series, {}, set_of);
  std::map<Symptom, Diagnosis> earliest;
  for (auto first = series.begin(), end = first; first != series.end(); first = end) {
    end = std::ranges::upper_bound(series, set_of(*first), {}, set_of);
    if (end - first < 2) continue;
    const std::optional<Diagnosis> found = KindOf(first->symptom).compare_ranks({first, end}, job);
    if (!found) continue;
    Diagnosis& kept = earliest.try_emplace(found->symptom, *found).first->second;
    if (found->when < kept.when) kept = *found;
  }
  for (auto& [symptom, found] : earliest) diagnoses.push_back(std::move(found));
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
  DropSharedExplosions(diagnoses);

  std::ranges::stable_sort(diagnoses, {}, [](const Diagnosis& found) {
    const bool non_finite = IsNonFinite(found.symptom);
    // A loss spike can cause exploding gradients, and the other way round, so the earlier one comes first.
    const Symptom symptom = ComesInEpisodes(found.symptom) ? Symptom::kLossSpike : found.symptom;
    const int gravity = non_finite && found.harmful ? 0
                        : non_finite                ? 2 * static_cast<int>(Symptom::kException) + 1
                                                    : 2 * static_cast<int>(symptom);
    // Between ranks, the phase is all that tells which NaN came first.
    const bool by_phase = non_finite && found.place.step != kInitialStep;
    const bool of_one_process = found.round % 2 == 0;
    return std::tuple(gravity, found.round, of_one_process ? found.place.attempt : 0, found.time_ns, found.when,
                      by_phase ? found.place.phase : Phase::kForward);
  });
  // A NaN or an exception that comes again is said once. A spike is said again unless another rank had it too.
  std::map<Key, uint32_t> first_rank;
  std::set<std::pair<Key, std::string>> listed;
  std::vector<std::tuple<Key, int64_t, int64_t>> episodes;
  std::erase_if(diagnoses, [&](const Diagnosis& found) {
    const Key key = {found.symptom, found.place.tensor};
    if (ComesInEpisodes(found.symptom)) {
      const bool is_known = std::ranges::any_of(episodes, [&](const auto& episode) {
        const auto& [own_key, first, last] = episode;
        return own_key == key && found.when >= first && found.when <= last + kEpisodeGap;
      });
      if (!is_known) episodes.emplace_back(key, found.when, found.until);
      return is_known;
    }
    const bool has_own_line = found.symptom == Symptom::kException || found.symptom == Symptom::kWrongMode;
    return first_rank.try_emplace(key, found.place.rank).first->second != found.place.rank ||
           !listed.emplace(key, has_own_line ? found.place.source : "").second;
  });
}

}  // namespace steptape
