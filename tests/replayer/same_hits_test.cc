// Every route from a run to its hits gives the same ones.
#include <fmt/core.h>

#include <cmath>
#include <filesystem>
#include <random>

#include "replayer/integrity/recover.h"
#include "replayer/timeline/timeline.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// By step and rule: how many tensors hit, and the first.
using Hits = std::map<std::pair<int64_t, std::string>, std::pair<uint64_t, std::string>>;

class SameHitsTest : public TraceTest {
 protected:
  static constexpr int kSteps = 150;
  const std::vector<std::string> rules_ = {
      "nan",
      "inf on gradients",
      "overflow",
      "max_gt(param=3.2)",
      "sd_lt(param=0.9) on outputs",
      "tensor_all_zero(zero_percentage_ge=50)",
      "tensor_too_large(abs_mean_gt=0.9)",
      "tensor_range(range_start_inclusive=-1, range_end_inclusive=1, range_percentage_lt=60)",
      "tensor_change_too_large(abs_mean_update_ratio_gt=0.01)",
      "tensor_not_changed"};

  void RecordStep(Recorder& recorder, std::mt19937& random) {
    std::normal_distribution<float> normal;
    const auto noise = [&] {
      std::vector<float> values(64);
      for (float& value : values) value = normal(random);
      if (random() % 20 == 0) values[random() % 64] = random() % 2 == 0 ? NAN : INFINITY;
      if (random() % 20 == 0) std::fill_n(values.begin(), 40, 0);
      return Floats(values);
    };
    const auto step = recorder.BeginStep();
    recorder.Op({.name = "a", .outputs = {noise(), noise()}, .stream = 0, .task = 0});
    recorder.Op({.name = "b", .outputs = {noise()}, .stream = 0, .task = 1});
    if (random() % 20 == 0) recorder.Overflow(0, 1);
    recorder.Gradient("w", noise());
    const float rate = std::array{0.0F, 1e-3F, 0.1F}.at(random() % 3);
    for (float& weight : weights_) weight += rate * normal(random);
    recorder.Parameter("w", Floats(weights_));
  }

  static void Add(Hits& hits, int64_t step, const std::string& rule, const std::string& tensor) {
    ++hits.try_emplace({step, rule}, 0, tensor).first->second.first;
  }
  void Add(Hits& hits, const CheckReport& report) const {
    for (const Finding& hit : report.hits) {
      Add(hits, hit.place.step, rules_[hit.rule], hit.place.tensor);
    }
  }
  CheckOptions Options() const {
    CheckOptions options;
    for (const std::string& rule : rules_) options.rules.push_back(Must(ParseRule(rule)));
    return options;
  }
  Hits Checked(const std::string& path) const {
    Hits hits;
    Add(hits, Must(Check(path, Options())));
    return hits;
  }

  // Op by op, as a debugger runs.
  Hits Replayed(const std::vector<int64_t>& steps, bool seek) const {
    Trace trace = Open();
    Timeline timeline(trace, PreviousValues::kAllTensors);
    for (int id = 0; const Rule& rule : Options().rules) {
      timeline.watchpoints().Set(id++, {rule.evaluator, [rule](const Entry& entry, uint32_t slot) {
                                          return rule.selector.Matches(entry.node->name, slot, entry.node->kind);
                                        }});
    }
    Hits hits;
    for (const int64_t step : steps) {
      EXPECT_TRUE(!seek || timeline.SeekBefore(step).ok());
      do {
        for (const Hit& hit : Must(timeline.RunOp())) {
          Add(hits, hit.step->number, rules_[hit.watchpoint], hit.tensor.name());
        }
      } while (timeline.current_op() != nullptr);
    }
    return hits;
  }

  std::vector<float> weights_ = std::vector<float>(256, 0.5);
};

TEST_F(SameHitsTest, LiveFollowedCheckedReplayedSoughtAndRecovered) {
  std::mt19937 random(3);
  Recorder recorder = Record(
      {.keep = {"*"}, .segment_bytes = 60'000, .trigger = rules_, .trigger_cooldown = 0, .log = [](std::string_view) {
       }});
  recorder.Parameter("w", Floats(weights_));
  Hits followed;
  int recorded = 0;
  const auto record_more = [&] {
    for (uint32_t count = random() % 12; count > 0 && recorded < kSteps; --count, ++recorded)
      RecordStep(recorder, random);
    recorder.Flush();
    if (recorded == kSteps) std::ignore = recorder.Close();
    return true;
  };
  const CheckReport summary = Must(Follow(path_, Options(),
                                          {[&](const CheckReport& news) { Add(followed, news); },
                                           [](const std::string& warning) { FAIL() << warning; }, record_more}));
  EXPECT_EQ(summary.steps_checked, kSteps);

  Hits live;
  Open().ForEachEvent([&](int64_t step, const Event& event) {
    if (event.kind == EventKind::kTrigger) live[{step, event.name}] = {event.count, event.detail};
  });
  for (const std::string& rule : rules_) {
    const auto steps_hit = std::ranges::count(live, rule, [](const auto& hit) { return hit.first.second; });
    EXPECT_TRUE(steps_hit > 0 && steps_hit < kSteps) << rule << " " << steps_hit;
  }
  EXPECT_EQ(followed, live);
  EXPECT_EQ(Checked(path_), live);
  std::vector<int64_t> steps = Open().steps();
  EXPECT_EQ(Replayed(steps, /*seek=*/false), live);
  std::ranges::shuffle(steps, random);
  EXPECT_EQ(Replayed(steps, /*seek=*/true), live);

  std::string bytes = ReadFile(File("steps", 1));
  std::fill_n(bytes.begin() + std::ssize(bytes) / 2, 3000, 'x');
  WriteFile(File("steps", 1), bytes);
  const auto recovery = Must(Recover(path_, directory_ + "/copy"));
  std::vector<int64_t> lost;
  for (const Gap& gap : recovery.gaps) lost.insert(lost.end(), gap.steps.begin(), gap.steps.end());
  ASSERT_FALSE(lost.empty());
  Hits recovered = Checked(directory_ + "/copy");
  // The step after a lost one has nothing to measure its change by.
  const auto unshared = [&](const auto& hit) {
    return hit.first.first >= lost.front() && hit.first.first <= lost.back() + 1;
  };
  std::erase_if(live, unshared);
  std::erase_if(recovered, unshared);
  EXPECT_EQ(recovered, live);
}

TEST_F(SameHitsTest, AFollowerWaitsForTheRunAndSaysEachFindingOnce) {
  Recorder recorder;
  int polls = 0;
  std::vector<std::string> news;
  const auto record_more = [&] {
    if (++polls == 2) recorder = Record();
    if (polls >= 2) {
      const auto step = recorder.BeginStep();
      const Floats value = {step.number() < 3 ? static_cast<float>(polls) : NAN};
      recorder.Op({.name = "op", .outputs = {value}});
      recorder.Parameter("w", value);
    }
    recorder.Flush();
    if (polls == 10) std::ignore = recorder.Close();
    return true;
  };
  const Follower follower = {
      [&](const CheckReport& report) { std::ranges::copy(HitsOf(report), std::back_inserter(news)); },
      [](const std::string& warning) { EXPECT_THAT(warning, HasSubstr("waiting")); }, record_more};
  const CheckReport followed = Must(Follow(path_, {}, follower));
  EXPECT_EQ(HitsOf(followed), HitsOf(CheckRules({})));
  EXPECT_THAT(news, ElementsAre("3 op"));
}

TEST_F(SameHitsTest, AFollowerSeesWhatIsLoggedLongAfterAStep) {
  for (const bool with_rules : {true, false}) {
    std::filesystem::remove_all(path_);
    Recorder recorder = Record();
    Workload{.bad_steps = with_rules ? std::set<int64_t>{1} : std::set<int64_t>()}.RecordSteps(recorder, 2);
    int polls = 0;
    std::vector<std::string> news;
    const auto log_later = [&] {
      if (++polls == 5) recorder.Log("loss", NAN);
      recorder.Flush();
      if (polls == 7) std::ignore = recorder.Close();
      return true;
    };
    const auto gather = [&](const CheckReport& report) { std::ranges::copy(HitsOf(report), std::back_inserter(news)); };
    Must(Follow(path_, {.rules = std::vector(with_rules ? 1 : 0, Must(ParseRule("nan")))}, {gather, {}, log_later}));
    EXPECT_EQ(news, HitsOf(CheckRules(std::vector<std::string>(with_rules ? 1 : 0, "nan"))));
    EXPECT_EQ(news.back(), "1 loss");
  }
}

}  // namespace
}  // namespace steptape::testing
