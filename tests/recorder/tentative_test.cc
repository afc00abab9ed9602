#include <limits>

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using TentativeTest = TraceTest;

bool IsDropped(Recorder& recorder, const std::string& module, float value) {
  recorder.BeginTentative();
  recorder.Op(
      {.name = module, .type = "sample", .outputs = {Floats{value}}, .origin = {.scope = module, .graph = "rollout"}});
  return recorder.DropTentative("rollout", 1);
}

TEST_F(TentativeTest, KeepsOnlyWhatIsNew) {
  constexpr float kInf = std::numeric_limits<float>::infinity(), kNaN = std::numeric_limits<float>::quiet_NaN();
  {
    Recorder recorder = Record({});
    const auto step = recorder.BeginStep();
    EXPECT_TRUE(IsDropped(recorder, "a", 1));
    EXPECT_FALSE(IsDropped(recorder, "a", -kInf));
    EXPECT_TRUE(IsDropped(recorder, "a", -kInf));
    EXPECT_FALSE(IsDropped(recorder, "a", kNaN));
    EXPECT_TRUE(IsDropped(recorder, "a", kNaN));
    EXPECT_FALSE(IsDropped(recorder, "b", kNaN));
    recorder.BeginTentative();
    recorder.Op({.name = "c", .outputs = {Floats{1}}});
    recorder.KeepTentative();
    recorder.Gradient("w", Floats{2});
  }
  Trace trace = Open();
  const auto step = Must(trace.Load(0));
  EXPECT_THAT(NamesIn(*step), ElementsAre("a", "a", "b", "c", "w.grad"));
  EXPECT_THAT(ThinnedCallsOf(*step), ElementsAre(::testing::Pair("rollout", 3)));
  EXPECT_EQ(Tensor(*step, *step->layout->Calls("w.grad")[0], 0).summary()->max, 2);
}

TEST_F(TentativeTest, SaysWhenItHadToDropANewNan) {
  {
    Recorder recorder = Record({});
    const auto step = recorder.BeginStep();
    for (int call = 0; call < 100; ++call)
      EXPECT_EQ(IsDropped(recorder, std::to_string(call), std::numeric_limits<float>::quiet_NaN()), call >= 32);
  }
  Trace trace = Open();
  EXPECT_THAT(Must(trace.Load(0))->incomplete, ::testing::HasSubstr("NaN"));
}

}  // namespace
}  // namespace steptape::testing
