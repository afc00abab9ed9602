#pragma once

#include <memory>
#include <mutex>
#include <thread>

#include "recorder/fault_log.h"
#include "recorder/job_queue.h"
#include "recorder/trace_writer.h"

namespace steptape {

// Runs a TraceWriter in the background. Its first error is a fault, and ends all writing.
class WriterThread {
 public:
  WriterThread(std::unique_ptr<TraceWriter> writer, const RecorderOptions& options, FaultLog& faults);
  ~WriterThread() { Stop(); }

  JobQueue& queue() { return queue_; }
  const TraceWriter& writer() const { return *writer_; }
  bool failed() const { return failed_.load(std::memory_order_relaxed); }
  // Writes what is queued, finishes the trace and joins the thread.
  void Stop();

 private:
  void Run();
  void Attempt(const std::function<Status()>& write);

  std::unique_ptr<TraceWriter> writer_;
  FaultLog& faults_;
  JobQueue queue_;
  std::atomic<bool> failed_ = false;
  std::once_flag stopped_;
  std::thread thread_;
};

}  // namespace steptape
