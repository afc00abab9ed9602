#include <cmath>

#include "replayer/trace/snapshot.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::ElementsAreArray;
using ::testing::HasSubstr;

class TriggersTest : public TraceTest {
 protected:
  Recorder Begin(RecorderOptions options) {
    options.log = [this](std::string_view message) { logged_.emplace_back(message); };
    if (!options.on_trigger) options.on_trigger = [this](const Trigger& trigger) { fired_.push_back(trigger.step); };
    return Record(options);
  }
  bool HasValues(std::string_view name, int64_t step) {
    const auto loaded = Must(Open().Load(step));
    const Result<Tensor> tensor = FindTensor(*loaded, name);
    return tensor.ok() && tensor->has_values();
  }
  void ExpectWeightsOf(int64_t step, std::string_view name, int64_t in_step) {
    Trace trace = Open();
    EXPECT_THAT(ValuesOf(trace, name, in_step), ElementsAreArray(run_.Weights(step)));
  }

  Workload run_ = {.bad_steps = {5}};
  std::vector<std::string> logged_;
  std::vector<int64_t> fired_;
};

TEST_F(TriggersTest, KeepsTheOffenderAndTheParametersBeforeTheUpdate) {
  Recorder recorder = Begin({.trigger = {"nan"}});
  run_.RecordSteps(recorder, 8);
  ASSERT_TRUE(recorder.Close().ok());
  EXPECT_THAT(fired_, ElementsAre(5));
  EXPECT_THAT(logged_, ElementsAre(AllOf(HasSubstr("'nan' fired in step 5, in act (Linear at train.cc:7)"),
                                         HasSubstr("steptape check " + path_ + " --attempt 0 --watch nan --steps 5"))));
  EXPECT_TRUE(HasValues("act", 5));
  EXPECT_FALSE(HasValues("act", 4));
  ExpectWeightsOf(4, "w.before", 5);
  ExpectWeightsOf(4, "w", 4);
  EXPECT_FALSE(HasValues("w", 3));
  EXPECT_THAT(HitsOf(CheckRules({"max_gt(param=1) on w*"}, {.steps = Must(StepSet::Parse("5"))})), ElementsAre("5 w"));
  const Pin pin = Open().pins().at(0);
  EXPECT_EQ(std::tie(pin.step, pin.reason, pin.tensor), std::tuple(5, "nan", "act"));
}

TEST_F(TriggersTest, AsksForTheParametersThatItHasNoCopyOf) {
  Recorder recorder = Begin({.shadow_bytes = 0, .trigger = {"nan"}});
  for (int i = 0; i < 8; ++i) {
    const auto step = recorder.BeginStep();
    recorder.Op({.name = "act", .outputs = {Floats(run_.Activations(i))}});
    EXPECT_EQ(recorder.WantsParametersBefore(), i == 5);
    recorder.ParameterBefore("w", Floats(run_.Weights(i - 1)));
    recorder.Parameter("w", Floats(run_.Weights(i)));
  }
  ASSERT_TRUE(recorder.Close().ok());
  ExpectWeightsOf(4, "w", 4);
  EXPECT_FALSE(HasValues("w.before", 6));
}

TEST_F(TriggersTest, AParameterThatChangedBetweenStepsIsNotPassedOffAsTheEarlierOne) {
  Recorder recorder = Begin({.shadow_bytes = 0});
  run_.RecordSteps(recorder, 2);
  {
    const auto step = recorder.BeginStep();
    recorder.Trigger("manual");
    recorder.ParameterBefore("w", Floats(run_.Weights(99)));
  }
  ASSERT_TRUE(recorder.Close().ok());
  ExpectWeightsOf(99, "w.before", 2);
  EXPECT_FALSE(HasValues("w", 1));
}

TEST_F(TriggersTest, ARuleThatKeepsHittingFiresEverMoreRarely) {
  Recorder recorder = Begin({.trigger = {"max_gt(param=0) on act"}, .trigger_cooldown = 10});
  run_.RecordSteps(recorder, 200);
  std::ignore = recorder.Close();
  ASSERT_GE(fired_.size(), 4);
  EXPECT_LE(fired_.size(), 5);
  for (size_t i = 2; i < fired_.size(); ++i) EXPECT_GT(fired_[i] - fired_[i - 1], fired_[i - 1] - fired_[i - 2]);
  EXPECT_EQ(recorder.stats().triggers, fired_.size());
  EXPECT_EQ(logged_.size(), fired_.size());
}

TEST_F(TriggersTest, FiresOnLateScalarsOverflowReportsAndSuppliedSummaries) {
  std::vector<std::string> tensors;
  Recorder recorder = Begin({.trigger = {"nan", "overflow", "inf"},
                             .on_trigger = [&](const Trigger& trigger) { tensors.push_back(trigger.tensor); }});
  auto first = recorder.BeginStep();
  recorder.Overflow(0, 7);
  recorder.Op({.name = "early", .outputs = {Floats{1}}, .stream = 0, .task = 7});
  Receipt receipt;
  recorder.Op({.name = "on device",
               .outputs = {{.dtype = DType::kFloat32, .shape = {1}, .deferred = true}},
               .receipts = {&receipt, 1}});
  auto second = recorder.BeginStep();
  recorder.Supply(receipt, Summary{.count = 1, .positive_inf = 1});
  first.End();
  second.End();
  recorder.Log("loss", NAN);
  ASSERT_TRUE(recorder.Close().ok());
  EXPECT_THAT(tensors, ElementsAre("early", "on device", "loss"));
  EXPECT_EQ(Open().pins().at(1).step, 0);
}

TEST_F(TriggersTest, ACallbackMayUseTheRecorderOrThrow) {
  Recorder recorder;
  recorder = Begin({.trigger = {"nan"}, .on_trigger = [&](const Trigger&) {
                      recorder.Log("seen", 1);
                      recorder.Flush();
                      throw std::runtime_error("oops");
                    }});
  run_.RecordSteps(recorder, 8);
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("oops"));
  EXPECT_THAT(HitsOf(CheckRules({"max_gt(param=0) on seen"})), ElementsAre("5 seen"));
}

TEST_F(TriggersTest, WhateverTheCallbackThrowsCostsNoRecord) {
  struct Stop {};
  Recorder recorder = Record({.trigger = {"max_gt(param=0)"},
                              .on_trigger = [](const Trigger&) { throw Stop(); },
                              .log = [](std::string_view) {}});
  const auto step = recorder.BeginStep();
  recorder.Op({.name = "f", .outputs = {Floats{1}}});
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("on_trigger threw"));
  EXPECT_EQ(Must(Open().Load(0))->events.size(), 1);  // The trigger's, and no loss.
}

TEST_F(TriggersTest, AnExceptionThatLeavesTheRecorderFires) {
  const auto train = [this] {
    Recorder recorder = Begin({});
    run_.RecordSteps(recorder, 3);
    const auto step = recorder.BeginStep();
    throw std::runtime_error("out of memory");
  };
  EXPECT_THROW(train(), std::runtime_error);
  EXPECT_EQ(Open().pins().at(0).step, 3);
  EXPECT_THAT(fired_, ElementsAre());
}

TEST_F(TriggersTest, ASnapshotKeepsTheNextStepsParameters) {
  Recorder recorder = Begin({});
  run_.RecordSteps(recorder, 3);
  recorder.Flush();
  EXPECT_EQ(Must(RequestSnapshot(path_, {}, std::chrono::seconds(60))).at(0).step, 2);
  recorder.Flush();
  run_.RecordSteps(recorder, 2);
  ASSERT_TRUE(recorder.Close().ok());
  ExpectWeightsOf(3, "w", 3);
  EXPECT_FALSE(HasValues("w", 4));
}

}  // namespace
}  // namespace steptape::testing
