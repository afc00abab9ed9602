// A full, slow, failing or vanished disk costs records, never the run, and the trace says what it cost.
#include <filesystem>
#include <random>
#include <thread>

#include "core/errors.h"
#include "tests/support/unreliable_disk.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

class DiskFaultsTest : public TraceTest {
 protected:
  Recorder RecordOn(UnreliableDisk& disk, RecorderOptions options) {
    options.keep = {"*"};
    options.log = [this](std::string_view message) {
      const std::lock_guard lock(mutex_);
      logged_.emplace_back(message);
    };
    options.file_system = &disk;
    return Record(options);
  }

  uint64_t Lost(std::string_view what) const {
    uint64_t count = 0;
    Open().ForEachEvent([&](int64_t, const Event& event) {
      if (event.kind == EventKind::kLoss && event.name == what) count += event.count;
    });
    return count;
  }

  UnreliableDisk disk_;
  Workload run_;
  std::mutex mutex_;
  std::vector<std::string> logged_;
};

TEST_F(DiskFaultsTest, ShortWritesLoseNothing) {
  std::mt19937 random(1);
  disk_.shorten = [&](size_t size) { return 1 + random() % size; };
  Recorder recorder = RecordOn(disk_, {.segment_bytes = 8000});
  run_.RecordSteps(recorder, 100);
  EXPECT_TRUE(recorder.Close().ok());
  Trace trace = Open();
  EXPECT_EQ(run_.CheckAll(trace), 100 * Workload::kFactsPerStep);
  EXPECT_THAT(Gaps(), IsEmpty());
}

TEST_F(DiskFaultsTest, AnyCallMayFailAndEveryLossIsAccountedFor) {
  constexpr int kSteps = 80;
  for (int seed = 0; seed < Trials(40, 2000); ++seed) {
    SCOPED_TRACE(seed);
    std::filesystem::remove_all(path_);
    std::mt19937 random(seed);
    std::atomic<bool> failing = false;
    UnreliableDisk disk;
    disk.shorten = [&](size_t size) { return random() % 2 == 0 ? size : 1 + random() % size; };
    disk.before = [&](std::string_view call, const std::string& path) -> Status {
      if (!failing || random() % (seed % 2 == 0 ? 50 : 10) != 0) return {};
      const bool full = random() % 2 == 0;
      return MakeError(full ? ErrorCode::kNoSpace : ErrorCode::kIo, "cannot {} '{}': {}", call, path,
                       full ? "ENOSPC" : "EIO");
    };
    Recorder recorder = RecordOn(disk, {.segment_bytes = 5000, .sync = seed % 3 == 0});
    failing = true;
    for (int i = 0; i < kSteps; ++i) {
      run_.RecordStep(recorder);
      if (i % 4 == 0) recorder.Flush();  // Which tries again at once.
    }
    recorder.Flush();
    failing = false;
    std::ignore = recorder.Close();

    const RecorderStats stats = recorder.stats();
    Trace trace = Open();
    ASSERT_THAT(Gaps(), IsEmpty());
    ASSERT_EQ(stats.steps_written + stats.steps_dropped, kSteps);
    // A write that fails after its commit has gone out leaves a step that was counted as dropped.
    ASSERT_GE(trace.steps().size(), stats.steps_written);
    ASSERT_GE(trace.steps().size() + Lost(kLostSteps), trace.steps().empty() ? 0 : kSteps);
    ASSERT_EQ(run_.CheckAll(trace) + Lost(kLostValues), trace.steps().size() * Workload::kFactsPerStep);
    ASSERT_TRUE(trace.attempts().back().finished());
    ASSERT_TRUE(trace.steps().size() == kSteps || CheckRules({"nan"}).incomplete);
  }
}

TEST_F(DiskFaultsTest, RecordingResumesWhenAFullDiskHasRoomAgain) {
  Recorder recorder = RecordOn(disk_, {});
  run_.RecordSteps(recorder, 5);
  recorder.Flush();
  disk_.free_bytes = 100;
  run_.RecordSteps(recorder, 10);
  recorder.Flush();
  disk_.free_bytes = 1 << 30;
  run_.RecordSteps(recorder, 2);
  EXPECT_THAT(MessageOf(recorder.Close()), HasSubstr("No space left"));
  EXPECT_EQ(logged_.size(), 1);
  EXPECT_THAT(Open().steps(), ElementsAre(0, 1, 2, 3, 4, 15, 16));
  EXPECT_EQ(Lost(kLostSteps), 10);
  EXPECT_THAT(Gaps(), IsEmpty());
}

TEST_F(DiskFaultsTest, ADiskThatStaysFullIsNamedByTheTrace) {
  Recorder recorder = RecordOn(disk_, {});
  run_.RecordSteps(recorder, 5);
  recorder.Flush();
  disk_.free_bytes = 0;
  run_.RecordSteps(recorder, 10);
  EXPECT_FALSE(recorder.Close().ok());
  Trace trace = Open();
  EXPECT_EQ(run_.CheckAll(trace), 5 * Workload::kFactsPerStep);
  EXPECT_TRUE(trace.attempts()[0].finished());
  EXPECT_THAT(trace.attempts()[0].write_error, HasSubstr("No space left"));
  EXPECT_TRUE(CheckRules({}).incomplete);
}

TEST_F(DiskFaultsTest, ASmallDiskKeepsRoomForTheRunsCheckpoints) {
  constexpr int64_t kDisk = 2 << 20;
  disk_.reports_free_bytes = true;
  disk_.free_bytes = kDisk;
  Recorder recorder = RecordOn(disk_, {.max_stall = kForever});
  Workload{.size = 4096}.RecordSteps(recorder, 300);
  EXPECT_TRUE(recorder.Close().ok());
  EXPECT_GE(disk_.free_bytes, kDisk * 4 / 10);
  EXPECT_EQ(Open().steps().back(), 299);
  EXPECT_THAT(logged_, ElementsAre(HasSubstr("short of room")));
}

TEST_F(DiskFaultsTest, AStalledDiskCostsValuesThenSummariesThenSteps) {
  const Workload large = {.size = 30'000};
  const std::vector<TensorView> many(200, TensorView{.skipped = "it only takes room"});
  Recorder recorder = RecordOn(disk_, {.queue_bytes = 1 << 20, .max_stall = 50ms});
  {
    const std::lock_guard stalled(disk_.stall);
    while (recorder.stats().values_dropped == 0) large.RecordStep(recorder);
    EXPECT_EQ(recorder.stats().summaries_dropped, 0);
    const auto wide_step = [&] {
      const auto step = recorder.BeginStep();
      recorder.Op({.name = "wide", .outputs = many});
    };
    while (recorder.stats().summaries_dropped == 0) wide_step();
    EXPECT_EQ(recorder.stats().steps_dropped, 0);
    while (recorder.stats().steps_dropped < 5) wide_step();
  }
  recorder.Flush();
  large.RecordStep(recorder);
  EXPECT_FALSE(recorder.Close().ok());

  const RecorderStats stats = recorder.stats();
  EXPECT_EQ(Lost(kLostValues), stats.values_dropped);
  EXPECT_EQ(Lost(kLostSteps), 5);
  Trace trace = Open();
  EXPECT_EQ(large.Check(trace, 0), Workload::kFactsPerStep);
  EXPECT_EQ(large.Check(trace, trace.steps().back()), Workload::kFactsPerStep);
  const auto only_order = Must(trace.Load(*(trace.steps().end() - 2)));
  EXPECT_THAT(NamesIn(*only_order), ElementsAre("wide"));
  EXPECT_EQ(only_order->incomplete, "its summaries were dropped: the disk was too slow");
  EXPECT_TRUE(CheckRules({}).incomplete);
}

TEST_F(DiskFaultsTest, AFullQueueStillTakesAPin) {
  Recorder recorder = RecordOn(disk_, {.queue_bytes = 1 << 20, .max_stall = 1ms});
  {
    const std::lock_guard stalled(disk_.stall);
    while (recorder.stats().steps_dropped == 0) run_.RecordStep(recorder);
    for (const char* reason : {"a", "b", "c", "d", "e", "f", "g", "h"}) recorder.Trigger(reason);
  }
  std::ignore = recorder.Close();
  EXPECT_EQ(Open().pins().size(), 8);
}

TEST_F(DiskFaultsTest, ASnapshotRequestThatCannotBeClearedCostsNothing) {
  std::atomic<bool> started = false;
  disk_.before = [&](std::string_view call, const std::string&) {
    return started && call == "resize" ? Error{ErrorCode::kIo, "Operation not permitted"} : Status();
  };
  Recorder recorder = RecordOn(disk_, {});
  started = true;
  ASSERT_TRUE(LocalFileSystem().Resize(path_ + "/" + LockName(0), kSizeOfSnapshotRequest).ok());
  while (recorder.stats().triggers == 0) std::this_thread::sleep_for(5ms);
  run_.RecordSteps(recorder, 5);
  EXPECT_TRUE(recorder.Close().ok());
  EXPECT_THAT(logged_, Contains(HasSubstr("No more snapshots")));
}

TEST_F(DiskFaultsTest, AFrozenDiskDoesNotKeepTheRunFromEnding) {
  Recorder recorder = RecordOn(disk_, {.close_timeout = 100ms});
  {
    const std::lock_guard frozen(disk_.stall);
    run_.RecordSteps(recorder, 3);
    recorder.Flush();
    EXPECT_FALSE(recorder.Close().ok());
  }
  EXPECT_THAT(logged_, ElementsAre(HasSubstr("not every step has been flushed"), HasSubstr("left unfinished")));
  while (Must(LocalFileSystem().IsLocked(path_ + "/" + LockName(0), kWriterLock))) std::this_thread::sleep_for(5ms);
  EXPECT_THAT(Open().steps(), ElementsAre(0, 1, 2));  // The writer went on when it could.
}

TEST_F(DiskFaultsTest, ARemovedTraceStopsItsRecorderAndNotTheNextOne) {
  Recorder first = RecordOn(disk_, {.segment_bytes = 2000});
  run_.RecordSteps(first, 3);
  first.Flush();
  std::filesystem::remove_all(path_);
  Recorder second = Record({.keep = {"*"}});
  run_.RecordSteps(second, 2);
  run_.RecordSteps(first, 50);
  EXPECT_FALSE(first.Close().ok());
  EXPECT_TRUE(second.Close().ok());
  EXPECT_THAT(logged_, Contains(HasSubstr("has been removed, so recording has stopped")));
  EXPECT_THAT(Open().steps(), ElementsAre(0, 1));
  EXPECT_THAT(Gaps(), IsEmpty());
}

TEST_F(DiskFaultsTest, ATruncatedJournalRaisesNoSignal) {
  Recorder recorder = RecordOn(disk_, {});
  run_.RecordSteps(recorder, 3);
  std::filesystem::resize_file(File("journal"), 0);
  run_.RecordSteps(recorder, 3);
  EXPECT_TRUE(recorder.Close().ok());
  EXPECT_EQ(Open().steps().size(), 6);
}

TEST_F(DiskFaultsTest, APowerCutLeavesNoWrongDataAndWithSyncAllThatWasFlushed) {
  for (int seed = 0; seed < Trials(30, 1000); ++seed) {
    SCOPED_TRACE(seed);
    std::filesystem::remove_all(path_);
    std::mt19937 random(seed);
    const bool sync = seed % 2 == 0;
    const int flushed = 1 + static_cast<int>(random() % 40);
    UnreliableDisk disk;
    Recorder recorder = RecordOn(disk, {.segment_bytes = 5000, .sync = sync});
    run_.RecordSteps(recorder, flushed);
    recorder.Flush();
    run_.RecordSteps(recorder, 20);
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 15));
    disk.CutPower([&](uint64_t unsynced) { return random() % (unsynced + 1); }, /*zeroed=*/seed % 4 < 2);
    std::ignore = recorder.Close();

    Result<Trace> trace = Trace::Open(path_);
    ASSERT_TRUE(trace.ok() || !sync) << MessageOf(trace);
    if (trace.ok()) run_.CheckAll(*trace);
    for (int step = 0; sync && step < flushed; ++step)
      ASSERT_EQ(run_.Check(*trace, step), Workload::kFactsPerStep) << step;
  }
}

}  // namespace
}  // namespace steptape::testing
