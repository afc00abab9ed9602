#include "tensors.h"

#include <c10/core/impl/VirtualGuardImpl.h>

namespace steptape::probe {

// Torch's own ops may need the GIL, which nothing may wait for while a tape is locked.
Bytes WithSignsResolved(const c10::TensorImpl& tensor) {
  const auto* first = static_cast<const uint8_t*>(tensor.data());
  Bytes bytes(first, first + (EndOf(tensor) - tensor.storage_offset()) * tensor.itemsize());
  const bool complex = c10::isComplexType(tensor.dtype().toScalarType());
  const size_t width = tensor.itemsize() / (complex ? 2 : 1);
  for (size_t number = 0; number < bytes.size() / width; ++number) {
    const bool conjugated = complex && tensor.is_conj() && number % 2 == 1;
    if (conjugated != tensor.is_neg()) bytes[(number + 1) * width - 1] ^= 0x80;
  }
  return bytes;
}

int32_t DTypeOf(const c10::TensorImpl& tensor) {
  switch (c10::typeMetaToScalarType(tensor.dtype())) {
    using enum c10::ScalarType;
    // clang-format off
    case Bool: return STEPTAPE_BOOL;
    case Char: return STEPTAPE_INT8;
    case Short: return STEPTAPE_INT16;
    case Int: return STEPTAPE_INT32;
    case Long: return STEPTAPE_INT64;
    case Byte: return STEPTAPE_UINT8;
    case UInt16: return STEPTAPE_UINT16;
    case UInt32: return STEPTAPE_UINT32;
    case UInt64: return STEPTAPE_UINT64;
    case Half: return STEPTAPE_FLOAT16;
    case Float: return STEPTAPE_FLOAT32;
    case Double: return STEPTAPE_FLOAT64;
    case BFloat16: return STEPTAPE_BFLOAT16;
    case Float8_e4m3fn: return STEPTAPE_FLOAT8_E4M3FN;
    case Float8_e5m2: return STEPTAPE_FLOAT8_E5M2;
    case Float8_e4m3fnuz: return STEPTAPE_FLOAT8_E4M3FNUZ;
    case Float8_e5m2fnuz: return STEPTAPE_FLOAT8_E5M2FNUZ;
    case Float8_e8m0fnu: return STEPTAPE_FLOAT8_E8M0FNU;
    case Float4_e2m1fn_x2: return STEPTAPE_FLOAT4_E2M1FN_X2;
    case ComplexFloat: return STEPTAPE_COMPLEX64;
    case ComplexDouble: return STEPTAPE_COMPLEX128;
    default: return 0;
      // clang-format on
  }
}

std::pair<const void*, uint32_t> StateOf(const c10::TensorImpl& tensor) {
  const c10::VariableVersion& counter = tensor.version_counter();
  return {WhyUnreadable(tensor) == nullptr ? tensor.data() : &tensor,
          counter.enabled() ? counter.current_version() : 0};
}

Extent ExtentOf(const c10::TensorImpl& tensor) {
  const auto width = static_cast<int64_t>(tensor.itemsize());
  return {tensor.storage_offset() * width, EndOf(tensor) * width, tensor.is_non_overlapping_and_dense()};
}

int64_t EndOf(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0 || tensor.is_contiguous()) return tensor.storage_offset() + tensor.numel();
  int64_t last = tensor.storage_offset();
  for (int64_t axis = 0; axis < tensor.dim(); ++axis) last += (tensor.sizes()[axis] - 1) * tensor.strides()[axis];
  return last + 1;
}

const char* WhyUnreadable(const c10::TensorImpl& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrappers({DispatchKey::Batched, DispatchKey::FuncTorchBatched,
                                           DispatchKey::FuncTorchGradWrapper, DispatchKey::Functionalize});
  if (tensor.is_python_dispatch()) return "it is a tensor subclass, which has no memory of its own";
  if (tensor.key_set().has_any(kWrappers)) return "a function transform wraps it";
  if (tensor.is_nested()) return "it is nested";
  if (tensor.is_quantized()) return "it is quantised";
  if (tensor.is_meta()) return "it is a meta tensor";
  if (tensor.is_sparse() || tensor.is_sparse_compressed()) return "it is sparse";
  if (!tensor.has_storage() || tensor.layout() != c10::kStrided) return "its layout is not strided";
  const c10::Storage& storage = tensor.unsafe_storage();
  // A zero tensor, or one that FSDP freed.
  if (tensor.numel() > 0 && (storage.data() == nullptr || EndOf(tensor) * tensor.itemsize() > storage.nbytes()))
    return "it has no storage";
  if (tensor.is_neg() && c10::isIntegralType(tensor.dtype().toScalarType(), true))
    return "it is a negated view of integers";
  return DTypeOf(tensor) == 0 ? "Steptape has no such dtype" : nullptr;
}

steptape_tensor ViewOf(const c10::TensorImpl& tensor) {
  steptape_tensor view = {};
  if (&tensor == c10::UndefinedTensorImpl::singleton()) {  // A result that nobody asked for. It keeps its slot.
    static constexpr int64_t kEmpty = 0;
    view.dtype = STEPTAPE_FLOAT32;
    view.ndim = 1;
    view.shape = &kEmpty;
    return view;
  }
  view.skipped = WhyUnreadable(tensor);
  if (view.skipped != nullptr) return view;
  view.data = tensor.data();
  view.dtype = DTypeOf(tensor);
  view.ndim = static_cast<int32_t>(tensor.dim());
  view.shape = tensor.sizes().data();
  view.strides = tensor.is_contiguous() ? nullptr : tensor.strides().data();
  return view;
}

c10::Stream CurrentStream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }

void* HandleOf(const c10::Stream& stream) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): under force_device_path, the id of the CPU's stream stands in.
  return stream.device().is_cpu() ? reinterpret_cast<void*>(stream.id()) : stream.native_handle();
}

}  // namespace steptape::probe
