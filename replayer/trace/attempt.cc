#include "replayer/trace/attempt.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

#include "core/machine.h"
#include "core/posix/process.h"
#include "core/text.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {

Launch LaunchOf(const SegmentInfo& info) {
  const auto start = std::ranges::find(info.options, "start_step", &KeyValues::value_type::first);
  return {info.run_id, info.world_size, start == info.options.end() ? 0 : ParseInteger(start->second).value_or(0),
          info.job.run_id_from_scheduler};
}

std::string_view Name(RunState state) {
  constexpr std::array<std::string_view, 4> kNames = {"running", "finished", "died", "unknown"};
  return kNames.at(static_cast<size_t>(state));
}

void Attempt::TakeJournal(const Journal& journal) {
  for (auto lane = journal.lanes.rbegin(); lane != journal.lanes.rend(); ++lane) threads.push_back(lane->back());
  collectives = journal.collectives;
  heartbeat = journal.heartbeat;
  unjudged = journal.unjudged;
  if (!journal.status) return;
  last_active_ns = journal.status->number;
  write_error = journal.status->name;
  if (journal.status->mark == Mark::kClosed) state = RunState::kFinished;
}

std::optional<int64_t> Attempt::IdleSeconds() const {
  constexpr int64_t kSecondNs = 1'000'000'000, kLongestCachingNs = 60 * kSecondNs;
  if (!may_be_running() || !last_active_ns) return std::nullopt;
  // A journal from another machine may be an old copy, and has that machine's clock. Its own heartbeat says as of when.
  int64_t as_of = NowNs();
  if (heartbeat && as_of - heartbeat->number < kLongestCachingNs &&
      StateOfProcess(heartbeat->name) == ProcessState::kOnAnotherMachine) {
    as_of = heartbeat->number;
  }
  return std::max<int64_t>((as_of - std::max<int64_t>(*last_active_ns, 0)) / kSecondNs, 0);
}

bool Attempt::IsStalled() const {
  constexpr int64_t kTimesLongestPause = 3;
  const int64_t longest_pause_ms = heartbeat ? heartbeat->step : 0;
  return IdleSeconds().value_or(0) >= std::max(kIdleSecondsOfAHang, longest_pause_ms / (1000 / kTimesLongestPause));
}

int64_t Attempt::LastWritten() const {
  return std::max(steps.empty() ? kInitialStep : steps.back(), evicted.empty() ? kInitialStep : evicted.back().last);
}

std::optional<StepRange> Attempt::Unwritten() const {
  if (state != RunState::kDied || threads.empty()) return std::nullopt;
  const int64_t ended = threads.front().step - (threads.front().mark == Mark::kStepEnded ? 0 : 1);
  const int64_t written = LastWritten();
  const int64_t last = ended - ended % every();
  if (written == kInitialStep || last <= written) return std::nullopt;
  return StepRange{written - written % every() + every(), last};
}

std::string_view NameOfPosition(Mark mark) {
  if (mark == Mark::kStepBegan) return "step_began";
  if (mark == Mark::kStepEnded) return "step_ended";
  return mark == Mark::kOpBegan ? "inside_op" : "after_op";
}

std::string DescribePosition(const Cell& last) {
  if (last.mark == Mark::kStepEnded) return fmt::format("between steps, after step {}", last.step);
  const std::string step = last.step == kInitialStep ? "before the first step" : fmt::format("in step {}", last.step);
  if (last.mark == Mark::kStepBegan) return step + ", before its first op";
  return fmt::format("{}, {} {} ({}{} phase{})", step, last.mark == Mark::kOpBegan ? "inside" : "after", last.name,
                     last.type.empty() ? "" : last.type + ", ", Name(last.phase), ShortSource(", at ", last.source));
}

}  // namespace steptape
