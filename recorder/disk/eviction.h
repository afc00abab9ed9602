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

// The files that `pins` hold, up to `most_bytes`. The first pin is served first, and then the newest. Only the values
// of the steps around the first wait, until the newest has its own step.
std::set<FileName> PinnedFiles(const RingFiles& files, const std::vector<Pin>& pins, uint32_t rank,
                               uint64_t most_bytes);

// Files that free at least `bytes` together, or none if that cannot be done. Values are spared room for two snapshots.
std::vector<FileName> ChooseVictims(const RingFiles& files, const std::set<FileName>& pinned, uint64_t limit,
                                    uint64_t snapshot_bytes, uint64_t bytes);

}  // namespace steptape
