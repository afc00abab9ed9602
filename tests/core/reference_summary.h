#pragma once

#include <vector>

#include "core/bytes.h"
#include "core/summary/summary.h"

// The summary as docs/format.md defines it, one number at a time. It shares no code with the kernels.
namespace steptape::testing {

Bytes RowMajorBytes(const TensorView& view);
std::vector<long double> ReferenceNumbers(DType dtype, const Bytes& bytes);
uint64_t ReferenceFingerprint(DType dtype, const Bytes& bytes);
Summary ReferenceSummary(const TensorView& view);

}  // namespace steptape::testing
