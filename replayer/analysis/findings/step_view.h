#pragma once

#include <algorithm>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/hash.h"
#include "judge/judge.h"
#include "judge/step_graph.h"
#include "replayer/trace/step.h"

namespace steptape {

// Whether the entry belongs to the forward pass of training, and not to a validation or a rollout.
inline bool IsInForwardPass(const Entry& entry) {
  return entry.node->phase == Phase::kForward && !IsSidePass(*entry.graph);
}

// What the finders know of a step from the run around it.
struct RunContext {
  bool expects_updates = true;  // In attribution, nobody expects a gradient to move its parameter.
  bool has_peers = false;
  uint64_t launch = 0;          // The attempts that ranks began together have the same.
  bool is_other_model = false;  // The script has begun to train another model in this step, as in a sweep.
};

// A step, as the default findings see it. What depends on its layout alone is worked out once for many steps.
class StepView {
 public:
  using Input = StepGraph::Input;
  // A parameter, and the last call of its gradient before any clipping, which has accumulated the others.
  struct Trained {
    const Entry* parameter;  // May be null.
    const Entry* gradient;
  };

  // All that the step has about one parameter.
  struct Parameter {
    const Entry* entry = nullptr;              // Null if this step lacks it.
    const Entry* gradient = nullptr;           // As in Trained, or null.
    const Entry* applied = nullptr;            // That gradient after any clipping in place.
    std::span<const Entry* const> calls = {};  // Those of its gradient.
    const Entry* update = nullptr;             // The last by its optimizer, or null.
    const Entry* master = nullptr;
    const Entry* end = nullptr;  // What it was when the next step began.

    const Node& node() const { return *entry->node; }
  };

  void Show(std::shared_ptr<const Step> step);
  void SetContext(const RunContext& run, int64_t when, NonFiniteJudge::Ruling ruling);
  // Call SetContext before these six.
  bool expects_updates() const { return run_.expects_updates; }
  bool has_peers() const { return run_.has_peers; }
  uint64_t launch() const { return run_.launch; }
  bool is_other_model() const { return run_.is_other_model; }
  // The step's number, or for an initial state that of the step that began with it.
  int64_t when() const { return when_; }
  const NonFiniteJudge::Ruling& ruling() const { return ruling_; }

  const Step& step() const { return *step_; }
  // Whether the last step had another layout or was incomplete, so that what was cached by position or row is void.
  bool new_layout() const { return new_layout_; }
  const StepGraph& graph() const { return *graph_; }
  std::span<const Input> InputsOf(const Entry& entry) const { return graph_->InputsOf(entry); }
  bool ReadsParameter(const Entry& op) const {
    return std::ranges::any_of(InputsOf(op),
                               [](const Input& input) { return input.entry->node->kind == Kind::kParameter; });
  }
  // For a backward op this is its forward op. For any other entry it is that entry.
  const Entry& ForwardOf(const Entry& entry) const {
    const Entry* forward = step_->layout->Resolve(entry.node->forward, entry);
    return forward != nullptr ? *forward : entry;
  }
  const Entry& ForwardOf(Entry&&) const = delete;
  JudgedStep judged() const {
    return {step_->number,           step_->segment,    *graph_,
            step_->tensors.rows,     step_->overflowed, step_->unmatched_overflows,
            step_->facts.interrupted};
  }
  std::span<const Trained> trained() const { return trained_; }
  // A parameter keeps its index here from step to step.
  std::span<const Parameter> parameters() const { return parameters_; }
  // The arguments of the model's calls in the training pass.
  std::span<const Entry* const> batch() const { return batch_; }
  // Whether calls without gradients prepare the update, as in reinforcement learning or with a teacher.
  bool has_rollout() const { return has_rollout_; }
  // Whether it has single ops, and not only modules.
  bool has_ops() const { return has_ops_; }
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
  std::optional<Loss> LossOf(uint32_t optimizer, size_t most = SIZE_MAX) const;
  // The loss of the first optimizer that has a loss. A script may make an optimizer and never use it.
  std::optional<Loss> loss() const;
  // One more than the highest optimizer that has a loss of its own: "loss1" and so on.
  uint32_t loss_count() const { return logged_losses_.size(); }
  bool has_new_optimizer() const { return LoggedNumber(*step_, kNewOptimizer).has_value(); }

 private:
  void StudyLayout();
  void FindParameters();

  std::shared_ptr<const Step> step_;
  bool new_layout_ = true;
  std::shared_ptr<const StepGraph> graph_;
  RunContext run_;
  int64_t when_ = kInitialStep;
  NonFiniteJudge::Ruling ruling_;
  std::vector<Trained> trained_;
  std::vector<Parameter> parameters_;
  StringMap<size_t> parameter_indexes_;
  std::vector<const Entry*> batch_;
  bool has_rollout_ = false;
  bool has_ops_ = false;
  std::vector<std::span<const Entry* const>> logged_losses_;  // By optimizer.
};

// The largest magnitude in any gradient. It is 0 if there is none, or any is not finite.
double LargestGradient(const StepView& view);
// The learning rate of a parameter's group, if the step has it.
std::optional<double> RateOf(const Step& step, const Node& parameter);

}  // namespace steptape
