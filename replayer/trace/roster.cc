#include "replayer/trace/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/text.h"

namespace steptape {
namespace {

std::string DescribeRun(const std::string& run_id, uint32_t world_size) {
  return (run_id.empty() ? "no run id" : fmt::format("run id '{}'", run_id)) +
         (world_size > 0 ? ", " + Counted(world_size, "rank") : "");
}

}  // namespace

Membership ReadMembership(TraceFiles& files, uint32_t rank, std::optional<uint32_t> attempt) {
  if (const std::optional<SegmentInfo> info = files.ReadInfo(rank, attempt))
    return {rank, true, true, LaunchOf(*info), info->started_ns};
  return {rank, std::ranges::any_of(files.FilesOf(rank), [&](const TraceFiles::File& file) {
            return file.name.kind == FileKind::kSteps && attempt.value_or(file.name.id.attempt) == file.name.id.attempt;
          })};
}

Roster MakeRoster(const std::vector<Membership>& all) {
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
    return run == Run(launch.run_id, launch.world_size) || resumed_without_them;
  });
  for (const Membership& member : all) {
    if (member.known ? runs.contains({member.launch.run_id, member.launch.world_size}) : !member.present) continue;
    roster.ranks.push_back(member.rank);
    if (member.known && member.rank < launch.world_size && member.launch != launch)
      roster.not_restarted.Append(member.rank);
  }
  if (roster.ranks.empty()) roster.ranks.push_back(all.front().rank);  // Opening it says what it lacks.
  for (const auto& [run, found] : runs) roster.strangers.push_back({found.ranks, run.first, run.second});
  for (uint32_t rank = 0; rank < std::min(roster.world_size, kMaxRanks); ++rank) {
    if (!std::ranges::binary_search(roster.ranks, rank)) roster.missing.Append(rank);
  }
  return roster;
}

Roster ReadRoster(TraceFiles& files, std::optional<uint32_t> attempt) {
  std::vector<Membership> all;
  for (const uint32_t rank : files.ranks()) all.push_back(ReadMembership(files, rank, attempt));
  return MakeRoster(all);
}

Roster Roster::OfOne(uint32_t rank) {
  Roster roster;
  roster.ranks = {rank};
  return roster;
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
    problems.push_back(
        fmt::format("the files of {} are from another run ({}) than those of {} ({}). Only --rank reads them",
                    other.ranks.Describe(), DescribeRun(other.run_id, other.world_size), RankList::Of(ranks).Describe(),
                    DescribeRun(run_id, world_size)));
  }
  return problems;
}

}  // namespace steptape
