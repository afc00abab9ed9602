#pragma once

#include <c10/core/UndefinedTensorImpl.h>

#include <vector>

#include "recorder_c.h"

namespace steptape::probe {

using Bytes = std::vector<uint8_t>;

// The place in its storage, in elements, that follows the last one of a strided tensor.
int64_t EndOf(const c10::TensorImpl& tensor);

// Why its elements cannot be read from its storage, or null if they can.
const char* WhyUnreadable(const c10::TensorImpl& tensor);

// The result points into `tensor`, or into a copy that is added to `copies`. One on a device is deferred.
steptape_tensor ViewOf(const c10::TensorImpl& tensor, bool defer_cpu_tensors, std::vector<Bytes>& copies);

// The device's current stream.
int32_t StreamOf(c10::Device device);

}  // namespace steptape::probe
