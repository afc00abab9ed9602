// Real processes that are killed, or hang.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <random>
#include <thread>

#include "replayer/trace/snapshot.h"
#include "tests/support/unreliable_disk.h"
#include "tests/support/workload.h"

namespace steptape::testing {
namespace {

using namespace std::chrono_literals;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

// What the child has got to, in memory that its parent sees.
struct Progress {
  std::atomic<int64_t> steps_written;
  std::atomic<int64_t> ops_announced;  // Counted once BeginOp has returned.
  std::atomic<pid_t> grandchild;
};

class CrashTest : public TraceTest {
 protected:
  ~CrashTest() override {
    Kill();
    munmap(progress_, sizeof(Progress));
  }

  // The child waits to be killed when `run` returns.
  void Start(const RecorderOptions& options, const std::function<void(Recorder&)>& run) {
    progress_->steps_written = progress_->ops_announced = 0;
    child_ = fork();
    if (child_ != 0) return;
    Result<Recorder> recorder = Recorder::Open(path_, options);
    if (!recorder.ok()) _exit(1);
    run(*recorder);
    while (true) pause();
  }
  void WaitUntilAnnounced() const {
    while (progress_->ops_announced == 0) std::this_thread::sleep_for(1ms);
  }
  void Kill() {
    if (child_ <= 0) return;
    int status = 0;
    kill(child_, SIGKILL);
    waitpid(std::exchange(child_, 0), &status, 0);
    EXPECT_TRUE(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) << status;
  }
  void HangInStepThree(const std::function<void()>& first = [] {}) {
    Start({.keep = {"*"}, .log = [](std::string_view) {}}, [&](Recorder& recorder) {
      first();
      run_.RecordSteps(recorder, 3);
      recorder.Flush();
      const auto step = recorder.BeginStep();
      recorder.BeginOp({"all_reduce", "AllReduce", Phase::kBackward, "train.cc:41"});
      progress_->ops_announced = 1;
      while (true) pause();
    });
    WaitUntilAnnounced();
  }

  Workload run_ = {.size = 256};
  pid_t child_ = 0;
  Progress* progress_ =
      new (mmap(nullptr, sizeof(Progress), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0)) Progress();
};

// Each trace is resumed nine times, and every second one has a budget that makes the ring turn.
TEST_F(CrashTest, SigkillAtAnyMomentLosesNoWrittenStep) {
  constexpr uint64_t kSmallBudget = 400 << 10;
  std::mt19937 random(7);
  int64_t first = 0;
  int with_steps = 0, with_evictions = 0;
  const int kills = Trials(60, 1000);
  for (int trial = 0; trial < kills; ++trial) {
    SCOPED_TRACE(trial);
    if (trial % 10 == 0) {
      std::filesystem::remove_all(path_);
      first = 0;
    }
    const uint64_t budget = trial / 10 % 2 == 0 ? kSmallBudget : 1 << 30;
    const uint32_t flush_every = 1 + random() % 40;
    Start({.keep = {"*"}, .start_step = first, .segment_bytes = 40'000, .budget_bytes = budget},
          [&](Recorder& recorder) {
            for (uint32_t i = 1;; ++i) {
              const auto step = recorder.BeginStep();
              recorder.BeginOp({.name = "act"});
              ++progress_->ops_announced;
              recorder.Op({.name = "act", .outputs = {Floats(run_.Activations(step.number()))}});
              recorder.Log("loss", static_cast<double>(step.number()) / 4);
              recorder.Parameter("w", Floats(run_.Weights(step.number())));
              if (i % flush_every == 0) recorder.Flush();
              progress_->steps_written = static_cast<int64_t>(recorder.stats().steps_written);
            }
          });
    const bool while_starting = trial % 10 == 5;
    if (!while_starting) WaitUntilAnnounced();
    std::this_thread::sleep_for(std::chrono::microseconds(random() % (while_starting ? 1500 : 30'000)));
    Kill();

    ASSERT_LE(DirectorySize(path_), budget);
    ASSERT_THAT(Gaps(), IsEmpty());
    Trace trace = Open();
    for (int64_t step = first; step < first + progress_->steps_written; ++step) {
      const bool evicted =
          std::ranges::any_of(trace.evicted(), [&](const StepRange& range) { return range.Contains(step); });
      const int facts = run_.Check(trace, step);
      ASSERT_TRUE(facts == Workload::kFactsPerStep || (budget == kSmallBudget && (evicted || facts == 3)))
          << step << " " << facts;
    }
    run_.CheckAll(trace);
    const Attempt& attempt = trace.attempts().back();
    ASSERT_EQ(attempt.state, RunState::kDied);
    if (const int64_t announced = progress_->ops_announced; announced > 0) {
      const Cell& last = attempt.threads.at(0);
      const bool in_announced_step = last.step == first + announced - 1 && last.mark != Mark::kStepBegan;
      const bool at_start_of_next = last.step == first + announced && last.mark <= Mark::kOpBegan;
      ASSERT_TRUE(in_announced_step || at_start_of_next) << DescribePosition(last) << ", after " << first + announced;
    }
    with_steps += progress_->steps_written > 0 ? 1 : 0;
    with_evictions += trace.evicted().empty() ? 0 : 1;
    if (!attempt.steps.empty())
      first = std::max<int64_t>(attempt.steps.back() - static_cast<int64_t>(random() % 5), first);
  }
  EXPECT_GT(with_steps, 0);
  std::printf("%d kills, %d after a written step, %d with evicted steps\n", kills, with_steps, with_evictions);
}

TEST_F(CrashTest, AHungRunShowsWhereAndSoDoesADeadOne) {
  HangInStepThree();
  const std::string where = "in step 3, inside all_reduce (AllReduce, backward phase, at train.cc:41)";
  Trace trace = Open();
  EXPECT_EQ(trace.attempts()[0].state, RunState::kRunning);
  EXPECT_EQ(DescribePosition(trace.attempts()[0].threads.at(0)), where);
  UnreliableDisk without_locks;
  without_locks.has_locks = false;
  EXPECT_EQ(Open({.file_system = &without_locks}).attempts()[0].state, RunState::kRunning);  // By its heartbeat.
  Kill();
  ASSERT_TRUE(trace.Refresh().ok());
  EXPECT_EQ(trace.attempts()[0].state, RunState::kDied);
  EXPECT_EQ(DescribePosition(trace.attempts()[0].threads.at(0)), where);
  EXPECT_EQ(run_.CheckAll(trace), 3 * Workload::kFactsPerStep);
}

TEST_F(CrashTest, AHungRunAnswersASnapshot) {
  HangInStepThree();
  const std::vector<SnapshotAnswer> answers = Must(RequestSnapshot(path_, {}, 60s));
  EXPECT_EQ(answers.at(0).step, 2);
  EXPECT_EQ(answers[0].attempt.threads.at(0).name, "all_reduce");
  kill(child_, SIGSTOP);
  waitpid(child_, nullptr, WUNTRACED);
  EXPECT_EQ(Must(RequestSnapshot(path_, {}, 50ms)).at(0).step, std::nullopt);
  Kill();
  EXPECT_THAT(MessageOf(RequestSnapshot(path_, {}, 60s)), HasSubstr("nothing is recording"));
  EXPECT_EQ(Open().pins().size(), 1);
}

TEST_F(CrashTest, ASecondWriterIsRefusedUntilTheFirstHasDied) {
  HangInStepThree();
  EXPECT_THAT(MessageOf(Recorder::Open(path_)), HasSubstr("is being recorded already"));
  EXPECT_TRUE(Recorder::Open(path_, {.rank = 1, .world_size = 2}).ok());
  Kill();
  Recorder recorder = Record({.keep = {"*"}, .start_step = 2});
  EXPECT_THAT(MessageOf(Recorder::Open(path_)), HasSubstr("is being recorded already"));
  run_.RecordSteps(recorder, 3);
  ASSERT_TRUE(recorder.Close().ok());
  const Trace trace = Open();
  EXPECT_THAT(trace.steps(), ElementsAre(0, 1, 2, 3, 4));
  EXPECT_EQ(trace.attempts().at(0).state, RunState::kDied);
  EXPECT_EQ(trace.attempts().at(1).state, RunState::kFinished);
}

TEST_F(CrashTest, ResumingAfterTheUnfinishedStepIsNoDamage) {
  HangInStepThree();
  Kill();
  std::ignore = Record({.start_step = 4}).BeginStep();
  EXPECT_THAT(Gaps(), IsEmpty());
}

TEST_F(CrashTest, StepsThatDiedInTheQueueAreNotCalledClean) {
  UnreliableDisk disk;
  Start({.file_system = &disk}, [&](Recorder& recorder) {
    run_.RecordSteps(recorder, 3);
    recorder.Flush();
    disk.stall.lock();
    run_.RecordSteps(recorder, 4);
    progress_->ops_announced = 1;
  });
  WaitUntilAnnounced();
  Kill();
  const CheckReport report = CheckRules({"nan"});
  EXPECT_TRUE(report.incomplete);
  EXPECT_THAT(report.not_recorded.at(0).reason, HasSubstr("steps 3-6 had ended"));
}

TEST_F(CrashTest, AnOrphanedWorkerDoesNotKeepTheRunAlive) {
  HangInStepThree([this] {
    const pid_t worker = fork();
    if (worker != 0) return;
    alarm(60);
    progress_->grandchild = getpid();
    while (true) pause();
  });
  while (progress_->grandchild == 0) std::this_thread::sleep_for(1ms);
  Kill();
  EXPECT_EQ(Open().attempts()[0].state, RunState::kDied);
  EXPECT_TRUE(Recorder::Open(path_).ok());
  kill(progress_->grandchild, SIGKILL);
}

}  // namespace
}  // namespace steptape::testing
