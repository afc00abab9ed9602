#include "tools/convert/formats/dump_name.h"

#include <algorithm>
#include <limits>
#include <span>

#include "core/text.h"
#include "tools/convert/formats/array.h"

namespace steptape::convert {
namespace {

using Parts = std::span<const std::string_view>;

constexpr int64_t kLatestTime = std::numeric_limits<int64_t>::max() / 1000;

std::optional<int64_t> Natural(std::string_view text, int64_t limit) {
  const std::optional<int64_t> number = ParseInteger(text);
  return number && *number >= 0 && *number <= limit ? number : std::nullopt;
}

// The text that these parts of one string span.
std::string Spanned(Parts parts) {
  return {std::to_address(parts.front().begin()), std::to_address(parts.back().end())};
}

// The index of the last "input" or "output" that a slot follows, or 0.
size_t ReadSlot(Parts parts, DumpName& name) {
  for (size_t i = parts.size() - 1; i-- > 1;) {
    const std::optional<int64_t> slot = Natural(parts[i + 1], kMostSlots - 1);
    if (!slot || (parts[i] != "input" && parts[i] != "output")) continue;
    name.is_input = parts[i] == "input";
    name.slot = *slot;
    return i;
  }
  return 0;
}

// TYPE.OP.TASK.STREAM.TIME, where OP may have dots.
bool ReadOp(Parts parts, bool has_stream, DumpName& name) {
  const size_t numbers = has_stream ? 3 : 2;
  if (parts.size() < numbers + 2) return false;
  const Parts last = parts.last(numbers);
  const auto task = Natural(last.front(), std::numeric_limits<uint32_t>::max()),
             time = Natural(last.back(), kLatestTime);
  const auto stream =
      has_stream ? Natural(last[1], std::numeric_limits<uint32_t>::max()) : std::optional<int64_t>(kNoId);
  if (!task || !stream || !time) return false;
  name.type = parts.front();
  name.op = Spanned(parts.subspan(1, parts.size() - numbers - 1));
  name.task = *task;
  name.stream = *stream > std::numeric_limits<int32_t>::max() ? kNoId : static_cast<int32_t>(*stream);
  name.time_us = *time;
  return !name.type.empty() && !name.op.empty();
}

// Its op has no dots. A task of FFTS+ has four more numbers, and an old one no stream.
bool ReadBinaryOp(Parts parts, DumpName& name) {
  constexpr int64_t kEarliestTime = 1'000'000'000;  // Sets it apart from names like "model.ckpt.1.2".
  if (parts.size() == 9 && parts[5] == "4") parts = parts.first(5);
  return (parts.size() == 4 || parts.size() == 5) && ReadOp(parts, parts.size() == 5, name) &&
         name.time_us >= kEarliestTime;
}

// OP_output_SLOT_shape_D0_D1_DTYPE_FORMAT, with -- between scopes. MindSpore 1.2.
bool ReadRaw(std::string_view stem, DumpName& name) {
  const std::vector<std::string_view> all = Split(stem, "_");
  const size_t io = ReadSlot(all, name);
  if (io == 0 || all.size() < io + 5 || all[io + 2] != "shape") return false;
  size_t next = io + 3;
  for (; next < all.size(); ++next) {
    const std::optional<int64_t> size = ParseInteger(all[next]);
    if (!size) break;
    name.shape.push_back(*size);
  }
  if (next + 2 > all.size()) return false;
  if (name.shape == std::vector<int64_t>{0}) name.shape.clear();
  name.dtype = DTypeSpelled(all[next]);
  name.format = Spanned(Parts(all).subspan(next + 1));
  name.op = Spanned(Parts(all).first(io));
  for (size_t at = name.op.find("--"); at != std::string::npos; at = name.op.find("--", at))
    name.op.replace(at, 2, "/");
  const size_t leaf = name.op.rfind('/');
  name.type = leaf == std::string::npos ? "Parameter" : name.op.substr(leaf + 1, name.op.rfind("-op") - leaf - 1);
  return !name.op.empty();
}

}  // namespace

std::optional<DumpName> ParseDumpName(std::string_view file) {
  const std::vector<std::string_view> all = Split(file, ".");
  const std::string_view extension = all.back();
  const Parts stem = Parts(all).first(all.size() - 1);
  if (stem.empty()) return std::nullopt;
  DumpName name;
  bool read = false;
  if (extension == "npy" || extension == "json") {
    name.form = extension == "npy" ? DumpName::Form::kNpy : DumpName::Form::kOverflowJson;
    const size_t io = ReadSlot(stem, name);
    read = (ReadOp(stem.first(io), /*has_stream=*/true, name) || ReadBinaryOp(stem.first(io), name)) &&
           (extension == "npy" || name.is_overflow());
    if (read && io + 2 < stem.size()) name.format = stem[io + 2];
    if (read && io + 3 < stem.size()) name.dtype = DTypeSpelled(stem[io + 3]);
  } else if (extension == "bin") {
    name.form = DumpName::Form::kRaw;
    read = ReadRaw(Spanned(stem), name);
  } else {
    name.form = extension == "csv" ? DumpName::Form::kStatistics : DumpName::Form::kBinary;
    read = ReadBinaryOp(extension == "csv" ? stem : Parts(all), name);
  }
  if (!read) return std::nullopt;
  name.type = ValidUtf8(name.type);
  name.op = ValidUtf8(name.op);
  return name;
}

std::string Flattened(std::string_view name) {
  std::string flat(name);
  std::ranges::replace_if(
      flat, [](char c) { return c == '/' || c == '\\' || c == '.' || c == ' '; }, '_');
  return flat;
}

}  // namespace steptape::convert
