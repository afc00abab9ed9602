#pragma once

#include "tools/convert/formats/array.h"

namespace steptape::convert {

bool IsNpy(ByteSpan start);
// Objects, text and records come back as skipped: nothing is ever unpickled.
Result<Array> ParseNpy(const Blob& file);
// Visits each array as `name`. A file has several if numpy.save was given it several times.
Status ReadNpy(Blob file, const std::string& name, const ArrayVisitor& visit);
Status ReadNpz(const Blob& file, const ArrayVisitor& visit);

// The dtype in which a file holds these numbers: their own, or float32 for those that NumPy lacks.
DType NpyDType(DType dtype);
// What comes before the elements, for such a dtype.
std::string NpyHeader(DType dtype, Span<int64_t> shape);

}  // namespace steptape::convert
