#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "recorder/jobs.h"

namespace steptape {

// Carries jobs to the one writer thread, and is bounded by their bytes. A job counts until it has been written.
class JobQueue {
 public:
  JobQueue(uint64_t capacity_bytes, std::chrono::milliseconds max_stall)
      : capacity_(capacity_bytes), max_stall_(max_stall) {}

  // Waits for room as long as the writer keeps finishing jobs. False if it has stalled, after which nothing waits again
  // until it moves. An empty queue takes a job of any size.
  [[nodiscard]] bool Push(Job job);
  // Takes the job even if the queue is full.
  void PushAnyway(Job job);
  void WaitUntilEmpty();
  // Lets the writer finish. Later jobs are discarded.
  void Close();

  // For the writer: calls `write` with each job in turn, until the queue is closed and empty.
  void Drain(const std::function<void(Job&)>& write);

 private:
  void Append(Job job, uint64_t size, std::unique_lock<std::mutex>& lock);

  const uint64_t capacity_;
  const std::chrono::milliseconds max_stall_;

  std::mutex mutex_;
  std::condition_variable job_added_;
  std::condition_variable job_finished_;
  std::deque<std::pair<Job, uint64_t>> jobs_;
  uint64_t used_ = 0;
  uint64_t added_ = 0;
  uint64_t finished_ = 0;
  bool dozing_ = false;  // The writer will look again soon, unasked.
  bool stalled_ = false;
  bool closed_ = false;
};

}  // namespace steptape
