#include "replayer/timeline/timeline.h"

#include <fmt/core.h>

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::IsEmpty;

// Steps 0 to 2 run a, b (two outputs) and c. The parameter w is 10 at first, and gains 1 in each step.
class TimelineTest : public TraceTest {
 protected:
  void SetUp() override {
    {
      Recorder recorder = Record();
      recorder.Parameter("w", Floats{10});
      for (const float w : {11.0F, 12.0F, 13.0F}) {
        const auto step = recorder.BeginStep();
        recorder.Parameter("w", Floats{w});
        recorder.Op({.name = "a", .outputs = {Floats{1}}});
        recorder.Op({.name = "b", .outputs = {Floats{2}, Floats{3}}});
        recorder.Op({.name = "c", .outputs = {Floats{4}}});
      }
    }
    trace_.emplace(Open());
    timeline_.emplace(*trace_, PreviousValues::kHeldTensors);
  }

  void Watch(int id, const std::string& text) { timeline_->watchpoints().Set(id, WatchpointOf(Must(ParseRule(text)))); }

  // Each as "id tensor=actual value" or "id tensor!error code".
  static std::vector<std::string> Said(const std::vector<Hit>& hits) {
    std::vector<std::string> said;
    for (const Hit& hit : hits) {
      const uint32_t code = hit.verdict.error_code;
      said.push_back(
          code == 0 ? fmt::format("{} {}={}", hit.watchpoint, hit.tensor.name(), hit.verdict.parameters[0].actual_value)
                    : fmt::format("{} {}!{}", hit.watchpoint, hit.tensor.name(), code));
    }
    return said;
  }
  std::vector<std::string> RunOp() { return Said(Must(timeline_->RunOp())); }
  std::vector<std::string> RunStep() { return Said(Must(timeline_->RunStep())); }
  std::vector<std::string> Recheck() { return Said(timeline_->Recheck()); }

  std::optional<Trace> trace_;
  std::optional<Timeline> timeline_;
};

TEST_F(TimelineTest, InitializationIsCheckedAtTheStartAloneAndAloneAtTheStart) {
  Watch(1, "tensor_initialization(max_gt=0)");
  Watch(2, "max_gt(param=0) on w");
  EXPECT_THAT(Recheck(), ElementsAre("1 w=10"));
  EXPECT_THAT(RunStep(), ElementsAre("2 w=11"));
  EXPECT_THAT(Recheck(), ElementsAre("2 w=11"));
}

TEST_F(TimelineTest, HitsComeInExecutionOrderThenBySlotThenById) {
  Watch(9, "max_gt(param=1)");
  Watch(3, "max_gt(param=2)");
  EXPECT_THAT(RunStep(), ElementsAre("9 b:0=2", "3 b:1=3", "9 b:1=3", "3 c=4", "9 c=4", "3 w=11", "9 w=11"));
}

TEST_F(TimelineTest, EachPairIsEvaluatedOnceAStep) {
  Watch(1, "max_gt(param=1)");
  EXPECT_THAT(RunOp(), IsEmpty());
  EXPECT_THAT(RunOp(), ElementsAre("1 b:0=2", "1 b:1=3"));
  EXPECT_EQ(timeline_->current_op()->node->name, "b");
  Watch(1, "max_gt(param=0) on [abc]");  // It has been evaluated on a and b, under its old definition.
  Watch(2, "max_gt(param=0) on a");      // It missed a, and catches up when the step ends.
  EXPECT_THAT(RunStep(), ElementsAre("1 c=4", "2 a=1"));
  EXPECT_THAT(RunOp(), ElementsAre("1 a=1", "2 a=1"));
}

TEST_F(TimelineTest, ARecheckSeesOnlyThePastAndLeavesNoMark) {
  RunStep();
  RunOp();
  Watch(1, "max_gt(param=0)");
  EXPECT_THAT(Recheck(), ElementsAre("1 a=1", "1 w=11"));
  EXPECT_THAT(Recheck(), ElementsAre("1 a=1", "1 w=11"));
  EXPECT_THAT(RunStep(), ElementsAre("1 b:0=2", "1 b:1=3", "1 c=4", "1 a=1", "1 w=12"));
}

TEST_F(TimelineTest, ChangeIsCheckedWhenTheStepEndsAndOnlyHeldTensorsHaveAPast) {
  Watch(1, "tensor_change_too_large(abs_mean_update_ratio_gt=0, epsilon=0) on [aw]");
  for (int op = 0; op < 3; ++op) EXPECT_THAT(RunOp(), IsEmpty());
  EXPECT_THAT(RunOp(), ElementsAre("1 a!4", "1 w=0.1"));
  EXPECT_EQ(timeline_->current_op(), nullptr);
}

TEST_F(TimelineTest, SeekingEqualsRunning) {
  Watch(1, "tensor_change_too_small(abs_mean_update_ratio_lt=1)");
  RunStep();
  const std::vector<std::string> at_end_of_1 = RunStep(), at_end_of_2 = RunStep();
  EXPECT_TRUE(timeline_->at_end());
  ASSERT_TRUE(timeline_->SeekBefore(2).ok());
  EXPECT_EQ(Recheck(), at_end_of_1);
  EXPECT_EQ(RunStep(), at_end_of_2);
  EXPECT_EQ(timeline_->SeekBefore(3).error().code, ErrorCode::kNotRecorded);
}

TEST_F(TimelineTest, AStepThatTheTraceLacksIsNotRecordedAndOtherPlacesAreMistakes) {
  EXPECT_EQ(Must(ParseMoment(*trace_, "1 b")), (Moment{1, 2}));
  EXPECT_EQ(ParseMoment(*trace_, "9").error().code, ErrorCode::kNotRecorded);
  EXPECT_EQ(ParseMoment(*trace_, "1 z").error().code, ErrorCode::kNotFound);
  for (const char* place : {"1 4", "soon"})
    EXPECT_EQ(ParseMoment(*trace_, place).error().code, ErrorCode::kInvalidArgument) << place;
}

}  // namespace
}  // namespace steptape::testing
