#pragma once

#include "replayer/analysis/findings/table.h"

// Makes one list of what the finders of all ranks have found.
namespace steptape {

// Among one rank's findings, it folds each into the one that explains it.
void MergeRelated(std::vector<Diagnosis>& diagnoses);

// Adds what shows only when the ranks' series are laid side by side.
void CompareAllRanks(std::vector<RankSeries> series, const JobEvidence& job, std::vector<Diagnosis>& diagnoses);

// Gravest first. What several ranks share is kept once, where it came first.
void Prioritize(std::vector<Diagnosis>& diagnoses);

}  // namespace steptape
