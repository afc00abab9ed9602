// Whatever goes wrong, the run goes on and the trace tells the truth.
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <latch>
#include <thread>

#include "schema/limits.h"
#include "tests/support/scratch.h"
#include "tests/support/unreliable_disk.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

class FaultsTest : public TraceTest {
 protected:
  Recorder RecordLogging(RecorderOptions options) {
    options.log = [this](std::string_view message) { logged_.emplace_back(message); };
    options.file_system = &disk_;
    return Record(options);
  }

  UnreliableDisk disk_;
  std::vector<std::string> logged_;
};

void RecordStep(Recorder& recorder, size_t size = 1) {
  const auto step = recorder.BeginStep();
  recorder.Op({.name = "op", .outputs = {Floats(std::vector<float>(size, static_cast<float>(step.number())))}});
}

TEST_F(FaultsTest, AWrongOptionFailsAtStartAndWritesNothing) {
  const std::vector<std::pair<RecorderOptions, std::string>> mistakes = {
      {{.keep = {""}}, "keep: a tensor pattern is empty"},
      {{.keep_steps = "5-3"}, "keep_steps: bad steps '5-3'"},
      {{.every = 0}, "every is 0"},
      {{.start_step = -1}, "start_step is -1"},
      {{.rank = 4, .world_size = 4}, "rank 4 does not fit"},
      {{.queue_bytes = 10}, "must be at least 1.0 MiB"},
      {{.budget_bytes = 10}, "must be at least 256.0 KiB"},
      {{.trigger = {"nann"}}, "trigger: bad rule 'nann'"},
      {{.every = 2, .trigger = {"tensor_not_changed"}}, "every"},
      {{.pin_before = -1}, "pin_before is -1"}};
  for (const auto& [options, cause] : mistakes)
    EXPECT_THAT(MessageOf(Recorder::Open(path_, options)), HasSubstr(cause));
  EXPECT_FALSE(std::filesystem::exists(path_));
  WriteFile(path_, "precious");
  EXPECT_THAT(MessageOf(Recorder::Open(path_)), HasSubstr(path_));
  EXPECT_EQ(ReadFile(path_), "precious");
}

TEST_F(FaultsTest, MisuseIsLoggedOnceCountedAndNeverShownAsClean) {
  Recorder recorder = RecordLogging({});
  for (int i = 0; i < 3; ++i) {
    auto step = recorder.BeginStep();
    recorder.Op({.name = "null", .outputs = {{.dtype = DType::kFloat32, .shape = {2}}}});
    step.End();
    recorder.Parameter("late", Floats{1});
  }
  EXPECT_EQ(recorder.BeginStep({.number = 1}).number(), 3);
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("data pointer is null"));
  EXPECT_EQ(recorder.stats().faults, 7);
  EXPECT_THAT(logged_, ElementsAre(HasSubstr("null"), HasSubstr("between two steps"), HasSubstr("numbers rise")));
  const CheckReport report = CheckRules({"nan"});
  EXPECT_TRUE(report.incomplete);
  ASSERT_EQ(report.not_recorded.size(), 2);
  EXPECT_EQ(report.not_recorded[0].tensor, "null");
  EXPECT_EQ(report.not_recorded[1].steps, 3);
}

TEST_F(FaultsTest, AMistypedPatternIsMentionedAfterTheFirstStep) {
  Recorder recorder = RecordLogging({.keep = {"op", "po", "output"}, .strict = true});
  RecordStep(recorder);
  RecordStep(recorder);
  EXPECT_THAT(logged_, ElementsAre("keep pattern 'po' matches nothing in step 0. Did you mean op?",
                                   HasSubstr("Did you mean outputs?")));
  EXPECT_TRUE(recorder.Close().ok());
}

TEST_F(FaultsTest, WhateverAThreadPoolThrowsIsAFault) {
  Recorder recorder = RecordLogging({.parallel_for = [](size_t, const std::function<void(size_t)>&) { throw 1; }});
  RecordStep(recorder, 1'000'000);
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("parallel_for threw"));
}

TEST_F(FaultsTest, AReportDuringTheEndOfAStepBelongsToIt) {
  std::latch summarizing(1), reported(1);
  Recorder recorder = RecordLogging({.parallel_for = [&](size_t count, const std::function<void(size_t)>& task) {
    summarizing.count_down();
    reported.wait();
    for (size_t i = 0; i < count; ++i) task(i);
  }});
  RecordStep(recorder);
  {
    auto step = recorder.BeginStep();
    const std::jthread slow([&] { recorder.Parameter("w", Floats(std::vector<float>(1'000'000))); });
    summarizing.wait();
    const std::jthread ending([&] { step.End(); });  // It waits for the parameter.
    while (recorder.stats().faults == 0) {
      recorder.Op({.name = "refused once the step is ending"});
      std::this_thread::yield();
    }
    recorder.Log("late", 1);
    reported.count_down();
  }
  std::ignore = recorder.Close();
  EXPECT_THAT(HitsOf(CheckRules({"max_gt(param=0) on late"})), ElementsAre("1 late"));
}

TEST_F(FaultsTest, StrictThrowsInstead) {
  Recorder recorder = RecordLogging({.strict = true});
  EXPECT_THROW(recorder.Op({.name = ""}), RecordingError);
  RecordStep(recorder);
  recorder.Flush();
  disk_.free_bytes = 0;
  const auto write_more = [&] {
    RecordStep(recorder);
    recorder.Flush();
  };
  EXPECT_THROW(write_more(), RecordingError);
  EXPECT_TRUE(logged_.empty());
}

TEST_F(FaultsTest, AStepThatNeverEndsIsBounded) {
  Recorder recorder = RecordLogging({});
  const auto step = recorder.BeginStep();
  for (uint32_t i = 0; i < kMaxTensorsPerStep + 3; ++i) recorder.Op({.name = "op"});
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("Is it ever ended?"));
  EXPECT_EQ(recorder.stats().faults, 3);
  EXPECT_EQ(Must(Open().Load(0))->layout->ops().size(), kMaxTensorsPerStep);
}

TEST_F(FaultsTest, AForkedChildLeavesTheTraceAlone) {
  Recorder recorder = Record({.keep = {"*"}});
  RecordStep(recorder);
  const pid_t child = fork();
  if (child == 0) {
    const bool was_active = recorder.active();
    RecordStep(recorder);
    recorder.Flush();
    recorder = Recorder();
    _exit(was_active ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  RecordStep(recorder);
  EXPECT_TRUE(recorder.Close().ok());
  EXPECT_THAT(Open().steps(), ElementsAre(0, 1));
  EXPECT_TRUE(Open().gaps().empty());
}

}  // namespace
}  // namespace steptape::testing
