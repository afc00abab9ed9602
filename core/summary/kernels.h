#pragma once

#include <cstddef>
#include <cstdint>

#include "core/summary/tally.h"
#include "steptape/dtype.h"

// The vector kernels behind Summarize, dispatched at run time. Each takes contiguous numbers of a real dtype, at any
// alignment. Packed numbers come in whole bytes.
namespace steptape::kernels {

// `first` is the row-major index of the first number, and a multiple of 1024.
Tally TallyNumbers(DType dtype, const uint8_t* numbers, size_t count, uint64_t first);

// The share of a fingerprint that these numbers make up. `first` is the row-major index of the first.
uint64_t Fingerprint(DType dtype, const uint8_t* numbers, size_t count, uint64_t first);

Distance Measure(DType dtype, const uint8_t* numbers, const uint8_t* previous, size_t count);

void Widen(DType dtype, const uint8_t* numbers, size_t count, double* out);

}  // namespace steptape::kernels
