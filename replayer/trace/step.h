#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/numbers.h"
#include "core/placement.h"
#include "core/strided.h"
#include "replayer/trace/trace_files.h"
#include "schema/layout.h"

namespace steptape {

// Where a tensor's values are. That may be with a later step, whose trigger or snapshot kept them.
struct KeptValue {
  uint32_t row = 0;
  SegmentId segment;
  std::vector<BlockRef> blocks;
  bool borrowed = false;
};

// One step of one rank, as it was recorded.
struct Step {
  int64_t number = kInitialStep;
  SegmentId segment;
  StepFacts facts;
  std::shared_ptr<const Layout> layout;
  TensorTable tensors;
  std::vector<KeptValue> values;  // By row, ascending.
  // The rows whose values were kept in a file that is gone, and what became of it.
  std::vector<uint32_t> removed_rows;
  std::string why_removed;
  std::vector<Event> events;
  // Why the step may lack ops or events that the run had, or empty if it is whole.
  std::string incomplete;
  std::string summary_damage;        // If that is why.
  std::vector<uint32_t> overflowed;  // The positions of the ops that the device flagged, ascending.
  std::vector<Event> unmatched_overflows;
  std::shared_ptr<TraceFiles> files;
  std::vector<std::shared_ptr<const Placement>> placements;  // Those of `tensors`, parsed.
  // The rows that stand for whole tensors, each with why its values are not kept, or "". `joiner` gives their values.
  std::map<uint32_t, std::string> joined;
  std::shared_ptr<ValueSource> joiner;
};

// For each pass, how many of its calls were checked for NaN and Inf and then left out.
std::map<std::string, uint64_t> ThinnedCallsOf(const Step& step, uint32_t up_to_position = UINT32_MAX);

// Whether any of its tensors is split or partial.
bool HasParts(const Step& step);
// Null unless the entry starts or completes a collective.
const CollectiveOp* CollectiveOf(const Step& step, const Entry& entry);
// Says which of a step's collectives one is, alike on all its ranks. Sequence numbers would not do, because a backend
// may count in them what only some ranks did.
struct Turn {
  uint32_t index = 0;  // Among those that its group started in the step,
  uint32_t count = 0;  // and how many those are.
  bool operator==(const Turn&) const = default;
};
// For each of `step.tensors.collectives`.
std::vector<Turn> TurnsIn(const Step& step);

// A sentence for each way in which the step, or the steps next to it, are missing from the trace.
std::vector<std::string> LossesOf(const Step& step);
// The ops that the device flagged, and that no tensor stands for: they have no outputs, or were not recorded.
std::vector<std::string> OverflowsWithoutTensor(const Step& step);

// The place of something that is no entry of the step.
Place PlaceIn(const Step& step, std::string name);

// The reasons for skipping a tensor that a reader acts on.
enum class Skip {
  kUndefined,  // A workspace, or partly uninitialised. There is nothing to know of it.
  kLeftOut,    // By include or exclude.
  kInFlight,   // The collective that gives it had not completed. The op that completes it has the result.
};

// One output of one entry. The step must outlive it.
class Tensor {
 public:
  Tensor(const Step& step, const Entry& entry, uint32_t slot) : step_(&step), entry_(&entry), slot_(slot) {}

  const Step& step() const { return *step_; }
  const Entry& entry() const { return *entry_; }
  const Node& node() const { return *entry_->node; }
  uint32_t slot() const { return slot_; }
  std::string name() const;
  Place place() const;

  // Whether both have the same dtype, shape and fingerprint.
  bool Equals(const Tensor& other) const;

  const TensorRow& row() const { return step_->tensors.rows[row_index()]; }
  Span<int64_t> shape() const { return step_->tensors.shape(row()); }
  // In elements, as it lay in memory. Empty if that was row-major, which format 1.0 says of all.
  Span<int64_t> strides() const { return is_whole() ? Span<int64_t>() : step_->tensors.strides(row()); }
  uint64_t byte_size() const { return BytesForNumbers(row().dtype, row().summary.count); }
  // Null if the tensor was skipped or its summary is lost.
  const Summary* summary() const { return row().skipped() ? nullptr : &row().summary; }

  // Null if it has none, and so belongs to its rank alone.
  const Placement* placement() const {
    return row().placement > 0 ? step_->placements[row().placement - 1].get() : nullptr;
  }
  Span<int64_t> whole_shape() const { return step_->tensors.whole_shape(row()); }
  // A split or partial tensor is either one rank's part, or the whole that has been joined from those.
  bool is_whole() const { return step_->joined.contains(row_index()); }
  bool is_part() const { return placement() != nullptr && placement()->is_cut() && !is_whole(); }
  // A part's fingerprint is keyed by index in the whole. This one is keyed as if it stood alone.
  uint64_t own_fingerprint() const { return row().placement > 0 ? row().own_fingerprint : row().summary.fingerprint; }

  bool WasSkippedAs(Skip skip) const;
  // Whether its values are in the trace.
  bool is_kept() const;
  // Whether they are, or the trace's ValueSource gives them. Finding that out may take as long as recomputing them.
  bool has_values() const;
  // Why there is no summary, or else why there are no values and how to get them.
  std::string WhyNotRecorded() const;
  // The latter, without an attempt to recompute them.
  std::string WhyNotKept() const;

  // Values come in blocks of kValueBlockBytes, in row-major order. Reading fails with kNotRecorded or kDamaged.
  uint64_t block_count() const;
  Result<Bytes> ReadBlock(uint64_t index) const;
  Result<Bytes> ReadValues() const;
  // Null if there are none, or they take no block.
  const KeptValue* kept_value() const;

 private:
  uint32_t row_index() const { return entry_->first_row + slot_; }
  bool is_logged_scalar() const { return row_index() >= step_->layout->stored_rows(); }
  Error NotRecorded() const;
  // From the other ranks, or the trace's ValueSource.
  Result<std::shared_ptr<const Bytes>> Fetched() const;

  const Step* step_;
  const Entry* entry_;
  uint32_t slot_;
};

// A tensor with the step that it needs.
struct OwnedTensor {
  std::shared_ptr<const Step> step;
  Tensor tensor;
};

// Looks up NAME or NAME:SLOT. Without `call` it takes the first, or for a gradient Layout::TotalOf.
// Fails with kNotFound.
Result<Tensor> FindTensor(const Step& step, std::string_view name, std::optional<uint32_t> call = {});

// The last value logged under `name`, if that is one finite number.
std::optional<double> LoggedNumber(const Step& step, std::string_view name);

// The counterpart of `tensor` in another step.
std::optional<Tensor> SameTensorIn(const Step& step, const Tensor& tensor);

// What else an op's result depended on, as in "dim=1, eps=1e-05", or "".
std::string ArgumentsOf(const Step& step, const Entry& entry);

// "2 NaN, 1 +Inf", or "" if all are finite.
std::string DescribeNonFinite(const Summary& summary);

}  // namespace steptape
