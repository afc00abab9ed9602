#pragma once

#include <ATen/core/Tensor.h>

#include "recorder_c.h"

namespace steptape::probe {

// Why its elements cannot be read from its storage, or null if they can.
const char* WhyUnreadable(const c10::TensorImpl& tensor);

// The result points into `tensor`, or into a copy that is added to `copies`. One on a device is deferred.
steptape_tensor ViewOf(c10::TensorImpl& tensor, bool defer_cpu_tensors, std::vector<at::Tensor>& copies);

// The device's current stream.
int32_t StreamOf(c10::Device device);

}  // namespace steptape::probe
