#pragma once

#include "replayer/analysis/findings/step_view.h"
#include "replayer/analysis/why/baseline.h"
#include "replayer/analysis/why/why.h"

namespace steptape {

// Marks the entries of each forward pass up to its last use of a parameter. The ops after that compute the loss. They
// always move with it, and explain nothing.
std::vector<bool> UpToLastLayer(const StepView& view);

// The steps that lead up to a spike, and what moved in them against its own history.
class SpikeScene {
 public:
  struct Moved {
    const StepView* view;
    Tensor tensor;
    Baseline::Move move;
  };
  // A parameter that changed unusually: by its update, or by a write after that.
  struct Changed : Moved {
    const StepView::Parameter* parameter;
    bool is_later_write;
  };

  // The loss rose in `first`, and was out of bounds in `last`.
  SpikeScene(Trace& trace, int64_t first, int64_t last);

  // False if the trace lacks the steps.
  bool is_known() const { return !views_.empty() && !baseline_.empty(); }
  const Baseline& baseline() const { return baseline_; }
  const StepView& spike() const { return *views_.back(); }
  // The last step before the loss rose, or null.
  const StepView* before_rise() const { return Before(*views_[rise_]); }
  const StepView& rise() const { return *views_[rise_]; }
  const StepView* Before(const StepView& view) const;
  const std::shared_ptr<const Step>& first_calm_step() const { return first_calm_; }
  const std::shared_ptr<const Step>& last_calm_step() const { return last_calm_; }
  // Whether the loss was on its way up before the spike and stayed up after it, so that no one step is to blame.
  bool is_part_of_climb() const { return is_part_of_climb_; }
  // The number and the loss of the step after the spike.
  const std::optional<std::pair<int64_t, double>>& next_loss() const { return next_loss_; }

  // The first unusual update or write before the spike's step. Of several in one step, the largest for its parameter.
  std::optional<Changed> FirstChange() const;
  // Such a change of the parameters that this op reads, or that lie in its module.
  std::optional<Changed> FirstChangeBehind(const Entry& op) const;
  // An input of the step in which the loss rose that is far from its usual size.
  std::optional<Moved> MovedInput() const;
  // The first op or module of the model to give an unusual result, that lasts until the spike.
  std::optional<Moved> FirstMovedOp() const;
  std::vector<MovedLayer> MovedLayers() const;

 private:
  template <typename Wanted>
  std::optional<Changed> FindChange(const Wanted& wanted) const;
  std::vector<Moved> MovedIn(const StepView& view) const;
  void StudyLosses(Trace& trace, ptrdiff_t spike);

  Baseline baseline_;
  std::shared_ptr<const Step> first_calm_, last_calm_;
  bool is_part_of_climb_ = false;
  std::optional<std::pair<int64_t, double>> next_loss_;
  std::vector<std::unique_ptr<StepView>> views_;
  std::vector<std::vector<Moved>> moved_;  // For each view, the ops of the model whose results are unusual.
  size_t rise_ = 0;
};

}  // namespace steptape
