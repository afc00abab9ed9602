#include "replayer/trace/roster.h"

#include <fmt/format.h>

#include <algorithm>
#include <map>

#include "core/text.h"
#include "schema/payloads.h"

namespace steptape {
namespace {

std::string DescribeRun(const std::string& run_id, uint32_t world_size) {
  return (run_id.empty() ? "no run id" : fmt::format("run id '{}'", run_id)) +
         (world_size > 0 ? ", " + Counted(world_size, "rank") : "");
}

}  // namespace

Membership ReadMembership(TraceFiles& files, uint32_t rank, std::optional<uint32_t> attempt) {
  Membership member = {.rank = rank, .present = false};
  const std::span<const TraceFiles::File> own = files.FilesOf(rank);
  for (auto file = own.rbegin(); file != own.rend(); ++file) {
    const FileName& name = file->name;
    if (name.kind != FileKind::kSteps || attempt.value_or(name.id.attempt) != name.id.attempt) continue;
    member.present = true;
    const auto reader = files.Open(name);
    if (!reader.ok()) continue;
    const Result<SegmentInfo> info = (*reader)->Read(sizeof(FileHeader), FrameKind::kSegmentInfo, DecodeSegmentInfo);
    if (info.ok()) return {rank, true, true, info->run_id, info->world_size, info->started_ns};
  }
  return member;
}

Roster MakeRoster(const std::vector<Membership>& all) {
  using Run = std::pair<std::string, uint32_t>;
  struct Found {
    RankList ranks;
    int64_t started_ns = 0;
  };
  std::map<Run, Found> runs;
  for (const Membership& member : all) {
    if (!member.known) continue;
    Found& run = runs[{member.run_id, member.world_size}];
    run.ranks.Append(member.rank);
    run.started_ns = std::max(run.started_ns, member.started_ns);
  }
  const auto chosen = std::ranges::max_element(runs, {}, [](const auto& entry) {
    const auto& [run, found] = entry;
    const bool complete = found.ranks.size() == run.second;
    return std::tuple(complete, complete ? 0 : found.ranks.size(), found.started_ns);
  });

  Roster roster;
  if (chosen != runs.end()) std::tie(roster.run_id, roster.world_size) = chosen->first;
  for (const Membership& member : all) {
    if (member.known ? Run(member.run_id, member.world_size) == chosen->first : member.present)
      roster.ranks.push_back(member.rank);
  }
  if (roster.ranks.empty()) roster.ranks.push_back(all.front().rank);  // Opening it says what it lacks.
  for (const auto& [run, found] : runs) {
    if (run != chosen->first) roster.strangers.push_back({found.ranks, run.first, run.second});
  }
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

std::vector<std::string> Roster::Problems() const {
  std::vector<std::string> problems;
  if (!missing.empty()) {
    problems.push_back(fmt::format("the run had {} ranks, and {} {} missing", world_size, missing.Describe(),
                                   missing.size() == 1 ? "is" : "are"));
  }
  for (const Strangers& other : strangers) {
    problems.push_back(
        fmt::format("the files of {} are from another run ({}) than those of {} ({}). Only --rank reads them",
                    other.ranks.Describe(), DescribeRun(other.run_id, other.world_size), RankList::Of(ranks).Describe(),
                    DescribeRun(run_id, world_size)));
  }
  return problems;
}

}  // namespace steptape
