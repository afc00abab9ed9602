#include "replayer/trace/peers.h"

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using PeersTest = TraceTest;

TEST_F(PeersTest, ReadsEveryStepInAnyOrderWithFewStepsIndexed) {
  constexpr uint32_t kRanks = 4;
  constexpr int64_t kSteps = 101;
  for (uint32_t rank = 0; rank < kRanks; ++rank) {
    Recorder recorder = Record({.rank = rank, .world_size = kRanks});
    for (int64_t step = 0; step < kSteps; ++step) {
      const auto scope = recorder.BeginStep();
      recorder.Parameter("w", Floats{static_cast<float>(step * kRanks + rank)});
    }
  }
  Trace home = Open();
  Peers peers(home, /*most_indexed_steps=*/20);
  for (const int64_t stride : {1, 37, 100}) {
    for (int64_t i = 0; i < kSteps; ++i) {
      const std::shared_ptr<const Step> own = Must(home.Load(i * stride % kSteps));
      for (uint32_t rank = 0; rank < kRanks; ++rank) {
        const std::shared_ptr<const Step> theirs = Must(peers.StepBeside(*own, rank));
        ASSERT_EQ(Must(FindTensor(*theirs, "w")).summary()->max, own->number * kRanks + rank);
      }
    }
  }
}

TEST_F(PeersTest, ATraceKnowsTheRanksOfItsRunUnlessOneIsNamed) {
  {
    Recorder recorder = Record({.rank = 1, .world_size = 3});
    const auto step = recorder.BeginStep();
    recorder.Parameter("w", Floats{1});
  }
  EXPECT_EQ(Open().roster().ranks, std::vector<uint32_t>{1});
  EXPECT_EQ(Open().roster().missing.size(), 2);
  EXPECT_TRUE(Open({.rank = 1}).roster().missing.empty());
  EXPECT_EQ(Open().LoadOfAttempt(7, 0), nullptr);
}

}  // namespace
}  // namespace steptape::testing
