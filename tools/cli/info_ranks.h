#pragma once

#include "replayer/ranks/job.h"
#include "tools/cli/json.h"

// What `info` says of a job's ranks.
namespace steptape::cli {

// Like "finished", or "running in step 3, inside ..., and has not moved for 20 s".
std::string DescribeState(const RankState& rank);

// A sentence for each thing that is wrong with the job as a whole.
std::vector<std::string> JobVerdicts(const JobState& job);
// Ranks that say the same share a line.
void DescribeOtherRanks(const JobState& job, uint32_t shown, KeyValues& facts);
// Adds the fields that concern other ranks than the one shown.
void AddJobJson(const JobState& job, uint32_t shown, Json& json);

}  // namespace steptape::cli
