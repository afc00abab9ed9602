#pragma once

#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <unordered_map>

#include "recorder/base/jobs.h"
#include "recorder/steps/tentative.h"

namespace steptape {

// The room that the last step needed, so that the next allocates once.
struct StepSize {
  size_t nodes = 0;
  size_t rows = 0;
  size_t dimensions = 0;
  size_t arguments = 0;
};

// A row whose summary has not been delivered yet.
struct OwedRow {
  bool holds_step = false;  // The step is not written without it, even once it has ended.
  bool keeps_values = false;
  bool is_needed = false;              // A trigger or a rerun needs the values, so they outrank others.
  uint64_t bytes_queued = 0;           // Of the values.
  std::vector<uint32_t> repeats = {};  // Later rows that hold the same elements.
};

// Collects one step until it is written. Not thread-safe.
class OpenStep {
 public:
  OpenStep(int64_t number, StepFacts facts, std::shared_ptr<NodeTable> table, const StepSize& expected);

  struct Added {
    const KnownNode* known = nullptr;  // Null if the step is full.
    uint32_t first_row = 0;
  };
  // `rows` has an entry for each of the op's outputs, complete but for its shape. `known` is null unless the op is
  // registered. An op on a device gets a stream and a task if it has none.
  Added Add(const OpRecord& op, const KnownNode* known, std::span<const TensorRow> rows);
  // False if the step is full.
  [[nodiscard]] bool Add(Event event);

  // A number that a device still has to deliver takes its place among the events now. Nothing if the step is full.
  std::optional<size_t> AddOwed(Event event);
  // False if it is not owed.
  bool Settle(size_t event, double value);

  // Whether an earlier row has the dtype and size of `value`, and no placement.
  bool IsLike(uint32_t row, const TensorView& value) const;

  // The node that a row belongs to, and the latest one that has these ids, or null.
  const CapturedNode& NodeOf(uint32_t row) const;
  const CapturedNode* NodeWith(int32_t stream, int64_t task) const;
  const CapturedStep& captured() const { return *captured_; }
  const TensorTable& tensors() const { return captured_->tensors; }

  // A row is owed until it is settled with its summary, or written off. Each is false if it is not owed.
  void NoteOwed(uint32_t row, OwedRow owed);
  OwedRow* Owed(uint32_t row);
  bool Fits(uint32_t row, const TensorView& value) const;
  bool Settle(uint32_t row, const Summary& summary, uint64_t own_fingerprint, const std::optional<Change>& change);
  // Its repeats go with it.
  bool WriteOff(uint32_t row, std::string_view reason);
  void WriteOffEvent(size_t event, std::string_view reason);
  // Counts other work on a device that the step must wait for.
  void HoldFor(int64_t jobs) { holds_ += jobs; }
  bool is_held() const { return holds_ > 0; }
  // Writes off all that holds the step, as a loss.
  void GiveUp(std::string_view reason);

  // See Recorder::BeginTentative.
  void BeginTentative() { tentative_.Begin(*captured_, positions_); }
  bool DropTentative(std::string_view graph, uint64_t calls);
  void KeepTentative() { tentative_.Keep(); }
  bool is_tentative() const { return tentative_.is_open(); }

  bool HasSuspect(bool mild) const;
  void NoteSuspect(Suspect suspect) { captured_->suspects.push_back(std::move(suspect)); }
  void NoteKept(uint32_t row) { captured_->kept_rows.push_back(row); }
  // `cause` must outlive the step.
  void NoteLostValue(std::string_view cause) { ++lost_values_[cause]; }
  void NoteLostRecord(std::string_view cause);

  int64_t previous() const { return captured_->facts.previous; }
  int64_t op_count() const { return std::ssize(captured_->nodes); }
  // It rises with each op, and each summary that is delivered.
  int64_t progress() const { return op_count() + settled_; }
  StepSize size() const;
  // A copy of the step so far, without values, and marked as interrupted.
  std::unique_ptr<CapturedStep> Draft() const;
  void NoteEnd(bool interrupted);
  // Adds an event for each kind of loss. Call nothing afterwards.
  std::unique_ptr<CapturedStep> Finish();

 private:
  struct DeviceStream {
    void* handle;
    int32_t id;
    int64_t tasks;
  };
  CapturedNode Identify(const OpRecord& op, const Added& added);
  void DropOwedEvents(std::vector<Event>& events) const;

  std::unique_ptr<CapturedStep> captured_;
  std::unordered_map<uint32_t, OwedRow> owed_;
  std::set<size_t> owed_events_, lost_events_;
  TentativeOps tentative_;
  std::vector<size_t> last_thinnings_;  // Among the events.
  int64_t holds_ = 0;
  int64_t settled_ = 0;
  std::vector<DeviceStream> streams_;
  std::map<std::string_view, uint64_t> lost_values_;
  uint32_t positions_ = 0;  // The nodes so far that are not held.
  uint64_t lost_records_ = 0;
  std::string first_cause_;
};

// Leaves a finished step with its order and its events, which take a fraction of the memory.
void ShedSummaries(CapturedStep& step);

}  // namespace steptape
