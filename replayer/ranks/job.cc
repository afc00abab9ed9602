#include "replayer/ranks/job.h"

#include <algorithm>
#include <chrono>
#include <map>
#include <set>

#include "core/text.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {

STEPTAPE_WIRE(Started, group, ranks, sequence, step, type, source)
STEPTAPE_WIRE(RankState, rank, state, interrupted, step, threads, idle_seconds, ending, write_error, pins, started,
              may_have_started_more, unreadable)

namespace {

constexpr int64_t kMostStepsInFlight = 1;

bool MayBeRunning(const RankState& rank) {
  return rank.state == RunState::kRunning || rank.state == RunState::kUnknown;
}

// The last few of each group.
std::vector<Started> StartedIn(const Step& step) {
  std::vector<Started> started;
  std::map<std::string_view, size_t> counts;
  for (auto op = step.tensors.collectives.rbegin(); op != step.tensors.collectives.rend(); ++op) {
    if (op->completed || op->position >= step.layout->ops().size() || ++counts[op->group] > kCellsPerLane) continue;
    const Entry& entry = step.layout->ops()[op->position];
    started.push_back(
        {op->group, op->ranks, op->sequence, step.number, entry.node->type, step.layout->SourceOf(entry)});
  }
  return started;
}

struct ReadState {
  static constexpr std::string_view kName = "state";
  using Reply = RankState;

  static Result<Reply> Run(const RankContext& context) {
    STEPTAPE_ASSIGN(Trace trace, context.Open());
    const Attempt& latest = trace.attempts().back();
    RankState rank = StateOf(latest, /*interrupted=*/false);
    rank.rank = context.rank;
    rank.step = latest.steps.empty() ? kInitialStep : latest.steps.back();
    rank.pins = trace.pins();
    if (const std::shared_ptr<const Step> last = trace.LoadOfAttempt(latest.number, rank.step)) {
      rank.interrupted = last->facts.interrupted;
      rank.may_have_started_more = latest.collectives.empty() && latest.every() > 1 && !rank.interrupted;
      if (latest.collectives.empty() && !rank.may_have_started_more) rank.started = StartedIn(*last);
    }
    for (const Cell& cell : latest.threads) rank.step = std::max(rank.step, cell.step);
    for (const Cell& cell : latest.collectives) {
      const size_t space = cell.name.find(' ');
      if (space == std::string::npos) continue;
      rank.started.push_back(
          {cell.name.substr(space + 1), cell.name.substr(0, space), cell.number, cell.step, cell.type, cell.source});
    }
    return rank;
  }
};

bool IsMoving(const RankState& rank) {
  return MayBeRunning(rank) && rank.idle_seconds.value_or(0) < kIdleSecondsOfAHang;
}

bool HasStopped(const std::vector<RankState>& ranks) {
  const auto ended_well = [](const RankState& rank) {
    return rank.state == RunState::kFinished && !rank.interrupted && !rank.ending;
  };
  return std::ranges::none_of(ranks, IsMoving) && !std::ranges::all_of(ranks, ended_well);
}

// What the ranks of one group have started.
class GroupHistory {
 public:
  void Add(uint32_t rank, const Started& started) {
    members_ = started.ranks;
    int64_t& latest = latest_.try_emplace(rank, started.sequence).first->second;
    latest = std::max(latest, started.sequence);
    calls_[started.sequence].emplace(rank, &started);
  }

  std::optional<Standoff> FindStandoff(const std::vector<RankState>& ranks) const {
    std::vector<uint32_t> members = KnownMembers(ranks);
    // A send meets a receive.
    const auto kind = [](const auto& call) {
      const std::string& type = call.second->type;
      return type.find("send") != std::string::npos || type.find("recv") != std::string::npos ? "" : type;
    };
    for (const auto& [sequence, calls] : calls_) {
      if (std::ranges::adjacent_find(calls, std::not_equal_to(), kind) != calls.end()) return At(sequence, members);
    }
    const auto [behind, ahead] =
        std::ranges::minmax_element(latest_, {}, [](const auto& entry) { return entry.second; });
    if (std::ranges::any_of(members, [&](uint32_t rank) { return !latest_.contains(rank); }))
      return At(behind->second, members);
    if (behind->second == ahead->second) return std::nullopt;
    return At(calls_.upper_bound(behind->second)->first, members);
  }

 private:
  // Not one whose journal may have had no room for this group.
  std::vector<uint32_t> KnownMembers(const std::vector<RankState>& ranks) const {
    const Result<RankList> listed = RankList::Parse(members_);
    std::vector<uint32_t> members = listed.ok() ? listed->Expanded() : std::vector<uint32_t>();
    std::erase_if(members, [&](uint32_t number) {
      const auto rank = std::ranges::lower_bound(ranks, number, {}, &RankState::rank);
      if (rank == ranks.end() || rank->rank != number || !rank->unreadable.empty() || rank->may_have_started_more)
        return true;
      std::set<std::string_view> groups;
      for (const Started& started : rank->started) groups.insert(started.group);
      return !latest_.contains(number) && groups.size() >= kCellsPerLane;
    });
    std::ranges::sort(members);
    return members;
  }

  Standoff At(int64_t sequence, const std::vector<uint32_t>& members) const {
    const std::map<uint32_t, const Started*>& calls = calls_.at(sequence);
    const Started& first = *calls.begin()->second;
    Standoff standoff = {first.group, sequence, first.step, {}};
    for (const auto& [rank, call] : calls) {
      auto side = std::ranges::find(standoff.sides, call->type, &Standoff::Side::type);
      if (side == standoff.sides.end()) side = standoff.sides.insert(side, {call->type, call->source, {}});
      side->ranks.Append(rank);
    }
    std::ranges::stable_sort(standoff.sides, std::greater(),
                             [](const Standoff::Side& side) { return side.ranks.size(); });
    Standoff::Side absent;
    for (const uint32_t rank : members) {
      if (const auto latest = latest_.find(rank); latest == latest_.end() || latest->second < sequence)
        absent.ranks.Append(rank);
    }
    if (!absent.ranks.empty()) standoff.sides.push_back(std::move(absent));
    return standoff;
  }

  std::string members_;
  std::map<uint32_t, int64_t> latest_;
  std::map<int64_t, std::map<uint32_t, const Started*>> calls_;
};

std::vector<Standoff> FindStandoffs(const std::vector<RankState>& ranks) {
  std::map<std::pair<std::string_view, std::string_view>, GroupHistory> groups;
  for (const RankState& rank : ranks) {
    for (const Started& started : rank.started) groups[{started.group, started.ranks}].Add(rank.rank, started);
  }
  std::vector<Standoff> standoffs;
  std::map<uint32_t, bool> waits;
  for (const auto& [name, history] : groups) {
    std::optional<Standoff> found = history.FindStandoff(ranks);
    if (!found) continue;
    for (const Standoff::Side& side : found->sides) {
      for (const uint32_t rank : side.ranks.Expanded()) waits[rank] |= !side.type.empty();
    }
    standoffs.push_back(*std::move(found));
  }
  // One whose absent ranks only wait elsewhere is an effect of that other one.
  std::ranges::stable_sort(standoffs, {}, [&](const Standoff& standoff) {
    const Standoff::Side& last = standoff.sides.back();
    const auto waits_elsewhere = [&](uint32_t rank) { return waits[rank]; };
    return std::pair(last.type.empty() && std::ranges::all_of(last.ranks.Expanded(), waits_elsewhere), standoff.step);
  });
  return standoffs;
}

}  // namespace

RankState StateOf(const Attempt& attempt, bool interrupted) {
  return {.state = attempt.state,
          .interrupted = interrupted,
          .threads = attempt.threads,
          .idle_seconds = attempt.IdleSeconds(),
          .ending = attempt.ending,
          .write_error = attempt.write_error};
}

std::string Standoff::Describe() const {
  std::vector<std::string> clauses;
  clauses.reserve(sides.size());
  for (const auto& [type, source, ranks] : sides) {
    clauses.push_back(type.empty()
                          ? ranks.Describe() + " did not start it"
                          : fmt::format("{} started {}{}", ranks.Describe(), type, ShortSource(" at ", source)));
  }
  return fmt::format("collective {} of group {}, in step {}: {}", sequence, group, FormatStep(step),
                     Join(clauses, "; "));
}

Result<JobState> SurveyJob(const std::string& path, const TraceOptions& options, const ProgressCallback& progress) {
  TraceOptions all = options;
  all.rank.reset();
  STEPTAPE_ASSIGN(RankPool pool, RankPool::Open(path, all));
  JobState job = {pool.roster(), pool.problems(), {}, kInitialStep, {}, {}, {}};
  if (pool.ranks().size() == 1) return job;
  STEPTAPE_TRY(pool.Map(pool.ranks(), ReadState(), [&](uint32_t rank, Result<RankState> state) {
    if (progress) progress(job.ranks.size(), pool.ranks().size());
    job.ranks.push_back(state.ok() ? *std::move(state) : RankState{.rank = rank, .unreadable = state.error().message});
    return true;
  }));
  const auto is_retired = [&](const RankState& rank) {
    return job.roster.world_size > 0 && rank.rank >= job.roster.world_size;
  };
  std::vector<RankState> current;
  std::ranges::remove_copy_if(job.ranks, std::back_inserter(current), is_retired);
  for (const RankState& rank : current) job.step = std::max(job.step, rank.step);
  int64_t furthest_so_far = kInitialStep;
  for (const RankState& rank : current) {
    if (!rank.unreadable.empty()) continue;
    if (rank.state == RunState::kDied) job.dead.Append(rank.rank);
    // Ranks are read one after another, and a job that moves goes on meanwhile. So such a rank lags only if it is well
    // behind one that was read before it, or is idle.
    if (!rank.ending && (IsMoving(rank) ? furthest_so_far - rank.step > kMostStepsInFlight : rank.step < job.step))
      job.lagging.Append(rank.rank);
    furthest_so_far = std::max(furthest_so_far, rank.step);
  }
  if (HasStopped(current)) job.standoffs = FindStandoffs(current);
  return job;
}

}  // namespace steptape
