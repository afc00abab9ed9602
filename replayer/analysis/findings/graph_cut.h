#pragma once

#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// Follows the values of a step's forward pass to the loss, where its gradients may not have come back.
class ForwardFlow {
 public:
  struct Cut {
    const Entry* op = nullptr;  // Null if the trace does not show it.
    std::string sentence;
    std::string_view remedy = {};
  };

  explicit ForwardFlow(const StepView& view);

  bool ReachesLoss(const Entry& parameter) const { return reaches_[parameter.position]; }
  // For a parameter that reaches the loss, and has no gradient.
  Cut FindCut(const Entry& parameter) const;

 private:
  void MarkDifferentiated();
  void MarkModulesBeforeOrphans();
  void MarkSources();
  void FindOriginals();
  Cut DescribeNoGrad(const Entry& op) const;

  const StepView& view_;
  std::span<const Entry> ops_;
  std::vector<bool> reaches_;            // By position.
  std::vector<bool> differentiated_;     // The backward pass has come to it.
  std::vector<const Entry*> originals_;  // For an operand, the op whose result came back into PyTorch as it.
};

}  // namespace steptape
