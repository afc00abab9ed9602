#pragma once

#include <map>
#include <set>
#include <vector>

#include "schema/ledger.h"

// Which of a rank's files stay, and which go first. It touches no disk.
namespace steptape {

struct RingFile {
  uint64_t size = 0;
  uint64_t cost = 0;  // What it counts as, against the budget.
  bool open = false;
};
using RingFiles = std::map<FileName, RingFile>;

// The files that the ledger's findings and triggers hold, up to `most_bytes`. They are served in this order:
//   1. The steps of the newest job's first harmful NaN or Inf. Their own file may take half as much again.
//   2. The first trigger, and then the newest. The values around the first wait until the newest has its own step.
//   3. The other findings, and the values of all of them.
std::set<FileName> PinnedFiles(const RingFiles& files, const Ledger& ledger, uint32_t rank, uint64_t most_bytes);

// The ledger's findings, most important first: from the newest job back, each job's first harmful one and its first
// of the others, and then the rest.
std::vector<const Pin*> FindingsByImportance(const Ledger& ledger);

// Files that free at least `bytes` together, or none if that cannot be done. Values are spared room for two snapshots.
std::vector<FileName> ChooseVictims(const RingFiles& files, const std::set<FileName>& pinned, uint64_t limit,
                                    uint64_t snapshot_bytes, uint64_t bytes);

}  // namespace steptape
