#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"
#include "steptape/tensor_view.h"

// Other tools' file formats. The parsers take any bytes, and their errors give the cause without the file's name.
namespace steptape::convert {

// Bytes, and whatever keeps them valid.
struct Blob {
  static Blob Own(Bytes owned);
  // A large file is mapped, so that it may exceed the memory.
  static Result<Blob> Read(const std::string& path);

  // Requires that it has them.
  Blob Part(uint64_t offset, uint64_t size) const { return {bytes.subspan(offset, size), owner}; }
  Blob Part(std::string_view inside) const { return {BytesOfText(inside), owner}; }
  std::string_view text() const { return {reinterpret_cast<const char*>(bytes.data()), bytes.size()}; }

  ByteSpan bytes = {};
  std::shared_ptr<const void> owner = {};
};

// A tensor from a file.
struct Array {
  // Fails unless the shape is valid and `data` has its elements. It may have more.
  static Result<Array> Make(DType dtype, std::vector<int64_t> shape, Blob data);
  static Array Skipped(std::string why) { return {.skipped = std::move(why)}; }
  static Array Damaged(const Error& cause) {
    return {.skipped = "its file is damaged: " + cause.message, .damaged = true};
  }

  TensorView view() const { return {data.bytes.data(), dtype, shape, strides, skipped}; }

  DType dtype = DType::kUnknown;
  std::vector<int64_t> shape = {};
  std::vector<int64_t> strides = {};  // Empty for row-major.
  Blob data = {};
  std::string skipped = {};  // Why it has no numbers that a trace could hold.
  bool damaged = false;
};

// For files of many tensors. A reader that fails has first visited all that it could read.
using ArrayVisitor = std::function<void(const std::string& name, const Array& array)>;

// Any tool's spelling, such as float32, Float32, kNumberTypeFloat32 or DT_FLOAT.
DType DTypeSpelled(std::string_view name);

// A number that may be unaligned. Requires that `bytes` has it.
template <typename T>
T NumberAt(ByteSpan bytes, size_t offset) {
  T number;
  std::copy_n(bytes.subspan(offset, sizeof(T)).data(), sizeof(T), reinterpret_cast<uint8_t*>(&number));
  return number;
}

}  // namespace steptape::convert
