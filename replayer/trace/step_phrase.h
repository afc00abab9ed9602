#pragma once

#include <string>
#include <string_view>

namespace steptape {

// These take a list as FormatSteps, FormatRanges and StepSet::MissingFrom write it.
inline bool IsOneStep(std::string_view list) { return list.find_first_of(",|- ") == std::string_view::npos; }

// "step 3", or "steps 3-5".
inline std::string NameSteps(std::string_view list) {
  return (IsOneStep(list) ? "step " : "steps ") + std::string(list);
}

// The same, followed by the words that agree with it.
inline std::string NameSteps(std::string_view list, std::string_view singular, std::string_view plural) {
  return NameSteps(list).append(" ").append(IsOneStep(list) ? singular : plural);
}

}  // namespace steptape
