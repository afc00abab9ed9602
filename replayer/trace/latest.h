#pragma once

#include <string>

#include "steptape/result.h"

namespace steptape {

// The trace that was written last, of the working directory and the folders up to two levels below it. Fails with
// kNotFound if there is none.
Result<std::string> LatestTraceHere();

}  // namespace steptape
