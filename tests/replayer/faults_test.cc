#include "replayer/debugger/faults.h"

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

constexpr int64_t kSecond = 1'000'000'000;

// Step k begins at second 10k, and takes k + 1 seconds.
class FaultsTest : public TraceTest {
 protected:
  void SetUp() override {
    Recorder recorder = Record({});
    for (int64_t k = 0; k < 5; ++k) {
      const auto step = recorder.BeginStep({.times_ns = std::pair(10 * k * kSecond, (11 * k + 1) * kSecond)});
      recorder.Op({.name = "a", .outputs = {Floats{1}}});
    }
    ASSERT_TRUE(recorder.Close().ok());
  }

  std::vector<double> Durations(const std::vector<std::string>& texts, uint64_t seed = 0) {
    Trace trace = Open();
    const Faults faults = Must(Faults::Parse(texts, seed, trace));
    std::vector<double> seconds;
    for (const int64_t step : trace.steps()) seconds.push_back(faults.DurationOf(trace, step).count());
    return seconds;
  }
};

using ::testing::AllOf;
using ::testing::DoubleEq;
using ::testing::Each;
using ::testing::Ge;
using ::testing::Lt;
using ::testing::Pointwise;

TEST_F(FaultsTest, ThePaceIncludesTheTimeBetweenSteps) {
  EXPECT_THAT(Durations({"pace(speed=2)"}), Pointwise(DoubleEq(), {0.5, 5.5, 5.5, 5.5, 5.5}));
}

TEST_F(FaultsTest, DelaysAddUp) {
  EXPECT_THAT(Durations({"slow(seconds=3) at 1-2", "pace at 2"}), Pointwise(DoubleEq(), {0.0, 3.0, 14.0, 0.0, 0.0}));
}

TEST_F(FaultsTest, JitterIsSeeded) {
  const std::vector<std::string> fault = {"slow(seconds=2, jitter=1)"};
  EXPECT_THAT(Durations(fault), Each(AllOf(Ge(2), Lt(3))));
  EXPECT_NE(Durations(fault)[0], Durations(fault)[1]);
  EXPECT_EQ(Durations(fault, 7), Durations(fault, 7));
  EXPECT_NE(Durations(fault, 7), Durations(fault, 8));
}

}  // namespace
}  // namespace steptape::testing
