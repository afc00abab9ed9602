#include "replayer/trace/slice.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "core/errors.h"
#include "core/strided.h"
#include "core/text.h"
#include "schema/limits.h"

namespace steptape {
namespace {

Result<Range> ParseRange(std::string_view text, int64_t size) {
  const std::vector<std::string_view> parts = Split(text, ":");
  std::array<std::optional<int64_t>, 3> numbers;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i < numbers.size() && parts.size() > 1 && Trim(parts[i]).empty()) continue;
    if (i < numbers.size()) numbers[i] = ParseInteger(Trim(parts[i]));
    if (i >= numbers.size() || !numbers[i]) return Invalid("'{}' is not an index or START:STOP:STEP", text);
  }
  const auto from_start = [size](int64_t index) { return index < 0 ? index + size : index; };
  if (parts.size() == 1) {
    const int64_t index = from_start(*numbers[0]);
    if (index < 0 || index >= size) return Invalid("index {} is outside a dimension of {}", *numbers[0], size);
    return Range{index, 1, 1, true};
  }
  const int64_t stride = std::min<int64_t>(numbers[2].value_or(1), kMaxElements);
  if (stride < 1) return Invalid("the step in '{}' is not positive", text);
  const int64_t first = std::clamp<int64_t>(from_start(numbers[0].value_or(0)), 0, size);
  const int64_t stop = std::clamp<int64_t>(from_start(numbers[1].value_or(size)), first, size);
  return Range{first, (stop - first + stride - 1) / stride, stride, false};
}

}  // namespace

Result<std::vector<Range>> ParseSlice(std::string_view text, Span<int64_t> shape) {
  std::string_view inner = Trim(text);
  if (inner.starts_with('[') && inner.ends_with(']')) inner = Trim(inner.substr(1, inner.size() - 2));
  std::vector<std::string_view> parts = inner.empty() ? std::vector<std::string_view>() : Split(inner, ",");
  if (auto dots = std::ranges::find(parts, "...", Trim); dots != parts.end()) {
    dots = parts.erase(dots);
    parts.insert(dots, shape.size() - std::min(shape.size(), parts.size()), ":");
  }
  if (parts.size() > shape.size()) return Invalid("bad slice '{}': the tensor's shape is {}", text, FormatShape(shape));
  std::vector<Range> ranges;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    const Result<Range> range = ParseRange(axis < parts.size() ? Trim(parts[axis]) : ":", shape[axis]);
    if (!range.ok()) return Within(fmt::format("bad slice '{}'", text), range.error());
    ranges.push_back(*range);
  }
  return ranges;
}

Result<ElementReader::Element> ElementReader::Read(uint64_t index) {
  const DType dtype = tensor_.row().dtype;
  const uint64_t offset = index * ElementSize(dtype);
  if (block_index_ != offset / kValueBlockBytes) {
    STEPTAPE_ASSIGN(block_, tensor_.ReadBlock(offset / kValueBlockBytes));
    block_index_ = offset / kValueBlockBytes;
  }
  const uint8_t* bytes = block_.data() + offset % kValueBlockBytes;
  if (dtype == DType::kInt64 || dtype == DType::kUInt64) {  // A double would round them.
    uint64_t bits = 0;
    std::memcpy(&bits, bytes, sizeof(bits));
    return dtype == DType::kInt64 ? Element(static_cast<int64_t>(bits)) : Element(bits);
  }
  std::array<double, 2> numbers{};
  ToDoubles(NumberType(dtype), bytes, NumbersPerElement(dtype), numbers.data());
  if (IsComplex(dtype)) return Element(Complex{numbers[0], numbers[1]});
  if (IsPacked(dtype)) return Element(Packed{numbers[0], numbers[1]});
  if (dtype == DType::kBool) return Element(numbers[0] != 0);
  return dtype < DType::kFloat16 ? Element(static_cast<int64_t>(numbers[0])) : Element(numbers[0]);
}

}  // namespace steptape
