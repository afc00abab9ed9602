#include "tools/cli/info_ranks.h"

#include <algorithm>
#include <cctype>
#include <map>

#include "core/text.h"

namespace steptape::cli {
namespace {

std::string Sentence(std::string text) {
  text[0] = static_cast<char>(std::toupper(text[0]));
  return text + ".";
}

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

std::string DescribeState(const RankState& rank) {
  if (!rank.unreadable.empty()) return rank.unreadable;
  if (rank.state == RunState::kFinished) {
    return !rank.write_error.empty() ? "finished, but its last steps could not be written"
           : rank.interrupted        ? "ended by an error in the last step"
                                     : "finished";
  }
  const int64_t idle = IdleSeconds(rank).value_or(0);
  return fmt::format(
      "{}{}{}", rank.state == RunState::kUnknown ? "running or dead (this file system has no locks)" : Name(rank.state),
      rank.threads.empty() ? "" : " " + DescribePosition(rank.threads.front()),
      idle >= kIdleSecondsOfAHang ? fmt::format(", and has not moved for {} s", idle) : "");
}

std::vector<std::string> JobVerdicts(const JobState& job) {
  constexpr size_t kMostStandoffs = 3;
  std::vector<std::string> verdicts;
  for (const Standoff& standoff : std::span(job.standoffs).first(std::min(kMostStandoffs, job.standoffs.size())))
    verdicts.push_back("The ranks disagree at " + standoff.Describe() + ".");
  if (!job.dead.empty()) verdicts.push_back(Sentence(job.dead.Describe() + " died"));
  if (!job.lagging.empty()) {
    verdicts.push_back(Sentence(fmt::format("{} {} behind: others have reached step {}", job.lagging.Describe(),
                                            job.lagging.size() == 1 ? "is" : "are", job.step)));
  }
  for (const std::string& problem : job.problems) verdicts.push_back(Sentence(problem));
  return verdicts;
}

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
  for (const auto& [ranks, run_id, world_size] : job.roster.strangers)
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
