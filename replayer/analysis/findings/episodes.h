#pragma once

#include "replayer/analysis/findings/diagnosis.h"

namespace steptape {

// Steps that are out of bounds within this many steps of each other are one finding.
inline constexpr int64_t kEpisodeGap = 20;

constexpr bool ComesInEpisodes(Symptom symptom) {
  return symptom == Symptom::kLossSpike || symptom == Symptom::kExplodingGradients;
}

inline void AddToEpisodes(Diagnosis found, std::vector<Diagnosis>& episodes) {
  if (episodes.empty() || found.when > episodes.back().until + kEpisodeGap) return episodes.push_back(std::move(found));
  episodes.back().until = found.until;
}

}  // namespace steptape
