#include "replayer/timeline/navigator.h"

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "core/text.h"

namespace steptape {
namespace {

using Reason = Stop::Reason;

bool IsAt(std::string_view source, std::string_view file_and_line) {
  return source.ends_with(file_and_line) &&
         (source.size() == file_and_line.size() || source[source.size() - file_and_line.size() - 1] == '/');
}

bool StandsOn(const Selector& pattern, const Layout& layout, const Entry& op) {
  const Node& node = *op.node;
  return pattern.MatchesAnySlot(node.name, node.outputs, node.kind) || node.type == pattern.text() ||
         node.type.ends_with("::" + pattern.text()) || IsAt(layout.SourceOf(op), pattern.text());
}

Moment MomentOf(const Hit& hit) {
  return hit.with_its_op ? MomentAfter(hit.step->number, hit.tensor.entry()) : Moment{hit.step->number};
}

// The start has index -1.
ptrdiff_t IndexOf(const Trace& trace, int64_t step) {
  return std::ranges::upper_bound(trace.steps(), step) - trace.steps().begin() - 1;
}
int64_t StepAt(const Trace& trace, ptrdiff_t index) { return index < 0 ? kInitialStep : trace.steps()[index]; }

// The steps between that one and the next, which were left out, dropped or damaged.
std::optional<StepRange> HoleAfter(const Trace& trace, ptrdiff_t index) {
  if (index < 0 || StepAt(trace, index) + 1 == StepAt(trace, index + 1)) return std::nullopt;
  return StepRange{StepAt(trace, index) + 1, StepAt(trace, index + 1) - 1};
}

Moment LastMoment(const Trace& trace, Direction direction) {
  return {direction == Direction::kForward && !trace.steps().empty() ? trace.steps().back() : kInitialStep};
}
Reason ReasonAtLast(Direction direction) { return direction == Direction::kForward ? Reason::kEnd : Reason::kStart; }

// A step that cannot be read has none.
uint64_t MomentsIn(Trace& trace, int64_t step) {
  if (step == kInitialStep) return 1;
  const Result<std::shared_ptr<const Step>> loaded = trace.Load(step);
  return loaded.ok() ? (*loaded)->layout->ops().size() + 1 : 0;
}

}  // namespace

std::string_view Name(Reason reason) {
  constexpr std::array<std::string_view, 5> kNames = {"arrived", "breakpoint", "start", "end", "interrupted"};
  return kNames.at(static_cast<size_t>(reason));
}

// What a move could not look at, in a few sentences however long it was.
class Navigator::Omissions {
 public:
  void Add(std::string sentence) {
    if (losses_++ < kMostLosses) sentences_.push_back(std::move(sentence));
  }
  void Add(const Hit& hit) {
    auto& [count, sentence] = undecided_[hit.watchpoint];
    if (count++ > 0) return;
    sentence = DescribeUndecided(hit);
  }
  void AddLosses(const Scan& scan) {
    for (const std::string& loss : scan.losses) Add(fmt::format("step {}: {}", scan.step, loss));
  }
  void Add(StepRange hole) { holes_.push_back(hole); }
  Stop AttachedTo(Stop stop) {
    std::vector<std::string>& all = stop.not_recorded = sentences_;
    if (losses_ > kMostLosses) all.push_back(fmt::format("and {} more like these", losses_ - kMostLosses));
    std::ranges::sort(holes_, {}, &StepRange::first);
    if (!holes_.empty()) all.push_back("steps on the way that the trace lacks: " + FormatRanges(holes_));
    for (const auto& [id, entry] : undecided_)
      all.push_back(entry.second + (entry.first > 1 ? fmt::format(" (and {} more)", entry.first - 1) : ""));
    return stop;
  }

 private:
  static constexpr uint64_t kMostLosses = 5;
  uint64_t losses_ = 0;
  std::vector<std::string> sentences_;
  std::vector<StepRange> holes_;
  std::map<int, std::pair<uint64_t, std::string>> undecided_;  // By watchpoint: a count, and the first.
};

Navigator::Navigator(Trace& trace, Proceed proceed)
    : trace_(trace),
      proceed_(std::move(proceed)),
      timeline_(trace, PreviousValues::kAllTensors),
      scout_(trace, PreviousValues::kAllTensors) {}

Result<int> Navigator::BreakAtOp(std::string_view pattern) {
  STEPTAPE_ASSIGN(const Selector selector, Selector::Parse(pattern));
  const auto is_among = [&](std::span<const Entry> (Layout::*entries)() const) {
    return trace_.FindStep([&](const Step& step) {
      return std::ranges::any_of((*step.layout.*entries)(),
                                 [&](const Entry& entry) { return StandsOn(selector, *step.layout, entry); });
    });
  };
  if (is_among(&Layout::ops)) return Add({std::string(pattern), selector});
  if (is_among(&Layout::held)) return Invalid("'{}' is no op, so it never runs. Watch it with a rule", pattern);
  return MakeError(ErrorCode::kNotFound, "no op in '{}' has the name, type or source line '{}'.{}", trace_.path(),
                   pattern, SuggestPattern(pattern, trace_.Names()));
}

Result<int> Navigator::BreakAtStep(std::string_view steps) {
  STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(steps));
  if (Trim(steps) == "initial") return Invalid("the start needs no breakpoint: every move backwards ends there");
  if (std::ranges::none_of(trace_.steps(), [&](int64_t step) { return wanted.Contains(step); }))
    return trace_.Select(wanted).error();
  return Add({fmt::format("step {}", steps), wanted});
}

Result<int> Navigator::Watch(std::string_view rule) {
  STEPTAPE_ASSIGN(const Rule parsed, ParseRule(rule));
  if (!trace_.Has(parsed.selector)) return trace_.UnknownName(parsed.selector.text());
  start_is_news_ = start_is_news_ || parsed.evaluator.condition() == Condition::kInitialization;
  return Add({parsed.text, parsed});
}

int Navigator::Add(Breakpoint breakpoint) {
  breakpoints_.emplace(next_id_, std::move(breakpoint));
  Rearm();
  return next_id_++;
}

Status Navigator::CheckKnown(int id) const {
  if (breakpoints_.contains(id)) return {};
  return MakeError(ErrorCode::kNotFound, "there is no breakpoint or watchpoint {}", id);
}

Status Navigator::Delete(int id) {
  STEPTAPE_TRY(CheckKnown(id));
  breakpoints_.erase(id);
  Rearm();
  return {};
}

Status Navigator::Enable(int id, bool enabled) {
  STEPTAPE_TRY(CheckKnown(id));
  breakpoints_.at(id).enabled = enabled;
  Rearm();
  return {};
}

void Navigator::Rearm() {
  scan_ = {};
  losses_told_ = kNoStep;
  matched_layout_ = nullptr;
  scout_.watchpoints().RemoveAll();
  for (const auto& [id, breakpoint] : breakpoints_) {
    const Rule* rule = std::get_if<Rule>(&breakpoint.what);
    if (rule != nullptr && breakpoint.enabled) scout_.watchpoints().Set(id, WatchpointOf(*rule));
  }
}

bool Navigator::CouldStopIn(StepRange range) const {
  return std::ranges::any_of(breakpoints_, [range](const auto& entry) {
    const StepSet* steps = std::get_if<StepSet>(&entry.second.what);
    return entry.second.enabled && (steps == nullptr || steps->ContainsAnyOf(range.first, range.last));
  });
}

void Navigator::FindOps(const Step& step, Scan& scan) {
  if (std::exchange(matched_layout_, step.layout) != step.layout) {
    matched_ops_.clear();
    for (const auto& [id, breakpoint] : breakpoints_) {
      const Selector* pattern = std::get_if<Selector>(&breakpoint.what);
      if (pattern == nullptr || !breakpoint.enabled) continue;
      for (const Entry& op : step.layout->ops()) {
        if (StandsOn(*pattern, *step.layout, op)) matched_ops_.emplace_back(op.position + 1, id);
      }
    }
  }
  for (const auto& [ops, id] : matched_ops_) scan.stops[ops].breakpoints.push_back(id);
}

Result<const Navigator::Scan*> Navigator::ScanOf(int64_t step) {
  if (scan_.step == step) return &scan_;
  STEPTAPE_ASSIGN(std::vector<Hit> hits, scout_.RunUpTo({step}));
  Scan scan;
  scan.step = step;
  for (Hit& hit : hits) {
    (hit.verdict.error_code == kErrorNotRecorded ? scan.undecided : scan.stops[MomentOf(hit).ops].hits)
        .push_back(std::move(hit));
  }
  if (step != kInitialStep) {
    const Step& scanned = *scout_.step();
    FindOps(scanned, scan);
    scan.losses = LossesOf(scanned);
    for (const auto& [id, breakpoint] : breakpoints_) {
      if (!breakpoint.enabled) continue;
      const StepSet* steps = std::get_if<StepSet>(&breakpoint.what);
      if (steps != nullptr && steps->Contains(step)) scan.stops[Moment::kEnded].breakpoints.push_back(id);
      const Rule* rule = std::get_if<Rule>(&breakpoint.what);
      if (rule == nullptr || rule->evaluator.condition() != Condition::kOverflow) continue;
      for (const std::string& op : OverflowsWithoutTensor(scanned))
        scan.losses.push_back(op + " overflowed, and has no tensor to stop at");
    }
  }
  scan_ = std::move(scan);
  return &scan_;
}

void Navigator::TellLosses(const Scan& scan, Omissions& omissions) {
  if (std::exchange(losses_told_, scan.step) != scan.step) omissions.AddLosses(scan);
}

std::optional<Moment> Navigator::FirstStopIn(int64_t step, Direction direction, Moment limit, Omissions& omissions) {
  if (!NeedsReading(step)) return std::nullopt;
  const Result<const Scan*> scan = ScanOf(step);
  if (!scan.ok()) {
    omissions.Add(scan.error().message);
    return std::nullopt;
  }
  const Moment from = timeline_.now();
  const bool forward = direction == Direction::kForward;
  const auto is_passed = [&](Moment moment) {
    return forward ? (from < moment || (start_is_news_ && step == kInitialStep)) && moment <= limit
                   : limit <= moment && moment < from;
  };
  std::optional<Moment> stop;
  for (const auto& [ops, found] : (*scan)->stops) {
    if (is_passed({step, ops})) stop = limit = {step, ops};  // Each one that is nearer moves the limit in.
  }
  for (const Hit& hit : (*scan)->undecided) {
    if (is_passed(MomentOf(hit))) omissions.Add(hit);
  }
  TellLosses(**scan, omissions);
  return stop;
}

Stop Navigator::Move(Direction direction, Moment limit, Reason at_limit, Omissions& omissions) {
  const ptrdiff_t first = IndexOf(trace_, timeline_.now().step), last = IndexOf(trace_, limit.step);
  const ptrdiff_t stride = direction == Direction::kForward ? 1 : -1;
  Reason reason = at_limit;
  ptrdiff_t index = first;
  for (;; index += stride) {
    if (const std::optional<Moment> stop = FirstStopIn(StepAt(trace_, index), direction, limit, omissions)) {
      limit = *stop;
      reason = Reason::kBreakpoint;
      break;
    }
    if (index == last) break;
    // Backwards, the end of the next step has not been looked at yet, and the first op of this one has.
    if (index != first && proceed_ && !proceed_(std::abs(index - first), std::abs(last - first))) {
      limit = {StepAt(trace_, index), direction == Direction::kForward ? Moment::kEnded : 1};
      reason = Reason::kInterrupted;
      break;
    }
    if (const auto hole = HoleAfter(trace_, std::min(index, index + stride)); hole && CouldStopIn(*hole))
      omissions.Add(*hole);
  }
  // If that step is damaged, the nearest one on the way that is not stands in for it.
  Result<Stop> stop = Arrive(limit, omissions);
  if (!stop.ok() && !NeedsReading(limit.step)) omissions.Add(stop.error().message);
  while (!stop.ok() && index != first) {
    index -= stride;
    const bool stays = index == first && direction == Direction::kBackward;
    stop = Arrive(stays ? timeline_.now() : Moment{StepAt(trace_, index)}, omissions);
  }
  Stop result = stop.ok() ? *std::move(stop) : Stop();
  result.reason = reason;
  return result;
}

Stop Navigator::MoveByOps(Direction direction, uint64_t count) {
  const Moment from = timeline_.now();
  const bool forward = direction == Direction::kForward;
  ptrdiff_t index = IndexOf(trace_, from.step);
  uint64_t moments = MomentsIn(trace_, from.step);
  uint64_t place = std::min<uint64_t>(from.ops, moments);  // From 1.
  for (uint64_t counted = 0; forward ? count > moments - place : count >= place; ++counted) {
    if (counted > 1 && proceed_ && !proceed_(counted, trace_.steps().size())) return {Reason::kInterrupted};
    count -= forward ? moments - place : place;
    index += forward ? 1 : -1;
    if (index < -1 || index == std::ssize(trace_.steps())) return Continue(direction);
    moments = MomentsIn(trace_, StepAt(trace_, index));
    place = forward ? 0 : moments;
  }
  place = forward ? place + count : place - count;
  Omissions omissions;
  const Moment limit = {StepAt(trace_, index), place == moments ? Moment::kEnded : static_cast<uint32_t>(place)};
  return omissions.AttachedTo(Move(direction, limit, Reason::kArrived, omissions));
}

Stop Navigator::MoveBySteps(Direction direction, uint64_t count) {
  const Moment from = timeline_.now();
  const ptrdiff_t stride = direction == Direction::kForward ? 1 : -1, size = std::ssize(trace_.steps());
  const bool finishes_this_one = direction == Direction::kForward && from.ops != Moment::kEnded;
  ptrdiff_t index = IndexOf(trace_, from.step) - (finishes_this_one ? 1 : 0) +
                    stride * static_cast<ptrdiff_t>(std::min<uint64_t>(count, size + 1));
  Omissions omissions;
  for (; index >= 0 && index < size; index += stride) {
    const Result<std::shared_ptr<const Step>> step = trace_.Load(StepAt(trace_, index));
    if (step.ok()) break;
    if (!NeedsReading(StepAt(trace_, index))) omissions.Add(step.error().message);
  }
  if (index < -1 || index >= size) return Continue(direction);
  const Moment limit = count == 0 ? from : Moment{StepAt(trace_, index)};
  return omissions.AttachedTo(Move(direction, limit, Reason::kArrived, omissions));
}

Stop Navigator::Continue(Direction direction, uint64_t count) {
  Omissions omissions;
  const Moment last = count == 0 ? timeline_.now() : LastMoment(trace_, direction);
  Stop stop = Move(direction, last, count == 0 ? Reason::kArrived : ReasonAtLast(direction), omissions);
  for (uint64_t stops = 1; stops < count && stop.reason == Reason::kBreakpoint; ++stops) {
    if (proceed_ && !proceed_(IndexOf(trace_, timeline_.now().step) + 1, trace_.steps().size())) {
      stop.reason = Reason::kInterrupted;
    } else {
      stop = Move(direction, last, ReasonAtLast(direction), omissions);
    }
  }
  return omissions.AttachedTo(std::move(stop));
}

Result<Stop> Navigator::Arrive(Moment moment, Omissions& omissions) {
  STEPTAPE_ASSIGN(const Scan* scan, ScanOf(moment.step));
  if (moment.step != kInitialStep && moment.ops > scout_.step()->layout->ops().size()) moment.ops = Moment::kEnded;
  STEPTAPE_TRY(timeline_.Seek(moment));
  start_is_news_ = false;
  TellLosses(*scan, omissions);
  const auto found = scan->stops.find(moment.ops);
  return found != scan->stops.end() ? found->second : Stop();
}

Result<Stop> Navigator::GoTo(Moment moment) {
  Omissions omissions;
  losses_told_ = kNoStep;
  STEPTAPE_ASSIGN(Stop stop, Arrive(moment, omissions));
  for (const Hit& hit : scan_.undecided) {
    if (MomentOf(hit) == timeline_.now()) omissions.Add(hit);
  }
  return omissions.AttachedTo(std::move(stop));
}

Stop Navigator::StepSoFar() {
  const Moment now = timeline_.now();
  const Result<const Scan*> scan = ScanOf(now.step);
  if (!scan.ok()) return {.not_recorded = {scan.error().message}};
  Stop found;
  for (const auto& [ops, stop] : (*scan)->stops) {
    if (ops <= now.ops) found.hits.insert(found.hits.end(), stop.hits.begin(), stop.hits.end());
  }
  Omissions omissions;
  omissions.AddLosses(**scan);
  for (const Hit& hit : (*scan)->undecided) {
    if (MomentOf(hit) <= now) omissions.Add(hit);
  }
  return omissions.AttachedTo(std::move(found));
}

}  // namespace steptape
