#pragma once

#include "replayer/analysis/findings/diagnosis.h"
#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// "nan", "inf" or "overflow", as a symptom.
Symptom NonFiniteSymptom(std::string_view condition);

// For an op's overflow: a sentence, after a space, on the large inputs that led up to it. Empty if there were none.
std::string LeadUp(const Birth& birth, const StepView& view);

}  // namespace steptape
