#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "schema/layout.h"

namespace steptape {

// The edges of a layout, and the parts that its entries play. It is worked out once for all steps of that layout.
class StepGraph {
 public:
  struct Input {
    const Entry* entry;
    uint32_t slot;
  };

  explicit StepGraph(std::shared_ptr<const Layout> layout);

  const Layout& layout() const { return *layout_; }
  std::span<const Input> InputsOf(const Entry& entry) const { return inputs_[entry.position]; }
  // The forward ops with which a backward pass began.
  std::span<const Entry* const> differentiated() const { return differentiated_; }
  // A gradient or a logged loss. No NaN or Inf belongs in these.
  bool IsResult(const Entry& entry) const { return roles_[entry.position] == Role::kResult; }
  // The output of a module that lies inside no other module of the step.
  bool IsModelOutput(const Entry& entry) const { return roles_[entry.position] == Role::kModelOutput; }
  bool has_gradients() const { return last_gradient_ != nullptr; }
  bool has_later_writes() const { return has_later_writes_; }
  // Whether an op gets the parameter as this step's update left it, and not as the step began.
  bool ReadsUpdated(const Entry& reader, const Entry& parameter) const;

 private:
  enum class Role : uint8_t { kNone, kResult, kModelOutput };

  void FindModelOutputs();

  std::shared_ptr<const Layout> layout_;
  std::vector<std::vector<Input>> inputs_;
  std::vector<const Entry*> differentiated_;
  std::vector<Role> roles_;
  const Entry* last_gradient_ = nullptr;
  bool has_later_writes_ = false;
};

// The backward pass of a sum runs no op, so what it seems to begin with may be one term of the loss.
const Entry& WholeLoss(const StepGraph& graph, const Entry& term);

// What the judge sees of a step, whether a recorder holds it or a reader has loaded it. It owns nothing.
struct JudgedStep {
  int64_t number;
  SegmentId segment;
  const StepGraph& graph;
  std::span<const TensorRow> rows;  // Those of the logged scalars too.
  std::span<const uint32_t> overflowed;
  std::span<const Event> unmatched_overflows;
  bool cut_short;  // The step was interrupted, or has not ended.

  const Layout& layout() const { return graph.layout(); }
  const TensorRow& RowOf(const Entry& entry, uint32_t slot = 0) const { return rows[entry.first_row + slot]; }
  // Null if the entry has no such output, or it was skipped.
  const Summary* SummaryOf(const Entry& entry, uint32_t slot = 0) const {
    return slot < entry.node->outputs && !RowOf(entry, slot).skipped() ? &RowOf(entry, slot).summary : nullptr;
  }
  Place PlaceOf(const Entry& entry, uint32_t slot = 0) const { return layout().PlaceOf(entry, slot, number, segment); }
  // The same, but what an optimizer writes has that as its op.
  Place PlaceOfWriter(const Entry& entry) const;
  // Whether a gradient scaler skipped the update. Nothing if no scaler has said.
  std::optional<bool> update_skipped() const;
};

}  // namespace steptape
