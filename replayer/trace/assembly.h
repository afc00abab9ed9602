#pragma once

#include <functional>

#include "core/bytes.h"
#include "core/placement.h"

namespace steptape {

// Builds a whole tensor's values in row-major order, by concatenating, picking and reducing its parts. `read` gives the
// part at an index of the mesh, in the shape that the placement gives it. Of replicas it takes the first that `read`
// has.
//
// Operands are reduced in the mesh's order. Floats are reduced in float64, and rounded once for each axis.
Result<Bytes> Assemble(const Placement& placement, DType dtype, Span<int64_t> whole_shape,
                       const std::function<Result<Bytes>(uint32_t index)>& read);

}  // namespace steptape
