#pragma once

#include <map>
#include <memory>
#include <span>
#include <string>
#include <unordered_set>

#include "recorder/jobs.h"

namespace steptape {

// The room that the last step needed, so that the next allocates once.
struct StepSize {
  size_t nodes = 0;
  size_t rows = 0;
  size_t dimensions = 0;
  size_t arguments = 0;
};

// Collects one step until it ends. Not thread-safe.
class OpenStep {
 public:
  OpenStep(int64_t number, StepFacts facts, std::shared_ptr<NodeTable> table, const StepSize& expected);

  struct Added {
    const KnownNode* known = nullptr;  // Null if the step is full.
    uint32_t first_row = 0;
  };
  // `rows` has an entry for each of the op's outputs, complete but for its shape.
  Added Add(const OpRecord& op, std::span<const TensorRow> rows);
  // False if the step is full.
  [[nodiscard]] bool Add(Event event);

  // That of an earlier row, if it has one, and the dtype and size of `value`.
  const Summary* SummaryLike(uint32_t row, const TensorView& value) const;

  // The node that a row belongs to, and the latest one that has these ids, or null.
  const CapturedNode& NodeOf(uint32_t row) const;
  const CapturedNode* NodeWith(int32_t stream, int64_t task) const;
  const TensorTable& tensors() const { return captured_->tensors; }

  // A deferred row is owed until it is settled with its summary, or written off. Each is false if it is not owed.
  void NoteOwed(uint32_t row) { owed_.insert(row); }
  bool Fits(uint32_t row, const TensorView& value) const;
  bool Settle(uint32_t row, const Summary& summary, uint64_t own_fingerprint);
  bool WriteOff(uint32_t row, std::string_view reason);

  void NoteKept(uint32_t row) { captured_->kept_rows.push_back(row); }
  // `cause` must outlive the step.
  void NoteLostValue(std::string_view cause) { ++lost_values_[cause]; }
  void NoteLostRecord(std::string_view cause);

  int64_t previous() const { return captured_->facts.previous; }
  int64_t op_count() const { return std::ssize(captured_->nodes); }
  StepSize size() const;
  // A copy of the step so far, without values, and marked as interrupted.
  std::unique_ptr<CapturedStep> Draft() const;
  // Adds an event for each kind of loss. Call nothing afterwards.
  std::unique_ptr<CapturedStep> Finish(bool interrupted);

 private:
  std::unique_ptr<CapturedStep> captured_;
  std::unordered_set<uint32_t> owed_;
  std::map<std::string_view, uint64_t> lost_values_;
  uint32_t positions_ = 0;  // The nodes so far that are not held.
  uint64_t lost_records_ = 0;
  std::string first_cause_;
};

// Leaves a finished step with its order and its events, which take a fraction of the memory.
void ShedSummaries(CapturedStep& step);

}  // namespace steptape
