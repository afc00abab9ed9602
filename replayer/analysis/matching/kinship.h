#pragma once

#include "replayer/trace/step.h"

namespace steptape {

// How the programs of two steps are related, going by the ops and modules of their forward passes.
enum class Kinship {
  kOneProgram,  // They run the same types in the same order, or most of the same lines.
  kNamesakes,   // Most names are the same, and most lines of code are not.
  kStrangers,
};
Kinship KinshipOf(const Layout& a, const Layout& b);

bool IsCompiled(const Layout& layout);

}  // namespace steptape
