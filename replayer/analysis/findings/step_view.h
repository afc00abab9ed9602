#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "judge/step_graph.h"
#include "replayer/trace/step.h"

namespace steptape {

// A step, as the default findings see it. What depends on its layout alone is worked out once for many steps.
class StepView {
 public:
  using Input = StepGraph::Input;
  // A parameter, and the last call of its gradient before any clipping, which has accumulated the others.
  struct Trained {
    const Entry* parameter;  // May be null.
    const Entry* gradient;
  };

  void Show(std::shared_ptr<const Step> step);

  const Step& step() const { return *step_; }
  // Whether the last step had another layout, so that what was cached by position or row is void.
  bool new_layout() const { return new_layout_; }
  const StepGraph& graph() const { return *graph_; }
  std::span<const Input> InputsOf(const Entry& entry) const { return graph_->InputsOf(entry); }
  JudgedStep judged() const {
    return {step_->number,           step_->segment,    *graph_,
            step_->tensors.rows,     step_->overflowed, step_->unmatched_overflows,
            step_->facts.interrupted};
  }
  std::span<const Trained> trained() const { return trained_; }
  Tensor At(const Entry& entry, uint32_t slot = 0) const { return {*step_, entry, slot}; }
  // Null if the entry has no such output, or it was skipped.
  const Summary* SummaryOf(const Entry& entry, uint32_t slot = 0) const {
    return slot < entry.node->outputs ? At(entry, slot).summary() : nullptr;
  }

  // What the gradients are multiplied by, if a scaler is in use.
  std::optional<double> loss_scale() const { return LoggedNumber(*step_, kLossScale); }
  bool update_skipped() const { return LoggedNumber(*step_, kUpdateSkipped).value_or(0) != 0; }
  // The logged training loss, or else the number that a backward pass began with. With several, as under gradient
  // accumulation, it is their mean at the place of the first that is not finite, or else of the largest.
  struct Loss {
    const Entry* entry;
    double value;
    double count;
  };
  // Of more than `most` values, the largest are left out of the mean.
  std::optional<Loss> loss(size_t most = SIZE_MAX, uint32_t optimizer = 0) const;
  // One more than the highest optimizer that has a loss of its own: "loss1" and so on.
  uint32_t loss_count() const { return logged_losses_.size(); }
  bool has_new_optimizer() const { return LoggedNumber(*step_, kNewOptimizer).has_value(); }

 private:
  void StudyLayout();

  std::shared_ptr<const Step> step_;
  bool new_layout_ = true;
  std::shared_ptr<const StepGraph> graph_;
  std::vector<Trained> trained_;
  std::vector<std::span<const Entry* const>> logged_losses_;  // By optimizer.
};

}  // namespace steptape
