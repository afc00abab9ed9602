#include "replayer/analysis/ending.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>

#include "core/rank_list.h"
#include "core/text.h"
#include "replayer/analysis/findings/exception.h"

namespace steptape {
namespace {

constexpr size_t kMaxSentencesOnOthers = 3;

std::string InStep(int64_t step) {
  return step == kInitialStep ? "before the first step" : fmt::format("in step {}", step);
}

// What follows "The run", "Rank 3" or "Attempt 0".
std::string Predicate(const AttemptOutcome& one) {
  const std::string where = one.position ? " " + DescribePosition(*one.position) : "";
  switch (one.outcome) {
    case Outcome::kFinished:
      return "finished";
    case Outcome::kInterrupted:
      return fmt::format("was interrupted {} ({})", InStep(one.ending->step), DescribeException(*one.ending));
    case Outcome::kExited:
      return fmt::format("exited with {} {}", one.ending->message, InStep(one.ending->step));
    case Outcome::kRunning:
      return "is still going" + (where.empty() ? "" : "," + where);
    case Outcome::kStalled:
      return fmt::format("has stalled{}, and has not moved for {} s", where, one.idle_seconds);
    case Outcome::kDied:
      return fmt::format("died{}: it was killed, or it crashed", where);
    case Outcome::kException:
      break;
  }
  return fmt::format("ended {} with an uncaught {}", InStep(one.ending->step), DescribeException(*one.ending));
}

std::string AsSentence(std::string text) {
  text[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(text[0])));
  return text.ends_with('.') ? text : text + ".";
}

// The other ranks of the leading outcome's round, grouped by how they ended.
void AddOtherRanks(const AttemptOutcome& lead, const std::vector<AttemptOutcome>& outcomes, JobEnding& ending) {
  std::map<std::pair<Outcome, bool>, std::vector<uint32_t>, std::greater<>> groups;
  for (const AttemptOutcome& other : outcomes) {
    if (other.round == lead.round && other.rank != lead.rank && other.outcome != Outcome::kFinished)
      groups[{other.outcome, other.follows_peer()}].push_back(other.rank);
  }
  constexpr std::array<std::string_view, 7> kPredicates = {
      "", "got interrupted", "exited early", "kept going", "stalled", "died", "raised an exception"};
  for (auto& [how, ranks] : groups) {
    std::ranges::sort(ranks);
    ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
    const std::string_view predicate =
        how.second ? "then failed, on losing a peer" : kPredicates.at(static_cast<size_t>(how.first));
    ending.sentences.push_back(AsSentence(fmt::format("{} {}{}", RankList::Of(ranks).Describe(), predicate,
                                                      how == std::pair(lead.outcome, false) ? " too" : "")));
  }
}

}  // namespace

std::string_view Name(Outcome outcome) {
  constexpr std::array<std::string_view, 7> kNames = {"finished", "interrupted", "exited",   "running",
                                                      "stalled",  "died",        "exception"};
  return kNames.at(static_cast<size_t>(outcome));
}

AttemptOutcome OutcomeOf(const Attempt& attempt) {
  AttemptOutcome one = {
      .attempt = attempt.number, .time_ns = attempt.last_active_ns.value_or(0), .ending = attempt.ending};
  if (!attempt.threads.empty()) one.position = attempt.threads.front();
  if (attempt.ending) {
    const Ending::Cause cause = attempt.ending->cause;
    one.outcome = cause == Ending::Cause::kException   ? Outcome::kException
                  : cause == Ending::Cause::kInterrupt ? Outcome::kInterrupted
                                                       : Outcome::kExited;
    one.time_ns = attempt.ending->time_ns;
  } else if (attempt.may_be_running()) {
    one.outcome = attempt.IsStalled() ? Outcome::kStalled : Outcome::kRunning;
    one.idle_seconds = attempt.IdleSeconds().value_or(0);
  } else if (!attempt.finished()) {
    one.outcome = Outcome::kDied;
    if (attempt.heartbeat) one.time_ns = attempt.heartbeat->number;
  }
  return one;
}

std::vector<uint32_t> RoundsOf(const std::vector<const Attempt*>& job) {
  std::vector<uint32_t> rounds;
  uint32_t together = 0;
  for (const Attempt* attempt : job) {
    const bool alone = attempt->info && attempt->info->world_size == 1;
    rounds.push_back(alone ? 2 * together : 2 * together++ + 1);
  }
  return rounds;
}

bool FollowsFromAnother(const AttemptOutcome& outcome, const std::vector<AttemptOutcome>& all) {
  return outcome.follows_peer() && std::ranges::any_of(all, [&](const AttemptOutcome& other) {
           const bool has_failed = other.outcome != Outcome::kFinished && other.outcome != Outcome::kRunning;
           return other.round == outcome.round && other.rank != outcome.rank && has_failed && !other.follows_peer();
         });
}

std::string JobEnding::Describe() const { return Join(sentences, " "); }

JobEnding SummarizeEndings(std::vector<AttemptOutcome> outcomes, bool several_ranks) {
  if (outcomes.empty()) return {};
  // A rank that waits for one that moves has not stalled.
  if (std::ranges::count(outcomes, Outcome::kRunning, &AttemptOutcome::outcome) > 0) {
    for (AttemptOutcome& one : outcomes)
      one.outcome = one.outcome == Outcome::kStalled ? Outcome::kRunning : one.outcome;
  }
  // A launcher kills the other ranks when one raises, so an exception of a rank's own comes before a death.
  const auto precedence = [](const AttemptOutcome& one) {
    const bool has_failed = one.outcome >= Outcome::kStalled;
    const int gravity = one.follows_peer() ? 1 : 2 * static_cast<int>(one.outcome);
    return std::tuple(one.restarted, !has_failed || one.follows_peer(),
                      has_failed && !one.follows_peer() ? one.round : 0, -gravity, one.time_ns, one.rank);
  };
  std::ranges::stable_sort(outcomes, {}, precedence);
  const AttemptOutcome& lead = outcomes.front();
  const bool alike = std::ranges::all_of(outcomes, [&](const AttemptOutcome& one) {
    return one.restarted || (one.outcome == lead.outcome && lead.outcome < Outcome::kStalled);
  });
  const auto subject = [&](const AttemptOutcome& one, bool names_rank) -> std::string {
    const std::string rank = names_rank ? fmt::format("rank {}", one.rank) : "";
    if (one.is_latest) return names_rank ? rank : "the run";
    return fmt::format("attempt {}{}{}", one.attempt, names_rank ? " of " : "", rank);
  };

  JobEnding ending = {lead.outcome, {}};
  ending.sentences.push_back(AsSentence((alike ? "the run" : subject(lead, several_ranks)) + " " + Predicate(lead)));
  if (!alike) AddOtherRanks(lead, outcomes, ending);

  // Of each other attempt that failed, the rank that did so first.
  std::map<std::pair<uint32_t, uint32_t>, const AttemptOutcome*> others;
  const auto key = [](const AttemptOutcome& one) { return std::pair(one.round, one.round % 2 == 0 ? one.attempt : 0); };
  for (const AttemptOutcome& one : outcomes) {
    // A rank that was killed before it recorded anything has one round fewer.
    const bool is_other = key(one) != key(lead) || one.restarted != lead.restarted;
    if (one.outcome >= Outcome::kDied && is_other) others.try_emplace(key(one), &one);
  }
  size_t said = 0;
  for (const auto& [order, one] : others) {
    if (++said > kMaxSentencesOnOthers) break;
    ending.sentences.push_back(AsSentence(subject(*one, several_ranks) + " " + Predicate(*one)));
    if (one->restarted) ending.sentences.back() += " The job was then restarted.";
  }
  if (others.size() > kMaxSentencesOnOthers)
    ending.sentences.push_back(AsSentence(Counted(others.size() - kMaxSentencesOnOthers, "more attempt") + " failed"));
  return ending;
}

}  // namespace steptape
