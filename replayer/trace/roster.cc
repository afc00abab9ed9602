#include "replayer/trace/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/text.h"
#include "schema/jobs.h"

namespace steptape {
namespace {

std::string DescribeRun(const std::string& run_id, uint32_t world_size) {
  return (run_id.empty() ? "no run id" : fmt::format("run id '{}'", run_id)) +
         (world_size > 0 ? ", " + Counted(world_size, "rank") : "");
}

std::vector<uint64_t> LaunchesOfJob(const TraceFiles& files, const SegmentInfo& info) {
  std::vector<uint64_t> launches = {info.job.launch};
  Result<Ledger> ledger = info.id.attempt > 0 ? files.ReadLedger(info.id.rank) : Ledger();
  if (!ledger.ok()) return launches;
  ledger->Of(info.id.attempt).job = info.job;
  const std::map<uint32_t, uint32_t> jobs = JobsOf(ledger->attempts);
  for (const AttemptEntry& entry : ledger->attempts) {
    if (jobs.at(entry.attempt) == jobs.at(info.id.attempt) && entry.job.launch != launches.back())
      launches.push_back(entry.job.launch);
  }
  return launches;
}

bool IsOfSameJob(const Membership& member, const Membership& newest) {
  return !member.launches.empty() && member.launches[0] != 0 &&
         std::ranges::count(newest.launches, member.launches[0]) > 0;
}

// The components of a heterogeneous job start together, each under an id of its own.
void UnifySchedulerIds(std::vector<Membership>& all) {
  constexpr int64_t kStartTogetherNs = 600'000'000'000;
  const Membership& first = all.front();
  for (Membership& member : all) {
    const bool together = member.started_ns / kStartTogetherNs - first.started_ns / kStartTogetherNs <= 1 &&
                          first.started_ns / kStartTogetherNs - member.started_ns / kStartTogetherNs <= 1;
    if (member.launch == first.launch && member.attempt == first.attempt && together)
      member.launch.run_id = first.launch.run_id;
  }
}

}  // namespace

Membership ReadMembership(TraceFiles& files, uint32_t rank, std::optional<uint32_t> attempt) {
  if (const std::optional<SegmentInfo> info = files.ReadInfo(rank, attempt)) {
    const auto host = std::ranges::find(info->environment, "host", &KeyValues::value_type::first);
    return {rank,
            true,
            true,
            LaunchOf(*info),
            info->started_ns,
            info->id.attempt,
            info->job.shared && host != info->environment.end() ? host->second : "",
            LaunchesOfJob(files, *info)};
  }
  return {rank, std::ranges::any_of(files.FilesOf(rank), [&](const TraceFiles::File& file) {
            return BeginsAttempt(file.name.kind) && attempt.value_or(file.name.id.attempt) == file.name.id.attempt;
          })};
}

Roster MakeRoster(std::vector<Membership> all) {
  UnifySchedulerIds(all);
  using Run = std::pair<std::string, uint32_t>;
  struct Found {
    RankList ranks;
    const Membership* newest = nullptr;
  };
  std::map<Run, Found> runs;
  for (const Membership& member : all) {
    if (!member.known) continue;
    Found& run = runs[{member.launch.run_id, member.launch.world_size}];
    run.ranks.Append(member.rank);
    if (run.newest == nullptr || member.started_ns > run.newest->started_ns) run.newest = &member;
  }
  const auto chosen = std::ranges::max_element(runs, {}, [](const auto& entry) {
    const auto& [run, found] = entry;
    const bool complete = found.ranks.size() == run.second;
    return std::tuple(complete, complete ? 0 : found.ranks.size(), found.newest->started_ns);
  });
  const Membership newest = chosen == runs.end() ? Membership() : *chosen->second.newest;
  const Launch& launch = newest.launch;

  Roster roster;
  roster.run_id = launch.run_id;
  roster.world_size = launch.world_size;
  std::erase_if(runs, [&](const auto& entry) {
    const auto& [run, found] = entry;
    const bool resumed_without_them = launch.start_step > 0 && launch.world_size > 0 &&
                                      found.ranks[0] >= launch.world_size &&
                                      found.newest->started_ns < newest.started_ns;
    // The job may have gone on with a script of fewer ranks, or have started processes that train on their own.
    const bool of_the_job = IsOfSameJob(*found.newest, newest) && found.ranks[0] >= launch.world_size &&
                            launch.world_size > 0 && (run.second == 0 || found.newest->started_ns < newest.started_ns);
    return run == Run(launch.run_id, launch.world_size) || resumed_without_them || of_the_job;
  });
  for (const Membership& member : all) {
    if (member.known ? runs.contains({member.launch.run_id, member.launch.world_size}) : !member.present) continue;
    // A rank that the newest job never recorded still has the files of the job before.
    const bool left_over = !member.shared_launch_on.empty() && member.shared_launch_on == newest.shared_launch_on &&
                           member.launch.world_size > 1 && member.launch == launch && launch.start_step == 0 &&
                           member.attempt < newest.attempt && !IsOfSameJob(member, newest);
    if (left_over) continue;
    roster.ranks.push_back(member.rank);
    if (member.known && member.rank < launch.world_size && member.launch != launch)
      roster.not_restarted.Append(member.rank);
  }
  if (roster.ranks.empty()) roster.ranks.push_back(all.front().rank);  // Opening it says what it lacks.
  for (const auto& [run, found] : runs) {
    const bool earlier = launch.world_size > 0 && found.ranks[0] >= launch.world_size && newest.attempt > 0 &&
                         found.newest->started_ns < newest.started_ns;
    roster.strangers.push_back({found.ranks, run.first, run.second, earlier});
  }
  for (uint32_t rank = 0; rank < std::min(roster.world_size, kMaxRanks); ++rank) {
    if (!std::ranges::binary_search(roster.ranks, rank)) roster.missing.Append(rank);
  }
  return roster;
}

Roster ReadRoster(TraceFiles& files, std::optional<uint32_t> attempt) {
  std::vector<Membership> all;
  for (const uint32_t rank : files.ranks()) all.push_back(ReadMembership(files, rank, attempt));
  return MakeRoster(std::move(all));
}

Roster Roster::OfOne(uint32_t rank) {
  Roster roster;
  roster.ranks = {rank};
  return roster;
}

RankList Roster::OfEarlierJobs() const {
  std::vector<uint32_t> left;
  for (const Strangers& other : strangers) {
    if (other.earlier) std::ranges::copy(other.ranks.Expanded(), std::back_inserter(left));
  }
  std::ranges::sort(left);
  return RankList::Of(left);
}

std::vector<std::string> Roster::Problems() const {
  std::vector<std::string> problems;
  if (!missing.empty()) {
    problems.push_back(fmt::format("the run had {} ranks, and {} {} missing", world_size, missing.Describe(),
                                   missing.size() == 1 ? "is" : "are"));
  }
  if (!not_restarted.empty())
    problems.push_back(fmt::format("the latest attempt is missing from {}", not_restarted.Describe()));
  for (const Strangers& other : strangers) {
    if (other.earlier) continue;
    problems.push_back(
        fmt::format("the files of {} are from another run ({}) than those of {} ({}). Only --rank reads them",
                    other.ranks.Describe(), DescribeRun(other.run_id, other.world_size), RankList::Of(ranks).Describe(),
                    DescribeRun(run_id, world_size)));
  }
  return problems;
}

}  // namespace steptape
