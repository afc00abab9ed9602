#include "steptape/event_replay.h"

#include <fmt/core.h>

#include "core/strided.h"
#include "steptape/recorder_c.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;

class EventReplayTest : public TraceTest {
 protected:
  EventReplayTest() {
    Recorder recorder = Record({.strict = true});
    steptape_recorder* handle = recorder.NewCHandle();
    const std::vector<float> weights = {1, 2, 3, 4, 5, 6};
    const int64_t size = 6;
    const steptape_tensor flat = {weights.data(), STEPTAPE_FLOAT32, 1,      &size, nullptr, nullptr, 0,
                                  nullptr,        nullptr,          nullptr};
    const char* name = "w";
    for (int i = 0; i < 2; ++i) {
      const Recorder::Step step = recorder.BeginStep();
      recorder.Log("loss[:Scalar]", Floats{0.5F});
      recorder.Checkpoint("a.ckpt", {{"w_temp", Floats{0}}, {"b", Floats{0}}});
      steptape_checkpoint(handle, "b.ckpt", &name, &flat, 1);
      steptape_log_tensor(handle, "w[:Histogram]", &flat);
      recorder.Parameter("w", ViewOf(weights.data(), {2, 3}));
    }
    steptape_close(handle);
  }

  Status NoteSummary(const ReplayedSummary& summary) {
    seen_.push_back(fmt::format("{} {}{} {}", summary.step, summary.value.name, TagOf(summary.kind),
                                FormatShape(summary.value.shape)));
    return {};
  }

  std::vector<std::string> seen_;
};

TEST_F(EventReplayTest, CallsBackInRecordedOrder) {
  const auto note_checkpoint = [&](const ReplayedCheckpoint& checkpoint) {
    for (const ReplayedTensor& tensor : checkpoint.tensors)
      seen_.push_back(
          fmt::format("{} {} {} {}", checkpoint.path, tensor.name, FormatShape(tensor.shape), tensor.bytes.size()));
    return Status();
  };
  const EventReplayReport report =
      Must(ReplayEvents(path_, {.on_summary = [&](const auto& summary) { return NoteSummary(summary); },
                                .on_checkpoint = note_checkpoint,
                                .steps = "1"}));
  EXPECT_THAT(seen_, ElementsAre("1 loss[:Scalar] [1]", "a.ckpt b [1] 4", "b.ckpt w [2, 3] 24", "1 w[:Histogram] [6]"));
  EXPECT_EQ(std::pair(report.summaries, report.checkpoints), std::pair(uint64_t{2}, uint64_t{2}));
}

TEST_F(EventReplayTest, AFailingCallbackStopsIt) {
  const auto refuse = [](const ReplayedCheckpoint&) -> Status {
    return Error{ErrorCode::kNoSpace, "the disk is full"};
  };
  const auto replayed = ReplayEvents(path_, {[&](const auto& summary) { return NoteSummary(summary); }, refuse});
  EXPECT_EQ(MessageOf(replayed), "the callback failed on the checkpoint 'a.ckpt' of step 0: the disk is full");
  EXPECT_THAT(seen_, ElementsAre("0 loss[:Scalar] [1]"));
}

}  // namespace
}  // namespace steptape::testing
