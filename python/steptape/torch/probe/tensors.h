#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/UndefinedTensorImpl.h>

#include <vector>

#include "probe.h"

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

// Its address and its version, one of which changes with most writes.
std::pair<const void*, uint32_t> StateOf(const c10::TensorImpl& tensor);

// 0 for one that Steptape does not have.
int32_t DTypeOf(const c10::TensorImpl& tensor);

// The place in its storage, in elements, that follows the last one of a strided tensor.
int64_t EndOf(const c10::TensorImpl& tensor);

// Why its elements cannot be read from its storage, or null if they can.
const char* WhyUnreadable(const c10::TensorImpl& tensor);

// 0 for the host's summarizer, a STEPTAPE_DEVICE_ constant, or -1 if none can read it.
inline int32_t SummarizerOf(const c10::TensorImpl& tensor, const Summarizers& summarizers) {
  if (tensor.is_cpu()) return summarizers.cpu;
  return tensor.is_cuda() ? summarizers.cuda : tensor.is_xpu() ? STEPTAPE_DEVICE_OTHER : -1;
}

// The result points into `tensor`. For a conjugate or negated view, it says nothing of the signs.
steptape_tensor ViewOf(const c10::TensorImpl& tensor);
// The memory of such a view in host memory, with the signs that it stands for.
Bytes WithSignsResolved(const c10::TensorImpl& tensor);

c10::Stream CurrentStream(c10::Device device);
// A cudaStream_t, for a stream of the CUDA summarizer.
void* HandleOf(const c10::Stream& stream);

}  // namespace steptape::probe
