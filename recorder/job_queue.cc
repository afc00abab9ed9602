#include "recorder/job_queue.h"

namespace steptape {
namespace {

// Waking a thread costs the caller tens of microseconds on a virtual machine, which shows in steps of a millisecond. So
// after a job the writer first waits this long by the clock.
constexpr std::chrono::milliseconds kDoze{10};

template <typename T>
uint64_t BytesHeld(const std::vector<T>& items) {
  return items.capacity() * sizeof(T);
}

uint64_t SizeOf(const Event& event) { return event.name.size() + event.detail.size(); }

uint64_t SizeOf(const Job& job) {
  constexpr uint64_t kOverhead = sizeof(Job) + sizeof(CapturedStep);
  if (const auto* block = std::get_if<CapturedBlock>(&job)) return kOverhead + block->size;
  if (const auto* late = std::get_if<LateEvent>(&job)) return kOverhead + SizeOf(late->event);
  const CapturedStep& step = *std::get<std::unique_ptr<CapturedStep>>(job);
  uint64_t size = kOverhead + BytesHeld(step.nodes) + BytesHeld(step.tensors.rows) +
                  BytesHeld(step.tensors.dimensions) + BytesHeld(step.tensors.skip_reasons) +
                  BytesHeld(step.kept_rows) + BytesHeld(step.events);
  for (const Event& event : step.events) size += SizeOf(event);
  return size;
}

}  // namespace

bool JobQueue::Push(Job job) {
  const uint64_t size = SizeOf(job);
  std::unique_lock lock(mutex_);
  while (used_ > 0 && used_ + size > capacity_) {
    const uint64_t finished_before = finished_;
    job_added_.notify_one();
    stalled_ = stalled_ || !job_finished_.wait_for(lock, max_stall_, [&] { return finished_ != finished_before; });
    if (stalled_) return false;
  }
  Append(std::move(job), size, lock);
  return true;
}

void JobQueue::PushAnyway(Job job) {
  const uint64_t size = SizeOf(job);
  std::unique_lock lock(mutex_);
  Append(std::move(job), size, lock);
}

void JobQueue::Append(Job job, uint64_t size, std::unique_lock<std::mutex>& lock) {
  if (closed_) return;
  jobs_.emplace_back(std::move(job), size);
  used_ += size;
  ++added_;
  const bool wake = !dozing_ || used_ > capacity_ / 8;
  lock.unlock();
  if (wake) job_added_.notify_one();
}

void JobQueue::WaitUntilEmpty() {
  std::unique_lock lock(mutex_);
  job_added_.notify_one();
  job_finished_.wait(lock, [this, target = added_] { return finished_ >= target; });
}

void JobQueue::Close() {
  const std::lock_guard lock(mutex_);
  closed_ = true;
  job_added_.notify_one();
}

void JobQueue::Drain(const std::function<void(Job&)>& write) {
  std::unique_lock lock(mutex_);
  while (true) {
    const auto ready = [this] { return closed_ || !jobs_.empty(); };
    dozing_ = true;
    job_added_.wait_for(lock, kDoze, ready);
    dozing_ = false;
    job_added_.wait(lock, ready);
    if (jobs_.empty()) return;
    const uint64_t size = jobs_.front().second;
    {
      Job job = std::move(jobs_.front().first);
      jobs_.pop_front();
      lock.unlock();
      write(job);
    }
    lock.lock();
    used_ -= size;
    ++finished_;
    stalled_ = false;
    job_finished_.notify_all();
  }
}

}  // namespace steptape
