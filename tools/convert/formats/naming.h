#pragma once

#include <string_view>

#include "steptape/kinds.h"

// What other tools' names say, and their files do not.
namespace steptape::convert {

// In a trace, the type of state that is a constant of its graph.
inline constexpr std::string_view kConstantType = "Constant";

Phase PhaseOfOp(std::string_view scoped_name);
bool IsOptimizerState(std::string_view parameter);
// kParameter or kState.
Kind KindOfHeld(std::string_view parameter);

}  // namespace steptape::convert
