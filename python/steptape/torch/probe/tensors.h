#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <vector>

#include "recorder_c.h"

namespace steptape::probe {

using Bytes = std::vector<uint8_t>;

// The bytes of its storage from a tensor's first to its last. A dense one has no holes.
struct Extent {
  int64_t begin;
  int64_t end;
  bool dense;

  int64_t size() const { return end - begin; }
  bool Overlaps(const Extent& other) const { return begin < other.end && other.begin < end; }
  bool Spans(const Extent& other) const { return begin <= other.begin && other.end <= end; }
  bool operator==(const Extent&) const = default;
};
Extent ExtentOf(const c10::TensorImpl& tensor);

// Whether its memory holds just its elements, in their order.
inline bool IsPlain(const c10::TensorImpl& tensor) {
  return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
}

// Whether it is an argument that was left out, or stands for a Python number.
inline bool IsNoTensor(const c10::TensorImpl& tensor) {
  return &tensor == c10::UndefinedTensorImpl::singleton() || tensor.is_wrapped_number();
}

template <typename Visit>
void ForEachTensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) return visit(value.toTensor());
  if (!value.isList()) return;
  for (const c10::IValue& item : value.toListRef()) ForEachTensor(item, visit);
}

// 0 for one that Steptape does not have.
int32_t DTypeOf(const c10::TensorImpl& tensor);

// The place in its storage, in elements, that follows the last one of a strided tensor.
int64_t EndOf(const c10::TensorImpl& tensor);

// Why its elements cannot be read from its storage, or null if they can.
const char* WhyUnreadable(const c10::TensorImpl& tensor);

// The result points into `tensor`, or into a copy that is added to `copies`. One on a device is deferred.
steptape_tensor ViewOf(const c10::TensorImpl& tensor, bool defer_cpu_tensors, std::vector<Bytes>& copies);

// The device's current stream.
int32_t StreamOf(c10::Device device);

}  // namespace steptape::probe
