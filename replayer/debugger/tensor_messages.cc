#include "replayer/debugger/tensor_messages.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/errors.h"

namespace steptape {
namespace {

// The dtype in which a tensor's numbers travel.
DType TravelsAs(DType dtype) {
  const DType number = NumberType(dtype);
  return number == DType::kUnknown || number > DType::kFloat64 ? DType::kFloat32 : number;
}

int32_t Saturated(uint64_t count) {
  return static_cast<int32_t>(std::min<uint64_t>(count, std::numeric_limits<int32_t>::max()));
}

// The server shows 0 where no number is finite, as it does when it computes statistics itself.
float Narrowed(double value) {
  constexpr double kLargest = std::numeric_limits<float>::max();
  return std::isnan(value) ? 0 : static_cast<float>(std::clamp(value, -kLargest, kLargest));
}

Bytes WidenedToFloat32(DType dtype, const Bytes& block) {
  std::vector<double> numbers(NumbersInBytes(dtype, block.size()));
  ToDoubles(dtype, block.data(), numbers.size(), numbers.data());
  const std::vector<float> floats(numbers.begin(), numbers.end());
  return {BytesOfElements(floats).begin(), BytesOfElements(floats).end()};
}

// A stream cannot be taken back, and one that stops short fails on the server. So damage must be found first.
Status CheckReadable(const Tensor& tensor) {
  if (!tensor.has_values()) return tensor.ReadValues().error();
  for (uint64_t i = 0; i < tensor.block_count(); ++i) STEPTAPE_TRY(tensor.ReadBlock(i));
  return {};
}

}  // namespace

debugger::DataType WireType(DType dtype) {
  static_assert(static_cast<int>(DType::kBool) == debugger::DT_BOOL &&
                static_cast<int>(DType::kFloat64) == debugger::DT_FLOAT64);
  return static_cast<debugger::DataType>(TravelsAs(dtype));
}

std::vector<int64_t> WireShape(DType dtype, Span<int64_t> shape) {
  std::vector<int64_t> dimensions(shape.begin(), shape.end());
  if (NumbersPerElement(dtype) == 2) dimensions.push_back(2);
  return dimensions;
}

debugger::TensorBase BaseMessage(const std::optional<Tensor>& tensor, std::optional<uint64_t> false_size) {
  debugger::TensorBase base;
  if (!tensor || tensor->summary() == nullptr) return base;
  const DType dtype = tensor->row().dtype;
  base.set_data_type(WireType(dtype));
  const uint64_t width = ElementSize(TravelsAs(dtype));
  const uint64_t count = false_size ? *false_size / width : tensor->summary()->count;
  for (const int64_t size : false_size ? std::vector{static_cast<int64_t>(count)} : WireShape(dtype, tensor->shape()))
    base.add_shape(size);
  base.set_data_size(static_cast<int64_t>(count * width));
  return base;
}

debugger::TensorSummary StatisticsMessage(const std::optional<Tensor>& tensor, std::optional<uint64_t> false_size) {
  debugger::TensorSummary message;
  if (!tensor || tensor->summary() == nullptr) return message;
  *message.mutable_tensor_base() = BaseMessage(tensor, false_size);
  const Summary& summary = *tensor->summary();
  debugger::Statistics& statistics = *message.mutable_statistics();
  statistics.set_is_bool(tensor->row().dtype == DType::kBool);
  statistics.set_max_value(Narrowed(summary.max));
  statistics.set_min_value(Narrowed(summary.min));
  statistics.set_avg_value(Narrowed(summary.mean));
  statistics.set_count(Saturated(summary.count));
  statistics.set_neg_zero_count(Saturated(summary.negative));
  statistics.set_pos_zero_count(Saturated(summary.positive()));
  statistics.set_nan_count(Saturated(summary.nan));
  statistics.set_neg_inf_count(Saturated(summary.negative_inf));
  statistics.set_pos_inf_count(Saturated(summary.positive_inf));
  statistics.set_zero_count(Saturated(summary.zero));
  return message;
}

Status WriteValues(const debugger::TensorProto& request, const std::optional<Tensor>& tensor,
                   const std::function<void(const debugger::TensorProto&)>& write) {
  debugger::TensorProto message;
  message.set_node_name(request.node_name());
  message.set_slot(request.slot());
  message.set_iter(request.iter());
  message.set_truncate(request.truncate());
  Status readable = tensor ? CheckReadable(*tensor) : Status();
  if (tensor && readable.ok()) {
    const DType dtype = tensor->row().dtype;
    message.set_data_type(WireType(dtype));
    for (const int64_t size : WireShape(dtype, tensor->shape())) message.add_dims(size);
    for (uint64_t i = 0; i < tensor->block_count(); ++i) {
      STEPTAPE_ASSIGN(Bytes block, tensor->ReadBlock(i));
      if (TravelsAs(dtype) != NumberType(dtype)) block = WidenedToFloat32(dtype, block);
      for (size_t done = 0; done < block.size(); done += kLargestPayload) {
        if (message.has_tensor_content()) write(message);  // Each is held back, because the last one is marked.
        message.set_tensor_content(block.data() + done, std::min(kLargestPayload, block.size() - done));
      }
    }
  }
  message.set_finished(true);
  write(message);
  return readable;
}

}  // namespace steptape
