#pragma once

#include <cstdint>
#include <functional>

namespace steptape {

// Told how far long work has come. It may throw, to end the work.
using ProgressCallback = std::function<void(uint64_t done, uint64_t total)>;

}  // namespace steptape
