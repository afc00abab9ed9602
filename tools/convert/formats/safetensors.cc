#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/errors.h"
#include "core/numbers.h"
#include "core/strided.h"
#include "core/text.h"
#include "tools/convert/formats/checkpoints.h"

namespace steptape::convert {
namespace {

using Json = nlohmann::json;

constexpr uint64_t kLargestHeader = 100'000'000;  // The format's own limit.

// By dtype. The others have no code.
constexpr std::array<std::string_view, static_cast<size_t>(kLastDType) + 1> kSafetensorsCodes = {
    "",    "BOOL", "I8",      "I16",     "I32", "I64", "U8",          "U16",         "U32",     "U64", "F16", "F32",
    "F64", "BF16", "F8_E4M3", "F8_E5M2", "C64", "",    "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0", "",    "F4"};

struct Described {
  std::array<uint64_t, 2> offsets;
  std::string name;
  std::string code;
  std::vector<int64_t> shape;
};

Result<std::vector<Described>> ParseHeader(std::string_view text) try {
  std::vector<Described> all;
  const Json header = Json::parse(text);
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    all.push_back({entry.at("data_offsets").get<std::array<uint64_t, 2>>(), name, entry.at("dtype").get<std::string>(),
                   entry.at("shape").get<std::vector<int64_t>>()});
  }
  std::ranges::stable_sort(all, {}, &Described::offsets);
  return all;
} catch (const Json::exception&) {
  return Invalid("its header is damaged");
}

// The format counts 4-bit numbers, where PyTorch counts their pairs. Rows that end inside a byte cannot stay packed.
Result<Array> Float4Array(std::vector<int64_t> shape, const Blob& data) {
  if (!shape.empty() && shape.back() % 2 == 0) {
    shape.back() /= 2;
    return Array::Make(DType::kFloat4E2M1FnX2, std::move(shape), data);
  }
  Bytes numbers(2 * data.bytes.size());
  UnpackFloat4(data.bytes.data(), numbers.size(), numbers.data());
  return Array::Make(DType::kFloat4E2M1Fn, std::move(shape), Blob::Own(std::move(numbers)));
}

std::vector<int64_t> StatedShape(DType dtype, std::vector<int64_t> shape) {
  if (!IsPacked(dtype)) return shape;
  if (shape.empty()) shape.push_back(1);
  shape.back() *= 2;
  return shape;
}

Result<Array> ArrayOf(const Described& described, const Blob& data) {
  const auto [begin, end] = described.offsets;
  if (begin > end) return Invalid("its offsets are reversed");
  if (end > data.bytes.size()) return Invalid("the file is cut short before its end");
  const auto* code = std::ranges::find(kSafetensorsCodes, described.code);
  if (code == kSafetensorsCodes.end() || code->empty())
    return Array::Skipped(fmt::format("its dtype is {:.20}", described.code));
  const auto dtype = static_cast<DType>(code - kSafetensorsCodes.begin());
  const Blob own = data.Part(begin, end - begin);
  return IsPacked(dtype) ? Float4Array(described.shape, own) : Array::Make(dtype, described.shape, own);
}

}  // namespace

bool IsSafetensors(ByteSpan start) {
  return start.size() > 8 && start[8] == '{' && NumberAt<uint64_t>(start, 0) <= kLargestHeader;
}

Status ReadSafetensors(const Blob& file, const ArrayVisitor& visit) {
  if (!IsSafetensors(file.bytes)) return Invalid("it is {}", file.bytes.empty() ? "empty" : "no safetensors file");
  const uint64_t start = 8 + NumberAt<uint64_t>(file.bytes, 0);
  if (start > file.bytes.size()) return Invalid("it is cut short, inside its header");
  STEPTAPE_ASSIGN(const std::vector<Described> all, ParseHeader(file.text().substr(8, start - 8)));
  const Blob data = file.Part(start, file.bytes.size() - start);
  Status first_failure;
  for (const Described& described : all) {
    const Result<Array> array = ArrayOf(described, data);
    visit(described.name, array.ok() ? *array : Array::Skipped(array.error().message));
    if (!array.ok() && first_failure.ok()) first_failure = Within(described.name, array.error());
  }
  return first_failure;
}

std::optional<std::string> CheckpointOfIndex(std::string_view file_name) {
  constexpr std::string_view kMiddle = ".safetensors.index", kEnd = ".json";
  const size_t middle = file_name.rfind(kMiddle);
  if (middle == std::string_view::npos || !file_name.ends_with(kEnd)) return std::nullopt;
  file_name.remove_suffix(kEnd.size());
  return std::string(file_name.substr(0, middle)).append(file_name.substr(middle + kMiddle.size()));
}

Result<Shards> ParseSafetensorsIndex(std::string_view contents) try {
  STEPTAPE_ASSIGN(const std::vector<std::string> lines, DecodeLines(contents));
  const Json index = Json::parse(Join(lines, "\n"));
  Shards shards;
  for (const auto& [tensor, file] : index.at("weight_map").get<std::map<std::string, std::string>>())
    shards[file].push_back(tensor);
  return shards;
} catch (const Json::exception&) {
  return Invalid("it is cut short, or is no index with a weight_map");
}

bool FitsSafetensors(DType dtype) { return !kSafetensorsCodes.at(static_cast<size_t>(dtype)).empty(); }

std::string SafetensorsHeader(const std::vector<SafetensorsEntry>& entries) {
  Json header = {{"__metadata__", {{"format", "pt"}}}};  // Transformers refuses a file without it.
  uint64_t offset = 0;
  for (const auto& [name, dtype, shape] : entries) {
    const uint64_t end = offset + ElementCount(shape).value_or(0) * ElementSize(dtype);
    header[name] = {{"dtype", kSafetensorsCodes.at(static_cast<size_t>(dtype))},
                    {"shape", StatedShape(dtype, shape)},
                    {"data_offsets", {offset, end}}};
    offset = end;
  }
  std::string text = header.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
  text.append(-text.size() % 8, ' ');
  const uint64_t length = text.size();
  return std::string(BytesOf(length).begin(), BytesOf(length).end()) + text;
}

}  // namespace steptape::convert
