#pragma once

#include <atomic>
#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>

#include "recorder/disk/writer_thread.h"
#include "recorder/steps/slot.h"

namespace steptape {

using StepLock = std::unique_lock<std::mutex>;

// The steps that have begun and are not with the writer yet, and the one lock over them. That lock is never held while
// reading a tensor, calling a device, waiting for the queue or calling the user.
class StepBook {
 public:
  // Releases the lock for a scope, during which the slot stays.
  class Borrowed {
   public:
    Borrowed(StepBook& book, Slot& slot, StepLock& lock) : book_(book), slot_(slot), lock_(lock) {
      ++slot_.users;
      lock_.unlock();
    }
    ~Borrowed() {
      lock_.lock();
      if (--slot_.users == 0 && (slot_.stage != Slot::Stage::kOpen || book_.awaiting_users_ > 0))
        book_.changed_.notify_all();
    }

   private:
    StepBook& book_;
    Slot& slot_;
    StepLock& lock_;
  };

  StepBook(const CapturePolicy& policy, WriterThread& writer);

  // These take the lock themselves, or need none.
  StepLock Lock() const { return StepLock(mutex_); }
  // Reports a fault, and marks the current step as having lost a record to it.
  void Lose(std::string_view fault_kind, const Error& error);
  // It waits until no call on another thread is using that step, and does nothing if the step is not recorded.
  void WithCurrentStep(const std::function<void(OpenStep&)>& use);
  void SetPaused(bool paused);
  // A graph is captured also while no step is recorded, because it may be replayed in one that is.
  void SetCapturing(bool capturing);
  std::atomic<bool>& active() { return active_; }
  NodeRegistry& registry() { return *registry_; }
  FaultLog& faults() { return writer_.writer().faults(); }
  JournalWriter& journal() { return writer_.writer().journal(); }
  WriterThread& writer() { return writer_; }

  // All that follow need the lock. Those that are passed it release it for a while.

  // The newest open step that this thread began, or else the newest.
  Slot* Current();
  // Null if it is sealed or gone.
  Slot* Find(int64_t number);
  // In the order in which they began, which is by number.
  std::list<Slot>& slots() { return slots_; }
  // The number must be above the last one's.
  Slot& Begin(int64_t number, StepOptions options);
  void End(Slot& slot, bool interrupted);
  // Waits until no other call uses it.
  void Seal(Slot& slot, StepLock& lock);
  void Submit(Slot& slot, StepLock& lock);
  void Remove(const Slot& slot);
  void AwaitChange(StepLock& lock) { changed_.wait(lock); }
  void NoteChange() { changed_.notify_all(); }
  // For a step that has left the book. False if there have been too many since a step ended.
  bool AddLateEvent(Event event, int64_t step, StepLock& lock);
  // From now on no step begins.
  void Close();
  // Notes the steps that were dropped after the last one that was queued.
  void ReportDroppedSteps();

  bool closed() const { return closed_; }
  int64_t last_begun() const { return last_begun_; }
  // Empty if that step is not in the trace.
  std::optional<int64_t> last_ended() const { return last_ended_; }
  // Without what the writer counts.
  RecorderStats& stats() { return stats_; }

 private:
  Slot& Open(int64_t number, int64_t previous, StepOptions options);
  void UpdateActive();

  const CapturePolicy& policy_;
  WriterThread& writer_;
  const std::shared_ptr<NodeRegistry> registry_;
  std::atomic<bool> active_ = true;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::list<Slot> slots_;
  std::shared_ptr<NodeTable> nodes_;
  StepSize last_size_;
  int64_t last_begun_ = kInitialStep;
  int64_t last_queued_ = kInitialStep;
  std::optional<int64_t> last_ended_;
  std::optional<int64_t> last_marked_lossy_;
  uint64_t late_events_ = 0;
  uint64_t unreported_steps_dropped_ = 0;
  RecorderStats stats_;
  int awaiting_users_ = 0;
  bool checked_patterns_ = false;
  bool paused_ = false;
  bool capturing_ = false;
  bool closed_ = false;
};

}  // namespace steptape
