#pragma once

#include <cstddef>
#include <functional>

namespace steptape {

// Lends Steptape the host's thread pool. It calls `task(i)` once for each i below `count`, in any order and on any
// threads, and returns when all have finished. Results do not depend on how it shares them out.
using ParallelFor = std::function<void(size_t count, const std::function<void(size_t)>& task)>;

}  // namespace steptape
