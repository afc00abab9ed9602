#include <sched.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <thread>

#include "replayer/ranks/pool.h"

namespace steptape {
namespace {

constexpr size_t kMostThreads = 32;  // Each keeps a few files open.
constexpr size_t kMostWaitingPerThread = 4;
constexpr std::chrono::milliseconds kProgressPeriod{100};

size_t UsableCores() {
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : std::thread::hardware_concurrency();
}

// One task on several ranks. Its threads stay only a little ahead of the taker, which bounds the replies in memory.
class Batch {
 public:
  Batch(std::span<const uint32_t> ranks, const RankTask& task, ByteSpan request, size_t threads)
      : ranks_(ranks), task_(task), request_(request), window_(kMostWaitingPerThread * threads) {}
  ~Batch() {
    {
      const std::lock_guard lock(mutex_);
      cancelled_ = true;
    }
    changed_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  void AddThread(RankContext context) {
    threads_.emplace_back([this, context = std::move(context)]() mutable { Work(context); });
  }

  Bytes Next(const ProgressCallback& progress) {
    std::unique_lock lock(mutex_);
    while (!changed_.wait_for(lock, kProgressPeriod, [&] { return replies_.contains(taken_); }) ||
           Clock::now() > report_at_) {
      report_at_ = Clock::now() + kProgressPeriod;
      lock.unlock();
      if (progress) progress(done_, std::max<uint64_t>(done_, total_each_ * ranks_.size()));
      lock.lock();
    }
    Bytes reply = std::move(replies_.extract(taken_++).mapped());
    changed_.notify_all();
    return reply;
  }

 private:
  using Clock = std::chrono::steady_clock;
  struct Cancelled {};

  void Work(RankContext& context) {
    uint64_t counted = 0;
    context.progress = [&](uint64_t done, uint64_t total) {
      if (cancelled_) throw Cancelled();
      if (done > counted) done_ += done - std::exchange(counted, done);
      total_each_ = total;
    };
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return cancelled_ || started_ < taken_ + window_; });
      if (cancelled_ || started_ == ranks_.size()) return;
      const size_t index = started_++;
      lock.unlock();
      context.rank = ranks_[index];
      counted = 0;
      Bytes reply;
      try {
        reply = task_.run(context, request_);
      } catch (const Cancelled&) {
        return;
      } catch (const std::exception& exception) {
        reply = wire::Pack<bool>(
            MakeError(ErrorCode::kIo, "rank {} could not be read: {}", context.rank, exception.what()));
      }
      lock.lock();
      replies_.emplace(index, std::move(reply));
      changed_.notify_all();
    }
  }

  const std::span<const uint32_t> ranks_;
  const RankTask& task_;
  const ByteSpan request_;
  const size_t window_;
  std::atomic<bool> cancelled_ = false;
  std::atomic<uint64_t> done_ = 0, total_each_ = 0;
  Clock::time_point report_at_ = Clock::now() + kProgressPeriod;
  std::vector<std::thread> threads_;

  std::mutex mutex_;  // Guards all below.
  std::condition_variable changed_;
  size_t started_ = 0, taken_ = 0;
  std::map<size_t, Bytes> replies_;
};

class Threads final : public Executor {
 public:
  explicit Threads(RankContext context) : context_(std::move(context)) {}

  std::vector<uint32_t> ranks() const override { return context_.files->ranks(); }
  std::vector<std::string> left_out() const override { return context_.files->left_out(); }

  Status Run(std::span<const uint32_t> ranks, const RankTask& task, ByteSpan request, const Take& take) override {
    // A source of values serves one thread.
    const size_t threads = context_.options.value_source ? 1 : std::min({UsableCores(), kMostThreads, ranks.size()});
    std::optional<Batch> batch;
    if (threads > 1) batch.emplace(ranks, task, request, threads);
    for (size_t i = 0; batch && i < threads; ++i) batch->AddThread({context_.files->Clone(), 0, context_.options, {}});
    for (const uint32_t rank : ranks) {
      context_.rank = rank;
      STEPTAPE_ASSIGN(const bool more,
                      take(rank, batch ? batch->Next(context_.progress) : task.run(context_, request)));
      if (!more) break;
    }
    return {};
  }

 private:
  RankContext context_;
};

}  // namespace

Result<std::unique_ptr<Executor>> OnThreads(const std::string& path, const TraceOptions& options,
                                            ProgressCallback progress) {
  STEPTAPE_ASSIGN(auto files, TraceFiles::Find(options.disk(), path));
  if (!progress) progress = [](uint64_t, uint64_t) {};
  return {std::make_unique<Threads>(RankContext{std::move(files), 0, options, std::move(progress)})};
}

}  // namespace steptape
