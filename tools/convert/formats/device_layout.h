#pragma once

#include <optional>

#include "tools/convert/formats/array.h"

namespace steptape::convert {

// How a tensor lies on an Ascend device, and what is known of it on the host.
struct DeviceLayout {
  std::string format = {};  // Such as "NC1HWC0".
  std::optional<std::vector<int64_t>> host_shape = {};
  std::string host_format = {};  // NCHW, NHWC or HWCN, and the same with D. If it is another, the shapes decide.
  int64_t groups = 1;            // Of a convolution's filter.
};

// Whether elements lie in blocks, with padding between them.
bool IsBlocked(std::string_view format);

// The elements in host order and without padding. Fails if the layout is unknown, or does not fit the shapes.
Result<Array> ToHostLayout(const Array& device, const DeviceLayout& layout);

}  // namespace steptape::convert
