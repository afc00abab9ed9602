#pragma once

#include "replayer/ranks/job.h"
#include "tools/present/json.h"

// What `info` says of a job's ranks.
namespace steptape::cli {

// Ranks that say the same share a line.
void DescribeOtherRanks(const JobState& job, uint32_t shown, KeyValues& facts);
// Adds the fields that concern other ranks than the one shown.
void AddJobJson(const JobState& job, uint32_t shown, Json& json);

}  // namespace steptape::cli
