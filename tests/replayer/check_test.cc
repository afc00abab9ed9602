#include <fmt/core.h>

#include <cmath>
#include <filesystem>
#include <random>
#include <set>

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using CheckTest = TraceTest;

TEST_F(CheckTest, SummariesDecideWhatTheyCanAndTheRestIsNotRecorded) {
  {
    Recorder recorder = Record();
    const auto step = recorder.BeginStep();
    recorder.Op({.name = "relu", .outputs = {Floats{0, 0, 0, 2, 4}}});
    recorder.Parameter("w", Floats{1});
  }
  const CheckReport dead =
      CheckRules({"tensor_range(range_start_inclusive=-1, range_end_inclusive=0, range_percentage_gt=50) on relu"});
  EXPECT_EQ(dead.hits.at(0).verdict.parameters[2].actual_value, 60);
  EXPECT_FALSE(dead.incomplete);

  const CheckReport cut = CheckRules({"tensor_range(range_end_inclusive=3, range_percentage_gt=50) on relu",
                                      "tensor_not_changed", "tensor_initialization(max_gt=0)"});
  EXPECT_THAT(cut.hits, IsEmpty());
  EXPECT_TRUE(cut.incomplete);
  ASSERT_EQ(cut.not_recorded.size(), 3);
  EXPECT_EQ(cut.not_recorded[0].tensor, "w");
  EXPECT_THAT(cut.not_recorded[1].reason, HasSubstr("values were not kept"));
  EXPECT_THAT(cut.not_recorded[2].reason, HasSubstr("before the first step"));
}

// The same run is recorded with less and less. An answer may turn into "not recorded", but never into another answer.
TEST_F(CheckTest, RecordingLessNeverChangesAnAnswer) {
  constexpr int kSteps = 300;
  const auto record = [&](const RecorderOptions& options) {
    std::filesystem::remove_all(path_);
    std::mt19937 random(1);
    Recorder recorder = Record(options);
    std::vector<float> w(4, 1);
    recorder.Parameter("w", Floats(w));
    for (int i = 0; i < kSteps; ++i) {
      const auto step = recorder.BeginStep();
      const float reach = std::array{0.0F, 1e-7F, 1e-3F, 0.3F, 4.0F}[random() % 5];
      for (float& x : w)
        x = random() % 9 == 0 && reach > 1 ? 0 : x + reach * std::uniform_real_distribution<float>(-1, 1)(random);
      if (i % 20 == 0) std::swap(w[0], w[1]);
      recorder.Parameter("w", Floats(w));
    }
  };
  const std::vector<std::string> rules = {
      "tensor_not_changed",
      "tensor_not_changed(rtol=0.01, atol=0)",
      "tensor_change_too_large(abs_mean_update_ratio_gt=0.01)",
      "tensor_change_too_large(abs_mean_update_ratio_gt=2.5)",
      "tensor_change_too_small(abs_mean_update_ratio_lt=1e-4)",
      "tensor_range(range_start_inclusive=0, range_percentage_gt=60)",
      "tensor_range(range_start_inclusive=-3, range_end_inclusive=3, range_percentage_lt=50)"};
  // For each rule and step: 'h' for a hit, 'n' for none, '?' for not recorded.
  const auto answers = [&] {
    std::string all;
    for (const std::string& rule : rules) {
      for (int step = 0; step < kSteps; step += 2) {
        const CheckReport report =
            CheckRules({rule}, {.steps = Must(StepSet::Parse(std::to_string(step))), .trace = {.trust_index_from = 0}});
        all += report.incomplete ? '?' : report.hits.empty() ? 'n' : 'h';
      }
    }
    return all;
  };
  record({.keep = {"*"}, .shadow_bytes = 0});
  const std::string truth = answers();
  EXPECT_EQ(std::set(truth.begin(), truth.end()), (std::set{'h', 'n'}));
  for (const uint64_t shadow_bytes : {1000, 0}) {
    record({.shadow_bytes = shadow_bytes});
    const std::string partial = answers();
    EXPECT_EQ(std::set(partial.begin(), partial.end()), (std::set{'h', 'n', '?'}));
    for (size_t i = 0; i < truth.size(); ++i) ASSERT_TRUE(partial[i] == '?' || partial[i] == truth[i]) << i;
  }
}

TEST_F(CheckTest, RollUpsSpareStepsAndHideNothing) {
  {
    Recorder recorder = Record({.segment_bytes = 1 << 20});
    for (int i = 0; i < 9000; ++i) {
      auto step = recorder.BeginStep();
      recorder.Op(
          {.name = "op", .outputs = {Floats{i == 5000 ? 9.0F : 1.0F, i == 8500 ? NAN : 0}}, .stream = 0, .task = 1});
      step.End();
      if (i == 4200) recorder.Overflow(0, 1);
      if (i == 6399) recorder.Log("loss", INFINITY);  // Late, and in the last step of a window.
    }
  }
  const std::vector<std::string> rules = {"nan", "inf", "overflow", "max_gt(param=5) on op"};
  const CheckReport report = CheckRules(rules);
  EXPECT_THAT(HitsOf(report), ElementsAre("4200 op", "5000 op", "6399 loss", "8500 op", "8500 op!1"));
  EXPECT_EQ(report.steps_rolled_up, 9000 - 4 * 64);
  EXPECT_EQ(HitsOf(CheckRules(rules, {.use_rollups = false})), HitsOf(report));

  std::vector<RollUp> coarse;
  Open().ForEachRollUp([](int64_t first, int64_t last) { return last - first > 64; },
                       [&](const RollUp& rollup, const std::vector<int64_t>&) { coarse.push_back(rollup); });
  ASSERT_EQ(coarse.size(), 3);
  EXPECT_EQ(coarse[1].rows[0].max.value, 9);
  EXPECT_EQ(coarse[1].rows[0].max.step, 5000);
  EXPECT_EQ(coarse[2].rows[0].first_non_finite_step, 8500);
}

TEST_F(CheckTest, ARollUpOfAReplacedAttemptClearsNothing) {
  for (const float x : {1.0F, NAN}) {
    Recorder recorder = Record();
    const auto step = recorder.BeginStep();
    recorder.Op({.name = "op", .outputs = {Floats{x}}});
  }
  EXPECT_THAT(HitsOf(CheckRules({"nan"})), ElementsAre("0 op"));
  EXPECT_THAT(HitsOf(CheckRules({"nan"}, {.trace = {.attempt = 0}})), IsEmpty());
}

TEST_F(CheckTest, LooksAtEveryRankAndMissesNone) {
  for (const uint32_t rank : {0, 1}) {
    Recorder recorder = Record({.rank = rank, .world_size = 3});
    for (uint32_t i = 0; i < 2; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = fmt::format("on{}", rank), .outputs = {Floats{i + rank > 0 ? NAN : 0}}});
    }
  }
  const CheckReport report = CheckRules({"nan"});
  EXPECT_THAT(HitsOf(report), ElementsAre("0 on1", "1 on0", "1 on1"));
  EXPECT_THAT(report.not_recorded.at(0).reason, HasSubstr("had 3 ranks"));
  EXPECT_THAT(HitsOf(CheckRules({"nan on on1"}, {.max_hits = 1})), ElementsAre("0 on1"));
}

TEST_F(CheckTest, ByDefaultItFindsWhatWasBadBeforeAnyAttemptBegan) {
  for (const int first : {0, 2}) {
    Recorder recorder = Record({.start_step = first});
    recorder.Parameter("w", Floats{first == 0 ? 1 : NAN});
    for (int i = 0; i < 2; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Parameter("w", Floats{step.number() == 1 ? INFINITY : 1});
    }
  }
  EXPECT_THAT(HitsOf(CheckRules({})), ElementsAre("1 w", "initial w"));
  EXPECT_EQ(CheckRules({}).diagnoses.at(1).place.attempt, 1);
  EXPECT_THAT(HitsOf(CheckRules({"max_lt(param=2)"}, {.steps = Must(StepSet::Parse("0"))})), ElementsAre("0 w"));
  EXPECT_THAT(HitsOf(CheckRules({"max_lt(param=2)", "tensor_not_changed"}, {.steps = Must(StepSet::Parse("initial"))})),
              ElementsAre("initial w"));
}

TEST_F(CheckTest, ARuleThatCouldNotHaveHitIsNeverClean) {
  {
    Recorder recorder = Record();
    recorder.Parameter("frozen", Floats{NAN});
    for (int i = 0; i < 2; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "x", .outputs = {Floats{1}}, .stream = 0, .task = 1});
      if (i == 0) recorder.Op({.name = "y", .outputs = {Floats{1}}});
      if (i == 0) recorder.Overflow(7, 7);
      recorder.Parameter("w", Floats{0});
    }
  }
  for (const auto& [rule, steps, reason] : std::vector<std::tuple<std::string, std::string, std::string>>{
           {"nan on frozen", "all", "nothing that it watches is in the steps"},
           {"nan on y", "1", "nothing that it watches is in the steps"},
           {"tensor_initialization(zero_percentage_ge=100) on w", "all", "before the first step was not recorded"},
           {"tensor_initialization(max_gt=0) on x", "all", "is in an initial state"},
           {"overflow on y", "1", "has a task id"},
           {"overflow on x", "0", "may be one that the rule watches"}}) {
    const CheckReport report = CheckRules({rule}, {.steps = Must(StepSet::Parse(steps))});
    EXPECT_TRUE(report.incomplete) << rule;
    EXPECT_THAT(report.not_recorded.at(0).reason, HasSubstr(reason));
  }
  EXPECT_FALSE(CheckRules({"nan on y"}).incomplete);
}

TEST_F(CheckTest, SaysWhatSamplingPausingAndFaultsLeftOut) {
  {
    Recorder recorder = Record({.every = 2, .log = [](std::string_view) {}});
    recorder.Parameter("", Floats{1});
    for (int i = 0; i < 5; ++i) {
      const auto step = recorder.BeginStep();
      if (i == 4) recorder.Pause();
      recorder.Op({.name = "op", .outputs = {Floats{1}}});
    }
  }
  const CheckReport report = CheckRules({});
  ASSERT_EQ(report.not_recorded.size(), 3);
  EXPECT_EQ(report.not_recorded[0].reason, "the trace lacks steps 1, 3");
  EXPECT_EQ(report.not_recorded[1].first_step, kInitialStep);
  EXPECT_THAT(report.not_recorded[2].reason, HasSubstr("paused"));
  EXPECT_FALSE(CheckRules({}, {.steps = Must(StepSet::Parse("2"))}).incomplete);
}

TEST_F(CheckTest, TwoSummariesBoundTheUpdateRatio) {
  {
    Recorder recorder = Record({.shadow_bytes = 0});
    recorder.Parameter("w", Floats{1});
    const auto step = recorder.BeginStep();
    recorder.Parameter("w", Floats{1000});
  }
  EXPECT_NEAR(
      CheckRules({"tensor_change_too_large(abs_mean_update_ratio_gt=1)"}).hits.at(0).verdict.parameters[0].actual_value,
      999, 0.01);
  EXPECT_TRUE(CheckRules({"tensor_change_too_large(abs_mean_update_ratio_gt=1000)"}).incomplete);
  EXPECT_FALSE(CheckRules({"tensor_change_too_large(abs_mean_update_ratio_gt=1002)"}).incomplete);
}

TEST_F(CheckTest, KnowsNamesThatAppearLate) {
  {
    Recorder recorder = Record();
    for (int i = 0; i < 5; ++i) {
      const auto step = recorder.BeginStep();
      if (i == 2) recorder.Op({.name = "rare", .outputs = {Floats{1}}});
      for (int repeat = 2; repeat < i; ++repeat) recorder.Log("validation", 4 - i);
    }
  }
  EXPECT_THAT(HitsOf(CheckRules({"max_gt(param=0) on rare", "max_gt(param=0) on validation"})),
              ElementsAre("2 rare", "3 validation"));
  EXPECT_EQ(Open().FindStep([](const Step& step) { return step.layout->Calls("validation").size() == 2; }), 4);
  EXPECT_THAT(MessageOf(Check(path_, {.rules = {Must(ParseRule("nan on valdation"))}})),
              HasSubstr("Did you mean validation"));
}

TEST_F(CheckTest, FollowingSeveralRanksCountsEachStepOnce) {
  for (const uint32_t rank : {0, 1}) {
    Recorder recorder = Record({.rank = rank, .world_size = 2});
    for (int i = 0; i < 3; ++i) {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "op", .outputs = {Floats{1}}});
    }
  }
  const Follower follower = {[](const CheckReport&) {}, [](const std::string&) {}, [] { return false; }};
  EXPECT_EQ(Must(Follow(path_, {}, follower)).steps_checked, 3);
  EXPECT_EQ(CheckRules({}).steps_checked, 3);
}

TEST_F(CheckTest, OneMissingStepIsNamedInTheSingular) {
  {
    Recorder recorder = Record();
    const auto step = recorder.BeginStep();
    recorder.Op({.name = "op", .outputs = {Floats{1}}});
  }
  const StepSet one = Must(StepSet::Parse("0-1")), two = Must(StepSet::Parse("0-2"));
  EXPECT_THAT(AbsentFrom(Open(), one), ElementsAre("step 1 is not in the trace"));
  EXPECT_THAT(AbsentFrom(Open(), two), ElementsAre("steps 1-2 are not in the trace"));
  EXPECT_EQ(CheckRules({}, {.steps = one}).not_recorded.at(0).reason, "the trace lacks step 1");
  EXPECT_THAT(MessageOf(Open().Select(two)), HasSubstr("lacks steps 1-2"));
}

}  // namespace
}  // namespace steptape::testing
