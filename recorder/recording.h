#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <thread>

#include "recorder/capture_policy.h"
#include "recorder/fault_log.h"
#include "recorder/fork_guard.h"
#include "recorder/open_step.h"
#include "recorder/shadow_store.h"
#include "recorder/writer_thread.h"

namespace steptape {

// The state behind a Recorder: it routes calls to the open steps, and ended steps to the writer. Problems go to
// faults(), and methods throw only if memory runs out. Thread-safe. The lock is never held while reading a tensor or
// waiting for the queue.
class Recording {
 public:
  Recording(const RecorderOptions& options, CapturePolicy policy, std::unique_ptr<TraceWriter> writer);

  // Its number, and whether it is recorded.
  std::pair<int64_t, bool> BeginStep(StepOptions options);
  void EndStep(int64_t number, bool interrupted);
  void Record(const OpRecord& op);
  void Supply(const Receipt& receipt, const Summary& summary);
  void Supply(const Receipt& receipt, const TensorView& value);
  // By default it belongs to the current step, or between steps to the last.
  void RecordEvent(Event event, std::optional<int64_t> step = {});
  // Reports a fault, and marks the current step as having lost a record to it.
  void Lose(std::string_view fault_kind, const Error& error);
  void SetPaused(bool paused);
  void Flush() { writer_.queue().WaitUntilEmpty(); }
  void Close();

  const std::atomic<bool>& active() const { return active_; }
  bool in_forked_child() const { return fork_guard_.in_child(); }
  FaultLog& faults() { return faults_; }
  uint32_t attempt() const { return writer_.writer().attempt(); }
  RecorderStats stats() const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Slot {
    int64_t number;
    std::thread::id thread;
    std::optional<OpenStep> step = {};  // Empty if it is not recorded.
    bool keeps_values = false;
    bool ending = false;  // It takes no more calls, but is not in the queue yet.
    int users = 0;        // Calls that released the lock and will come back to it.
  };
  class Borrowed;

  // These require the lock, and those that are passed it release it for a while.
  Slot* CurrentSlot();
  void Open(int64_t number, int64_t previous, Tags tags);
  void End(std::list<Slot>::iterator slot, bool interrupted, Lock& lock);
  void Submit(Slot& slot, bool interrupted, Lock& lock);
  void SummarizeInStep(Slot& slot, const OpRecord& op, TensorRow& row, Lock& lock);
  void KeepValues(Slot& slot, uint32_t row, const TensorView& value, Lock& lock);
  // Null if its step has ended.
  Slot* SlotOf(const Receipt& receipt);
  void AddLateEvent(Event event, std::optional<int64_t> number, Lock& lock);
  void UpdateActive();

  void RecordFiltered(const OpRecord& op);
  // Fills in dtype and rank. False if the tensor is skipped.
  bool Describe(std::string_view name, const TensorView& view, TensorRow& row);

  const CapturePolicy policy_;
  const ParallelFor parallel_for_;
  std::atomic<bool> active_ = true;
  ForkGuard fork_guard_{active_};
  FaultLog faults_;
  ShadowStore shadows_;

  mutable std::mutex mutex_;  // Guards all below, but for writer_.
  std::condition_variable slot_changed_;
  std::list<Slot> slots_;  // In the order they began, which is by number.
  std::shared_ptr<NodeTable> nodes_;
  StepSize last_size_;
  int64_t next_number_;
  int64_t last_begun_ = kInitialStep;
  int64_t last_queued_ = kInitialStep;
  std::optional<int64_t> last_ended_;  // Empty if that step is not in the trace.
  std::optional<int64_t> last_marked_lossy_;
  uint64_t late_events_ = 0;
  uint64_t unreported_steps_dropped_ = 0;
  uint64_t steps_dropped_ = 0;
  uint64_t values_dropped_ = 0;
  bool checked_patterns_ = false;
  bool paused_ = false;
  bool closed_ = false;

  WriterThread writer_;
};

}  // namespace steptape
