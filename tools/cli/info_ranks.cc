#include "tools/cli/info_ranks.h"

#include <algorithm>
#include <map>

#include "core/text.h"
#include "tools/present/words.h"

namespace steptape::cli {
namespace {

Json StandoffJson(const Standoff& standoff) {
  Json sides = Json::array();
  for (const auto& [type, source, ranks] : standoff.sides) {
    sides.push_back({{"ranks", ranks.Expanded()},
                     {"op_type", type.empty() ? Json() : Json(type)},
                     {"source", type.empty() ? Json() : Json(source)}});
  }
  return {
      {"group", standoff.group}, {"sequence", standoff.sequence}, {"step", StepJson(standoff.step)}, {"sides", sides}};
}

}  // namespace

void DescribeOtherRanks(const JobState& job, uint32_t shown, KeyValues& facts) {
  constexpr size_t kMostLines = 16;
  std::map<std::string, std::vector<int64_t>> by_text;
  for (const RankState& rank : job.ranks) {
    const std::string trigger =
        rank.pins.empty() ? ""
                          : fmt::format("; trigger {} in step {}", rank.pins[0].reason, FormatStep(rank.pins[0].step));
    const bool ended_early = rank.state == RunState::kFinished && rank.step < job.step;
    if (rank.rank != shown)
      by_text[DescribeState(rank) + (ended_early ? fmt::format(", at step {}", FormatStep(rank.step)) : "") + trigger]
          .push_back(rank.rank);
  }
  std::vector<std::pair<std::string, std::vector<int64_t>>> groups(by_text.begin(), by_text.end());
  std::ranges::stable_sort(groups, {},
                           [](const auto& group) { return group.second.size(); });  // The odd one out first.
  for (const auto& [text, numbers] : std::span(groups).first(std::min(kMostLines, groups.size()))) {
    facts.emplace_back("rank " + FormatSteps(numbers), text);
  }
  if (groups.size() > kMostLines) facts.emplace_back("other ranks", "see --json");
}

void AddJobJson(const JobState& job, uint32_t shown, Json& json) {
  Json others = Json::array(), strangers = Json::array(), standoffs = Json::array();
  for (const RankState& rank : job.ranks) {
    if (rank.rank == shown) continue;
    others.push_back({{"rank", rank.rank},
                      {"state", Name(rank.state)},
                      {"step", StepJson(rank.step)},
                      {"threads", ThreadsJson(rank.threads)}});
    for (const Pin& pin : rank.pins) json["triggers"].push_back(TriggerJson(pin, rank.rank));
  }
  for (const auto& [ranks, run_id, world_size, earlier] : job.roster.strangers)
    strangers.push_back({{"ranks", ranks.Expanded()}, {"run_id", run_id}, {"world_size", world_size}});
  for (const Standoff& standoff : job.standoffs) standoffs.push_back(StandoffJson(standoff));
  json.update({{"ranks", job.roster.ranks},
               {"other_ranks", others},
               {"missing_ranks", job.roster.missing.Expanded()},
               {"dead_ranks", job.dead.Expanded()},
               {"lagging_ranks", job.lagging.Expanded()},
               {"other_runs", strangers},
               {"stuck_collectives", standoffs},
               {"problems", job.problems}});
}

}  // namespace steptape::cli
