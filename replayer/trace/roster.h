#pragma once

#include "core/rank_list.h"
#include "replayer/trace/trace_files.h"

namespace steptape {

// Which run a rank's files say they are from.
struct Membership {
  uint32_t rank = 0;
  bool present = true;  // It has the attempt that was asked for.
  bool known = false;   // Its description could be read.
  Launch launch = {};
  int64_t started_ns = 0;
  uint32_t attempt = 0;
  // The machine, if all ranks that are started there together have one JobTie::launch.
  std::string shared_launch_on = {};
  std::vector<uint64_t> launches = {};  // Those of the attempts of its job, its own first.
};
// Of its latest attempt, or of the one given.
Membership ReadMembership(TraceFiles& files, uint32_t rank, std::optional<uint32_t> attempt);

// The ranks of the run that a trace is taken to hold, and what is wrong with that set.
struct Roster {
  struct Strangers {
    RankList ranks;
    std::string run_id;
    uint32_t world_size = 0;
    bool earlier = false;  // They are what is left of an earlier job with more ranks.
  };
  // Ascending, and never empty. It has those beyond `world_size` that another part of the job had.
  std::vector<uint32_t> ranks;
  std::string run_id;
  uint32_t world_size = 0;
  RankList missing;
  RankList not_restarted;            // The others have a later attempt, which these lack.
  std::vector<Strangers> strangers;  // They are left out.

  // For a reader that has named its rank, and so asks nothing about the others.
  static Roster OfOne(uint32_t rank);

  // A sentence for the missing ranks, for those that were not restarted, and for each other run that is no earlier job.
  std::vector<std::string> Problems() const;
  // The ranks that only earlier jobs had.
  RankList OfEarlierJobs() const;
};

// The run is the latest that has all its ranks, or else the one that has the most. `all` is by rank, and not empty.
Roster MakeRoster(std::vector<Membership> all);
Roster ReadRoster(TraceFiles& files, std::optional<uint32_t> attempt);

}  // namespace steptape
