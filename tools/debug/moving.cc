#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/describe.h"
#include "tools/debug/session.h"

namespace steptape::cli {
namespace {

constexpr size_t kMostHitsAtAStop = 10;

void Report(DebugSession& session, const Stop& stop) {
  session.progress.reset();
  for (const std::string& sentence : stop.not_recorded) PrintLine("Not recorded: " + sentence);
  session.incomplete = session.incomplete || !stop.not_recorded.empty();
  if (stop.reason == Stop::Reason::kEnd) PrintLine("The trace ends here.");
  if (stop.reason == Stop::Reason::kStart) PrintLine("The trace starts here.");
  if (stop.reason == Stop::Reason::kInterrupted) PrintLine("Interrupted.");
  for (const int id : stop.breakpoints)
    PrintLine(fmt::format("Breakpoint {}, {}", id, session.navigator.breakpoints().at(id).text));
  PrintHits(session, stop.hits, kMostHitsAtAStop);
  PrintPosition(session.navigator.timeline());
}

Result<Moment> MomentOfOrigin(DebugSession& session) {
  if (!session.origin) return Invalid("there is no origin to go to until `why` has found one");
  const Place& origin = *session.origin;
  if (origin.step == kInitialStep) return Moment();
  return MomentAfter(session.trace, origin.step, origin.tensor, origin.call);
}

}  // namespace

DebugSession::DebugSession(Trace& opened, TraceOptions opened_with, std::atomic<bool>& interrupted)
    : trace(opened),
      options(std::move(opened_with)),
      navigator(opened, [this, &interrupted](uint64_t done, uint64_t steps) {
        (progress ? *progress : progress.emplace("steps")).Update(done, steps);
        return !interrupted;
      }) {}

void PrintPosition(const Timeline& timeline) {
  if (timeline.at_start()) {
    const std::optional<int64_t> first = timeline.next_step();
    return PrintLine(first ? fmt::format("Before step {}", *first) : "Before the first step");
  }
  const Step& step = *timeline.step();
  const Entry* op = timeline.current_op();
  if (op == nullptr)
    return PrintLine(
        fmt::format("End of step {}{}", step.number, step.facts.interrupted ? ", which was cut short" : ""));
  PrintLine(fmt::format("Step {}, op {} of {}: {}", step.number, op->position + 1, step.layout->ops().size(),
                        NameWithCall(step, *op, op->node->name)));
  if (const std::string what = DescribeOp(Tensor(step, *op, 0).place()); !what.empty()) PrintLine("  " + what);
  constexpr uint32_t kMostOutputs = 4;
  const uint32_t outputs = op->node->outputs;
  for (uint32_t slot = 0; slot < std::min(outputs, kMostOutputs); ++slot)
    PrintLine(fmt::format("  {}{}", outputs > 1 ? fmt::format(":{} ", slot) : "", Brief(Tensor(step, *op, slot))));
  if (outputs > kMostOutputs) PrintLine(fmt::format("  and {} more", outputs - kMostOutputs));
}

Status Next(DebugSession& session, Direction direction, std::string_view count) {
  const auto [unit, rest] = SplitWord(count);
  if (unit == "step") return NextStep(session, direction, rest);
  STEPTAPE_ASSIGN(const uint64_t ops, ParseCount(unit == "op" ? rest : count));
  Report(session, session.navigator.MoveByOps(direction, ops));
  return {};
}

Status NextStep(DebugSession& session, Direction direction, std::string_view count) {
  STEPTAPE_ASSIGN(const uint64_t steps, ParseCount(count));
  Report(session, session.navigator.MoveBySteps(direction, steps));
  return {};
}

Status Continue(DebugSession& session, Direction direction, std::string_view count) {
  STEPTAPE_ASSIGN(uint64_t stops_left, ParseCount(count));
  Stop stop = session.navigator.Continue(direction);
  while (--stops_left > 0 && stop.reason == Stop::Reason::kBreakpoint) {
    std::vector<std::string> on_the_way = std::move(stop.not_recorded);
    stop = session.navigator.Continue(direction);
    if (!on_the_way.empty()) stop.not_recorded = std::move(on_the_way);
  }
  Report(session, stop);
  return {};
}

Status GoTo(DebugSession& session, std::string_view place) {
  if (const auto [word, rest] = SplitWord(place); word == "step") place = rest;
  const Result<Moment> moment = place == "origin" ? MomentOfOrigin(session) : ParseMoment(session.trace, place);
  // Whatever the cause, a script must not go on as if it stood there.
  if (!moment.ok()) return Invalid("{}", moment.error().message);
  STEPTAPE_ASSIGN(const Stop stop, session.navigator.GoTo(*moment));
  Report(session, stop);
  return {};
}

}  // namespace steptape::cli
