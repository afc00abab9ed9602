#pragma once

#include <map>
#include <optional>

#include "tools/convert/formats/array.h"

// MindSpore's .ckpt, and safetensors.
namespace steptape::convert {

Status ReadCkpt(const Blob& file, const ArrayVisitor& visit);

// A larger tensor is written as several entries, each with the whole shape.
inline constexpr uint64_t kCkptSliceBytes = 512 << 20;
bool FitsCkpt(DType dtype);
// What comes before an entry's `size` bytes.
std::string CkptEntryHeader(std::string_view name, DType dtype, Span<int64_t> shape, uint64_t size);

bool IsSafetensors(ByteSpan start);
Status ReadSafetensors(const Blob& file, const ArrayVisitor& visit);

// "model" for model.safetensors.index.json, and "model.fp16" for model.safetensors.index.fp16.json. Nothing for a file
// that is no index.
std::optional<std::string> CheckpointOfIndex(std::string_view file_name);
// The files of a checkpoint, each with the names of its tensors.
using Shards = std::map<std::string, std::vector<std::string>>;
Result<Shards> ParseSafetensorsIndex(std::string_view contents);

struct SafetensorsEntry {
  std::string name;
  DType dtype;
  std::vector<int64_t> shape;
};
bool FitsSafetensors(DType dtype);
// What comes before the bytes of these tensors, which follow in this order.
std::string SafetensorsHeader(const std::vector<SafetensorsEntry>& entries);

}  // namespace steptape::convert
