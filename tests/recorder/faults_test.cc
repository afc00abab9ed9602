// Whatever goes wrong, the run goes on and the trace tells the truth.
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <latch>
#include <shared_mutex>
#include <thread>

#include "schema/limits.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// The local disk, but it can be held up, and it fills.
class UnreliableDisk final : public FileSystem {
 public:
  std::atomic<int64_t> free_bytes = int64_t{1} << 40;
  std::shared_mutex stall;

  Result<std::unique_ptr<WritableFile>> Create(const std::string& path) override {
    return {std::make_unique<File>(*this, Must(LocalFileSystem().Create(path)))};
  }
  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override { return LocalFileSystem().Open(path); }
  Status CreateDirectories(const std::string& path) override { return LocalFileSystem().CreateDirectories(path); }
  Result<std::vector<DirectoryEntry>> List(const std::string& path) override { return LocalFileSystem().List(path); }

 private:
  class File final : public WritableFile {
   public:
    File(UnreliableDisk& disk, std::unique_ptr<WritableFile> file) : disk_(disk), file_(std::move(file)) {}
    Status Append(ByteSpan bytes) override {
      const std::shared_lock moving(disk_.stall);
      const int64_t fitting = std::min(std::ssize(bytes), disk_.free_bytes.load());
      disk_.free_bytes -= fitting;
      const Status written = file_->Append(bytes.first(fitting));
      return fitting < std::ssize(bytes) ? Error{ErrorCode::kIo, "No space left on device"} : written;
    }
    Status Close() override { return file_->Close(); }

   private:
    UnreliableDisk& disk_;
    std::unique_ptr<WritableFile> file_;
  };
};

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
      {{.queue_bytes = 10}, "must be at least 1.0 MiB"}};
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

TEST_F(FaultsTest, AFullDiskStopsTheRecordingAndNotTheRun) {
  disk_.free_bytes = 5000;
  Recorder recorder = RecordLogging({.keep = {"*"}});
  for (int i = 0; i < 100; ++i) RecordStep(recorder);
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("No space left"));
  EXPECT_EQ(logged_.size(), 1);
  Trace trace = Open();
  ASSERT_GT(trace.steps().size(), 3);
  EXPECT_EQ(trace.steps().size(), recorder.stats().steps_written);
  for (const int64_t step : trace.steps()) EXPECT_THAT(ValuesOf(trace, "op", step), ElementsAre(step));
}

TEST_F(FaultsTest, AStalledDiskFillsTheQueueAndNoMore) {
  constexpr size_t kNumbers = 75'000;  // Three of these fit the queue.
  Recorder recorder =
      RecordLogging({.keep = {"*"}, .queue_bytes = 1 << 20, .max_stall = std::chrono::milliseconds(300)});
  {
    const std::lock_guard stalled(disk_.stall);
    RecordStep(recorder, 0);  // The writer hangs on this one.
    for (int i = 0; i < 10; ++i) RecordStep(recorder, kNumbers);
    EXPECT_EQ(recorder.stats().values_dropped, 7);
    while (recorder.stats().steps_dropped < 5) RecordStep(recorder, 0);
  }
  recorder.Flush();
  RecordStep(recorder, kNumbers);
  EXPECT_FALSE(recorder.Close().ok());

  Trace trace = Open();
  EXPECT_EQ(ValuesOf(trace, "op", 3), std::vector<double>(kNumbers, 3));
  const auto shed = Must(trace.Load(4));
  EXPECT_EQ(Must(FindTensor(*shed, "op")).summary()->max, 4);
  EXPECT_THAT(MessageOf(Must(FindTensor(*shed, "op")).ReadValues()), HasSubstr("dropped"));
  const int64_t last = trace.steps().back();
  EXPECT_EQ(std::ssize(trace.steps()), last + 1 - 5);
  EXPECT_EQ(ValuesOf(trace, "op", last).size(), kNumbers);
  EXPECT_EQ(Must(trace.Load(last))->events.at(0).count, 5);
  EXPECT_TRUE(CheckRules({}).incomplete);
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

TEST_F(FaultsTest, FlushedStepsSurviveSigkill) {
  const pid_t child = fork();
  if (child == 0) {
    Recorder recorder = Record({.keep = {"*"}});
    for (int i = 0; i < 20; ++i) RecordStep(recorder);
    recorder.Flush();
    for (int i = 0; i < 200; ++i) RecordStep(recorder);
    raise(SIGKILL);
  }
  waitpid(child, nullptr, 0);
  Trace trace = Open();
  EXPECT_GE(trace.steps().size(), 20);
  EXPECT_FALSE(trace.attempts()[0].finished);
  EXPECT_TRUE(trace.gaps().empty());
  for (const int64_t step : trace.steps()) EXPECT_THAT(ValuesOf(trace, "op", step), ElementsAre(step));
}

}  // namespace
}  // namespace steptape::testing
