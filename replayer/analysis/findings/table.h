#pragma once

#include <span>

#include "replayer/analysis/findings/finder.h"
#include "replayer/analysis/findings/weights_in_step.h"

// The table of all default findings.
namespace steptape {

// What a comparison of ranks has beside their series.
struct JobEvidence {
  AskForWeights weights_of;
  bool has_ended;
};
// It gets the series of one set, by rank.
using CompareRanks = std::optional<Diagnosis>(std::span<const RankSeries> series, const JobEvidence& job);

struct FindingKind {
  Symptom symptom;
  std::string_view name;
  std::string_view title;
  std::string_view remedy;
  std::unique_ptr<Finder> (*make_finder)() = nullptr;  // Null if another row's finder finds it, or how the run ended.
  CompareRanks* compare_ranks = nullptr;
  // The finding counts only if every shard has it. One shard of an embedding may be unused while the others train.
  bool needs_all_parts = false;
};
std::span<const FindingKind> FindingKinds();
inline const FindingKind& KindOf(Symptom symptom) { return FindingKinds()[static_cast<size_t>(symptom)]; }

// Each is in the file of its finding's name.
std::unique_ptr<Finder> MakeNonFiniteFinder();
std::unique_ptr<Finder> MakeLossScaleCollapseFinder();
std::unique_ptr<Finder> MakeZeroLossFinder();
std::unique_ptr<Finder> MakeReplicaDriftFinder();
std::unique_ptr<Finder> MakeRecomputeMismatchFinder();
std::unique_ptr<Finder> MakeNoGradientFinder();
std::unique_ptr<Finder> MakeStaleGradientsFinder();
std::unique_ptr<Finder> MakeWrongModeFinder();
std::unique_ptr<Finder> MakeRepeatedBatchFinder();
std::unique_ptr<Finder> MakeNearDTypeLimitFinder();
std::unique_ptr<Finder> MakeExplodingGradientsFinder();
std::unique_ptr<Finder> MakeLossSpikeFinder();
std::unique_ptr<Finder> MakeStarvedModuleFinder();
std::unique_ptr<Finder> MakeDeadActivationFinder();
std::unique_ptr<Finder> MakeSaturatedActivationFinder();
std::unique_ptr<Finder> MakeVanishingGradientsFinder();
std::unique_ptr<Finder> MakeStuckParameterFinder();
std::unique_ptr<Finder> MakeMemoryGrowthFinder();
CompareRanks CompareBatches, CompareReplicas;

}  // namespace steptape
