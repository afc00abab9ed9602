#pragma once

#include "steptape/parallel_for.h"

namespace steptape::python {

// Runs work on the OpenMP threads of the PyTorch in this process. They are idle while a hook runs and have the tensor
// in their caches, whereas threads of our own would compete with them. Empty if PyTorch is not loaded or has no OpenMP.
ParallelFor TorchThreads();

}  // namespace steptape::python
