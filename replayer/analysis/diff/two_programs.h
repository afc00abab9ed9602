#pragma once

#include "replayer/analysis/diff/diff.h"

// Two programs share no ops or names to pair. So their layers are paired by value, as compare does.
namespace steptape {

// One run's step, and the step whose end state it began with, if that is recorded.
struct StepWithStart {
  std::shared_ptr<const Step> step, before;
};

// Whether the steps are of two programs, and have what DiffTwoPrograms needs.
bool AreTwoPrograms(const Step& a, const Step& b, const DiffOptions& options);

// With `has_trained`, the runs have updated their weights since the first step that was compared.
std::optional<Divergence> DiffTwoPrograms(const StepWithStart& a, const StepWithStart& b, bool has_trained,
                                          const DiffOptions& options, DiffReport& report);

}  // namespace steptape
