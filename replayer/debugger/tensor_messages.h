#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "debug_grpc.pb.h"
#include "replayer/trace/step.h"

// Tensors as the server reads them. It lacks bfloat16 and fp8, which are widened to float32, and complex numbers, which
// get a last dimension of 2. Each function takes nothing for a tensor that the trace does not have.
namespace steptape {

// The server refuses messages over 4 MiB.
inline constexpr size_t kLargestPayload = 3 << 20;

debugger::DataType WireType(DType dtype);
std::vector<int64_t> WireShape(DType dtype, Span<int64_t> shape);

// With `false_size` they make it out to be a vector of so many bytes.
debugger::TensorBase BaseMessage(const std::optional<Tensor>& tensor, std::optional<uint64_t> false_size);
debugger::TensorSummary StatisticsMessage(const std::optional<Tensor>& tensor, std::optional<uint64_t> false_size);

// Answers one request for values, with one block in memory at a time. If they cannot be read the request is still
// answered, as for a missing tensor, and the error comes back.
Status WriteValues(const debugger::TensorProto& request, const std::optional<Tensor>& tensor,
                   const std::function<void(const debugger::TensorProto&)>& write);

}  // namespace steptape
