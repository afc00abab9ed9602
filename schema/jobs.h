#pragma once

#include <map>
#include <span>

#include "schema/ledger.h"

// A job is one command, launcher's run or process, together with the later attempts that resume or restart it.
namespace steptape {

// For each of one rank's attempts, the first attempt of its job. `attempts` is sorted by number.
std::map<uint32_t, uint32_t> JobsOf(std::span<const AttemptEntry> attempts);

// Whether the attempt takes up the work of an earlier one, and does not merely run after it.
bool ContinuesEarlierWork(const AttemptEntry& attempt);

}  // namespace steptape
