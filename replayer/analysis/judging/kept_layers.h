#pragma once

#include <memory>
#include <vector>

#include "replayer/analysis/judging/profile.h"
#include "replayer/progress.h"

// The profile of two runs from the values that they kept, without executing anything.
namespace steptape {

using LoadedSteps = std::vector<std::shared_ptr<const Step>>;

// Whether the step kept a float result of its forward pass.
bool KeepsLayers(const Step& step);

// One run's layers. They are the modules' outputs, or the ops' where it kept no module's.
struct KeptLayers {
  static constexpr size_t kMost = 2000;

  LayerList list;
  std::vector<std::vector<OwnedTensor>> calls;  // Of each layer.
  bool channels_last = false;                   // Its NCHW tensors are read as NHWC, which the other run has.
  bool is_cut_short = false;                    // It has more than kMost. Of the rest, only its results are taken.
};

struct KeptProfile {
  KeptLayers a, b;
  Profile profile;
};

Result<KeptProfile> ProfileKeptLayers(const LoadedSteps& a, const LoadedSteps& b, const ProgressCallback& progress);

}  // namespace steptape
