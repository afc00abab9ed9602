#include "replayer/timeline/navigator.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <set>
#include <utility>

#include "replayer/timeline/visible.h"
#include "tests/support/property.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::HasSubstr;
using Reason = Stop::Reason;

// One place in the run, as the numbers that were recorded say it should look.
struct Expected {
  Moment moment;
  std::string op;
  double weight = 0;
  std::map<int, std::string> found = {};  // By id: what a rule hits, or "" for a breakpoint.
};

enum Id { kNan = 1, kLarge, kJump, kZeroAtFirst, kOnOp, kOnStep };

std::vector<std::string> Said(std::span<const Hit> hits) {
  std::vector<std::string> said;
  for (const Hit& hit : hits) {
    if (hit.verdict.error_code != kErrorNotRecorded)
      said.push_back(fmt::format("{} {}", hit.watchpoint, hit.tensor.name()));
  }
  return said;
}

// Steps of different lengths, one of them without ops, with repeated ops, and numbered with holes.
class NavigatorTest : public TraceTest {
 protected:
  void SetUp() override {
    Recorder recorder = Record({.keep = {"*"}});
    float weight = 0;
    recorder.Parameter("w", Floats{weight});
    places_.push_back({{}, "", weight, {{kZeroAtFirst, "w"}}});
    for (const int64_t number : {0, 1, 2, 3, 4, 5, 9, 10, 11, 12}) {
      const auto step = recorder.BeginStep({.number = number});
      for (uint32_t i = 0; i < (number * 3 + 2) % 7; ++i) RecordOp(recorder, {number, i + 1}, weight);
      Expected end = {{number}, ""};
      const bool jumps = number % 4 == 0;
      end.weight = weight += jumps ? 1 + weight : 0.0625F;
      recorder.Parameter("w", Floats{weight});
      if (jumps) end.found[kJump] = "w";
      if (weight > 8) end.found[kLarge] = "w";
      if (number == 3 || number == 10) end.found[kOnStep] = "";
      places_.push_back(end);
    }
    ASSERT_TRUE(recorder.Close().ok());
    trace_.emplace(Open());
  }

  void RecordOp(Recorder& recorder, Moment moment, float weight) {
    Expected place = {moment, std::string(1, "abacdb"[moment.ops - 1]), weight};
    const int64_t number = (moment.step * 5 + int64_t{moment.ops} * 3) % 11;
    const float value = number == 0 ? std::numeric_limits<float>::quiet_NaN() : static_cast<float>(number);
    recorder.Op({.name = place.op, .outputs = {Floats{value}}});
    if (number == 0) place.found[kNan] = place.op;
    if (number > 8 || number == 0) place.found[kLarge] = place.op;  // A NaN is reported, with an error code.
    if (place.op == "c") place.found[kOnOp] = "";
    places_.push_back(place);
  }

  static constexpr std::array kRules = {"nan", "max_gt(param=8)",
                                        "tensor_change_too_large(abs_mean_update_ratio_gt=0.5) on w",
                                        "tensor_initialization(zero_percentage_ge=100)"};

  Navigator Armed() {
    Navigator navigator(*trace_);
    for (const char* rule : kRules) Must(navigator.Watch(rule));
    Must(navigator.BreakAtOp("c"));
    Must(navigator.BreakAtStep("3|10"));
    return navigator;
  }

  std::vector<Expected> places_;
  std::optional<Trace> trace_;
};

// What a navigator should do, on a plain list of places.
struct Model {
  std::span<const Expected> places;
  std::set<int> enabled = {kNan, kLarge, kJump, kZeroAtFirst, kOnOp, kOnStep};
  ptrdiff_t at = 0;
  bool has_moved = false;

  std::vector<std::string> FoundAt(ptrdiff_t index, bool by_rules) const {
    std::vector<std::string> said;
    for (const auto& [id, tensor] : places[index].found) {
      if (enabled.contains(id) && (id < kOnOp) == by_rules) said.push_back(fmt::format("{} {}", id, tensor));
    }
    return said;
  }

  std::vector<std::string> HitsInStep() const {
    std::vector<std::string> said;
    for (ptrdiff_t i = 0; i <= at; ++i) {
      if (places[i].moment.step == places[at].moment.step) std::ranges::copy(FoundAt(i, true), back_inserter(said));
    }
    return said;
  }

  Reason Move(ptrdiff_t stride, int64_t count, bool by_steps) {
    if (!std::exchange(has_moved, true) && stride > 0 && enabled.contains(kZeroAtFirst)) return Reason::kBreakpoint;
    while (count > 0) {
      if (at + stride < 0 || at + stride == std::ssize(places)) return stride > 0 ? Reason::kEnd : Reason::kStart;
      at += stride;
      if (!FoundAt(at, true).empty() || !FoundAt(at, false).empty()) return Reason::kBreakpoint;
      if (!by_steps || places[at].op.empty()) --count;
    }
    return Reason::kArrived;
  }
};

// Gives both the same command, and nothing if that was no move.
std::optional<Stop> AnyCommand(Navigator& navigator, Model& model) {
  const int64_t kind = Between(0, 4), count = Between(1, *rc::gen::element(2, 15));
  const ptrdiff_t stride = *rc::gen::element(1, -1);
  const Direction direction = stride > 0 ? Direction::kForward : Direction::kBackward;
  if (kind == 0) {
    const auto id = static_cast<int>(Between(kNan, kOnStep));
    const bool enable = model.enabled.erase(id) == 0;
    if (enable) model.enabled.insert(id);
    RC_ASSERT(navigator.Enable(id, enable).ok());
    return std::nullopt;
  }
  if (kind == 1) {
    model.has_moved = true;
    model.at = Between(0, std::ssize(model.places) - 1);
    return Must(navigator.GoTo(model.places[model.at].moment));
  }
  Stop stop = kind == 2   ? navigator.MoveByOps(direction, count)
              : kind == 3 ? navigator.MoveBySteps(direction, count)
                          : navigator.Continue(direction);
  RC_ASSERT(Name(stop.reason) == Name(model.Move(stride, kind == 4 ? 1000 : count, kind == 3)));
  return stop;
}

TEST_F(NavigatorTest, RunningStraightFindsWhatWasPlanted) {
  Timeline timeline(*trace_, PreviousValues::kAllTensors);
  for (int id = kNan; id < kOnOp; ++id)
    timeline.watchpoints().Set(id, WatchpointOf(Must(ParseRule(kRules.at(id - 1)))));
  const Model model = {places_};
  EXPECT_EQ(Said(timeline.Recheck()), model.FoundAt(0, true));
  for (ptrdiff_t i = 1; i < std::ssize(places_); ++i) {
    EXPECT_EQ(Said(Must(timeline.RunOp())), model.FoundAt(i, true)) << i;
    EXPECT_EQ(timeline.now(), places_[i].moment);
  }
  EXPECT_TRUE(timeline.at_end());
}

TEST_F(NavigatorTest, AnyWalkLeavesTheStateAndHitsOfRunningStraightThere) {
  ForAll(300, [&] {
    Navigator navigator = Armed();
    Model model = {places_};
    for (int64_t commands = Between(1, 40); commands > 0; --commands) {
      const std::optional<Stop> stop = AnyCommand(navigator, model);
      const Timeline& timeline = navigator.timeline();
      const Expected& place = places_[model.at];
      RC_ASSERT(timeline.now().step == place.moment.step && timeline.now().ops == place.moment.ops);
      RC_ASSERT((timeline.current_op() != nullptr ? timeline.current_op()->node->name : "") == place.op);
      const Result<OwnedTensor> weight = CurrentValue(*trace_, timeline, {"w"});
      const bool follows_the_hole = place.moment.step == 9 && !place.op.empty();
      RC_ASSERT(weight.ok() != follows_the_hole);
      if (weight.ok()) RC_ASSERT(weight->tensor.summary()->max == place.weight);
      RC_ASSERT(Said(navigator.StepSoFar().hits) == model.HitsInStep());
      if (!stop) continue;
      RC_ASSERT(Said(stop->hits) == model.FoundAt(model.at, true));
      RC_ASSERT(stop->breakpoints.size() == model.FoundAt(model.at, false).size());
    }
  });
}

TEST_F(NavigatorTest, AnInterruptedMoveGoesOnWithoutMissingAStop) {
  for (const Direction direction : {Direction::kForward, Direction::kBackward}) {
    Navigator navigator(*trace_, [](uint64_t, uint64_t) { return false; });
    Must(navigator.Watch("nan"));
    if (direction == Direction::kBackward) Must(navigator.GoTo({12}));
    std::vector<Moment> stops, planted;
    int interruptions = 0;
    for (Reason reason = Reason::kArrived; reason != Reason::kEnd && reason != Reason::kStart;) {
      reason = navigator.Continue(direction).reason;
      if (reason == Reason::kBreakpoint) stops.push_back(navigator.timeline().now());
      if (reason == Reason::kInterrupted) ++interruptions;
    }
    for (const Expected& place : places_) {
      if (place.found.contains(kNan)) planted.push_back(place.moment);
    }
    std::ranges::sort(stops);
    EXPECT_EQ(stops, planted);
    EXPECT_GT(interruptions, 0);
  }
}

TEST_F(NavigatorTest, MovesWithLargeCountsCanBeInterrupted) {
  Navigator navigator(*trace_, [](uint64_t, uint64_t) { return false; });
  EXPECT_EQ(navigator.MoveByOps(Direction::kForward, 30).reason, Reason::kInterrupted);
  Must(navigator.BreakAtStep("0-"));
  EXPECT_EQ(navigator.Continue(Direction::kForward, 8).reason, Reason::kInterrupted);
  EXPECT_EQ(navigator.timeline().now(), Moment{0});
}

TEST_F(NavigatorTest, AMoveNamesTheMissingStepsThatMightHaveStoppedIt) {
  Navigator navigator(*trace_);
  Must(navigator.BreakAtStep("12"));
  EXPECT_THAT(navigator.Continue(Direction::kForward).not_recorded, ::testing::IsEmpty());
  Must(navigator.BreakAtStep("2|7"));
  EXPECT_THAT(navigator.Continue(Direction::kBackward).not_recorded, ::testing::ElementsAre(HasSubstr("lacks: 6-8")));
}

TEST_F(NavigatorTest, RefusesWhatCouldNeverStopIt) {
  Navigator navigator(*trace_);
  EXPECT_THAT(MessageOf(navigator.BreakAtOp("w")), HasSubstr("is no op"));
  EXPECT_THAT(MessageOf(navigator.BreakAtOp("z")), HasSubstr("no op in"));
  EXPECT_FALSE(navigator.BreakAtStep("6-8").ok());
  EXPECT_FALSE(navigator.Watch("nan on z").ok());
  EXPECT_TRUE(navigator.breakpoints().empty());
}

}  // namespace
}  // namespace steptape::testing
