#pragma once

#include <atomic>
#include <condition_variable>
#include <list>
#include <mutex>
#include <optional>
#include <set>
#include <thread>

#include "recorder/capture_policy.h"
#include "recorder/disk/writer_thread.h"
#include "recorder/fork_guard.h"
#include "recorder/open_step.h"
#include "recorder/placer.h"
#include "recorder/shadow_store.h"
#include "recorder/triggers/cooldown.h"
#include "recorder/triggers/live_rules.h"

namespace steptape {

// The state behind a Recorder: it routes calls to the open steps, and ended steps to the writer. Problems go to
// faults(), and methods throw only if memory runs out. Thread-safe. The lock is never held while reading a tensor,
// waiting for the queue or calling the user.
//
// recording.cc has the steps and events, recording_tensors.cc the tensors, recording_logs.cc what is logged and
// saved, recording_triggers.cc the triggers, and recording_endings.cc what outlives a sudden end.
class Recording {
 public:
  Recording(const RecorderOptions& options, CapturePolicy policy, std::unique_ptr<TraceWriter> writer);
  ~Recording() { drafts().SetSource({}); }

  // Its number, and whether it is recorded.
  std::pair<int64_t, bool> BeginStep(StepOptions options);
  void EndStep(int64_t number, bool interrupted);
  void NotePosition(const OpStart& op, bool ended);
  void Record(const OpRecord& op);
  void BeginCollective(const OpStart& op, const Collective& collective);
  std::optional<Box> SliceOf(const Receipt& receipt);
  void Supply(const Receipt& receipt, const Summary& summary, uint64_t own_fingerprint);
  void Supply(const Receipt& receipt, const TensorView& value);
  // By default it belongs to the current step, or between steps to the last.
  void RecordEvent(Event event, std::optional<int64_t> step = {});
  void RecordCheckpoint(std::string_view path, Span<NamedTensor> tensors);
  bool Fire(std::string_view reason);
  bool WantsParametersBefore();
  // Reports a fault, and marks the current step as having lost a record to it.
  void Lose(std::string_view fault_kind, const Error& error);
  void NoteEarlyEnd(const EarlyEnd& end);
  void SetPaused(bool paused);
  void Flush() { writer_.Flush(); }
  void Close();

  const std::atomic<bool>& active() const { return active_; }
  bool in_forked_child() const { return fork_guard_.in_child(); }
  FaultLog& faults() { return writer_.writer().faults(); }
  uint32_t attempt() const { return writer_.writer().attempt(); }
  RecorderStats stats() const;

 private:
  using Lock = std::unique_lock<std::mutex>;
  using Priority = JobQueue::Priority;
  using Triggers = std::vector<Trigger>;

  // What triggers have done in one step.
  struct Triggered {
    std::vector<Event> events;      // One for each that fired, which counts its hits.
    bool wants_parameters = false;  // As they began if that can still be had, and otherwise as they end.
    bool by_request = false;        // Then the run may want to go on from either, so it gets both if there is room.
    bool updated = false;           // A parameter has been recorded, so it is too late for the former.
    std::set<std::string, std::less<>> kept_before;
    std::set<std::pair<int32_t, int64_t>> early_overflows;  // Reports whose op has not been recorded yet.
    uint64_t offender_bytes = 0;
    uint64_t parameter_bytes = 0;
    uint64_t refused_bytes = 0;  // Of parameters.
  };

  struct Slot {
    int64_t number;
    std::thread::id thread;
    std::optional<OpenStep> step = {};  // Empty if it is not recorded.
    bool keeps_values = false;
    bool ending = false;  // It takes no more calls, but is not in the queue yet.
    int users = 0;        // Calls that released the lock and will come back to it.
    uint32_t checkpoints = 0;
    Triggered triggered = {};
    DraftNeed draft = {};
    // The op that a thread waits to have judged. Whoever sets it must call AwaitDraft, once it has released the lock.
    const KnownNode* awaited = nullptr;
    bool has_unjudged = false;
  };

  // Releases the lock for a scope, during which the slot's step cannot end.
  class Borrowed {
   public:
    Borrowed(Recording& recording, Slot& slot, Lock& lock) : recording_(recording), slot_(slot), lock_(lock) {
      ++slot_.users;
      lock_.unlock();
    }
    ~Borrowed() {
      lock_.lock();
      if (--slot_.users == 0 && slot_.ending) recording_.slot_changed_.notify_all();
    }

   private:
    Recording& recording_;
    Slot& slot_;
    Lock& lock_;
  };

  // All that follow require the lock, and those that are passed it release it for a while.
  Slot* CurrentSlot();
  // Null if it has ended.
  Slot* SlotOf(int64_t number);
  void Open(int64_t number, int64_t previous, StepOptions options);
  void End(std::list<Slot>::iterator slot, bool interrupted, Lock& lock);
  void Submit(Slot& slot, bool interrupted, Lock& lock);
  // False if there have been too many since a step ended.
  bool AddLateEvent(Event event, int64_t step, Lock& lock);
  void UpdateActive();
  void NoteCollective(const OpStart& op, const Collective& collective, int64_t step);
  void NoteForDraft(Slot& slot, const KnownNode& known, std::span<const TensorRow> rows);
  void AwaitDraft(Slot& slot, Lock& lock);
  DraftExchange& drafts() { return writer_.writer().drafts(); }
  JournalWriter& journal() { return writer_.writer().journal(); }

  // False if the step is full.
  bool Add(Slot& slot, const OpRecord& op, LoggedAs logged_as, std::span<const TensorRow> rows, Triggers& fired,
           Lock& lock);
  void SummarizeInStep(Slot& slot, const OpRecord& op, TensorRow& row, Lock& lock);
  void KeepValues(Slot& slot, uint32_t row, const TensorView& value, Priority priority, Lock& lock);

  // Each adds the rules that fire to `fired`. WatchTensor says whether a trigger wants the tensor's values.
  bool WatchTensor(Slot& slot, uint32_t row, const TensorView* values, Triggers& fired, Lock& lock);
  void WatchScalar(Slot* slot, int64_t step, const Event& scalar, Triggers& fired, Lock& lock);
  void WatchOverflow(Slot* slot, int64_t step, const Event& report, Triggers& fired, Lock& lock);
  // Whether the trigger has fired in its step, now or earlier. `slot` is null if that has ended or is not recorded.
  bool NoteHit(Slot* slot, Trigger trigger, Triggers& fired, Lock& lock);
  void KeepShadows(Slot& slot, Lock& lock);
  // Whether a trigger wants this parameter's values, as they began or as they end. If so they are counted as kept.
  bool ClaimParameter(Slot& slot, const OpRecord& op);
  void CloseTriggers(Slot& slot, Triggers& fired, Lock& lock);

  // These take no lock, or take it themselves.
  std::vector<std::unique_ptr<CapturedStep>> MakeDrafts(int64_t step_with_finding);
  void RecordLogged(const OpRecord& op);
  void RecordPlaced(const OpRecord& op, LoggedAs logged_as);
  void RecordChecked(const OpRecord& op, LoggedAs logged_as);
  // Sets the row's summary, and for a part its own fingerprint. `summarize` takes the options for that.
  template <typename Summarizer>
  void SummarizeInto(TensorRow& row, const TensorView& value, const Summarizer& summarize);
  void SummarizeInto(TensorRow& row, const TensorView& value);
  // Fills in dtype and rank. False if the tensor is skipped.
  bool Describe(std::string_view name, const TensorView& view, TensorRow& row);
  void Announce(const Triggers& fired);
  void WarnUndecided(const std::vector<uint32_t>& rules, std::string_view tensor);
  static Error BadName(std::string_view name);
  static Error Full(int64_t step, uint64_t limit, std::string_view things);
  static Error Stalled(std::string_view dropped);

  const CapturePolicy policy_;
  const ParallelFor parallel_for_;
  const std::function<void(const Trigger&)> on_trigger_;
  const uint64_t budget_;
  std::atomic<bool> active_ = true;
  ForkGuard fork_guard_{active_};
  ShadowStore shadows_;
  Placer placer_;
  LiveRules live_rules_{policy_.rules()};
  std::vector<std::atomic<bool>> warned_undecided_;  // For each rule.

  mutable std::mutex mutex_;  // Guards all below, but for writer_.
  std::condition_variable slot_changed_;
  std::list<Slot> slots_;  // In the order they began, which is by number.
  std::shared_ptr<NodeTable> nodes_;
  Cooldown cooldown_;
  StepSize last_size_;
  int64_t next_number_;
  int64_t last_begun_ = kInitialStep;
  int64_t last_queued_ = kInitialStep;
  std::optional<int64_t> last_ended_;  // Empty if that step is not in the trace.
  std::optional<int64_t> last_marked_lossy_;
  std::optional<Cell> interrupted_at_;  // Where the last step was, if an error ended it.
  uint64_t late_events_ = 0;
  uint64_t unreported_steps_dropped_ = 0;
  RecorderStats stats_;  // Without what the writer counts.
  bool checked_patterns_ = false;
  bool warned_of_parameters_ = false;
  bool paused_ = false;
  bool closed_ = false;

  WriterThread writer_;
};

}  // namespace steptape
