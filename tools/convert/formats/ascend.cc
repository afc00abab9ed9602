#include "tools/convert/formats/ascend.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "core/text.h"
#include "tools/convert/formats/proto.h"

namespace steptape::convert {
namespace {

using proto::NumberOf;
using proto::TextOf;

// By the device's numbers. What DTypeSpelled does not know is named in the reason for skipping it.
constexpr std::array<std::string_view, 43> kDTypes = {
    "undefined",     "float32",        "float16",     "int8",        "uint8",       "int16",       "uint16",
    "int32",         "int64",          "uint32",      "uint64",      "bool",        "float64",     "string",
    "dual_sub_int8", "dual_sub_uint8", "complex64",   "complex128",  "int8",        "int16",       "int32",
    "uint8",         "uint16",         "resource",    "string_ref",  "dual",        "variant",     "bfloat16",
    "int4",          "uint1",          "int2",        "uint2",       "complex32",   "hifloat8",    "float8_e5m2",
    "float8_e4m3fn", "float8_e8m0",    "float6_e3m2", "float6_e2m3", "float4_e2m1", "float4_e1m2", "hifloat4",
    "hifloat4_scale"};

// Those that are not listed hold their elements in row-major order, without padding.
std::string FormatName(int64_t number) {
  constexpr std::pair<int64_t, std::string_view> kFormats[] = {{0, "NCHW"},
                                                               {1, "NHWC"},
                                                               {3, "NC1HWC0"},
                                                               {4, "FRACTAL_Z"},
                                                               {5, "NC1C0HWPAD"},
                                                               {6, "NHWC1C0"},
                                                               {8, "FRACTAL_DECONV"},
                                                               {9, "C1HWNC0"},
                                                               {10, "FRACTAL_DECONV_TRANSPOSE"},
                                                               {11, "FRACTAL_DECONV_SP_STRIDE_TRANS"},
                                                               {12, "NC1HWC0_C04"},
                                                               {13, "FRACTAL_Z_C04"},
                                                               {15, "FRACTAL_DECONV_SP_STRIDE8_TRANS"},
                                                               {16, "HWCN"},
                                                               {17, "NC1KHKWHWC0"},
                                                               {25, "C1HWNCoC0"},
                                                               {27, "NDHWC"},
                                                               {28, "FRACTAL_ZZ"},
                                                               {29, "FRACTAL_NZ"},
                                                               {30, "NCDHW"},
                                                               {31, "DHWCN"},
                                                               {32, "NDC1HWC0"},
                                                               {33, "FRACTAL_Z_3D"},
                                                               {37, "FRACTAL_Z_3D_TRANSPOSE"},
                                                               {38, "FRACTAL_ZN_LSTM"},
                                                               {39, "FRACTAL_Z_G"},
                                                               {44, "FRACTAL_ZN_RNN"},
                                                               {48, "FRACTAL_Z_WINO"},
                                                               {49, "C1HWC0"}};
  const auto* found = std::ranges::find(kFormats, number & 0xff, [](const auto& format) { return format.first; });
  return std::string(found != std::end(kFormats) ? found->second : "ND");
}

// OpInput and OpOutput agree on fields 1 to 3, and on no later one.
struct Fields {
  uint32_t in_dump, size, host_shape, groups, original_op;
};
constexpr Fields kInput = {4, 5, 6, 7, 0}, kOutput = {3, 6, 7, 8, 4};

DeviceLayout LayoutOf(std::string_view operand, const Fields& fields) {
  DeviceLayout layout = {.format = FormatName(NumberOf(operand, 2)), .groups = NumberOf(operand, fields.groups, 1)};
  if (auto shape = proto::NumbersOf(TextOf(operand, fields.host_shape), 1); !shape.empty())
    layout.host_shape = std::move(shape);
  if (const std::string_view original = fields.original_op != 0 ? TextOf(operand, fields.original_op) : "";
      !original.empty())
    layout.host_format = FormatName(NumberOf(original, 4));
  return layout;
}

// Takes its bytes off the front of `rest`.
Result<Array> TakeArray(std::string_view operand, const Fields& fields, Blob& rest) {
  const auto size = static_cast<uint64_t>(NumberOf(operand, fields.size));
  if (size > rest.bytes.size()) return Invalid("it is cut short");
  const Blob data = rest.Part(0, size);
  rest = rest.Part(size, rest.bytes.size() - size);
  const auto code = static_cast<uint64_t>(NumberOf(operand, 1));
  const std::string name = code < kDTypes.size() ? std::string(kDTypes[code]) : fmt::format("number {}", code);
  if (DTypeSpelled(name) == DType::kUnknown) return Array::Skipped("its dtype is " + name);
  Result<Array> array = Array::Make(DTypeSpelled(name), proto::NumbersOf(TextOf(operand, 3), 1), data);
  if (!array.ok() && size == 0) return Array::Skipped("the device wrote no bytes for it");
  return array;
}

// Payloads have no marks between them, and the writer leaves out those that have no address. So in a file that is too
// short, no byte can be told to belong to any one tensor.
Status CheckSizes(std::string_view header, uint64_t available) {
  uint64_t total = 0;
  for (const Fields& fields : {kInput, kOutput}) {
    proto::ForEach(header, fields.in_dump, [&](std::string_view operand) {
      if (__builtin_add_overflow(total, static_cast<uint64_t>(NumberOf(operand, fields.size)), &total))
        total = ~uint64_t{0};
    });
  }
  return total <= available ? Status()
                            : Invalid("it is cut short: its tensors take {} bytes, and there are {}", total, available);
}

void Add(uint64_t stream, uint64_t task, std::vector<OverflowReport>& reports) {
  const OverflowReport report = {static_cast<int32_t>(stream & 0x7fffffff), static_cast<int64_t>(task & 0xffffffff)};
  if (std::ranges::count(reports, report) == 0) reports.push_back(report);
}

}  // namespace

Result<AscendDump> ParseAscendDump(const Blob& file) {
  if (file.bytes.size() < 8 || NumberAt<uint64_t>(file.bytes, 0) > file.bytes.size() - 8)
    return Invalid("it is {}", file.bytes.empty() ? "empty" : "cut short inside its header, or is no Ascend dump");
  const std::string_view header = file.text().substr(8, NumberAt<uint64_t>(file.bytes, 0));
  if (header.empty()) return Invalid("it is no Ascend dump");
  return proto::Guarded("Ascend dump", [&]() -> Result<AscendDump> {
    Blob rest = file.Part(8 + header.size(), file.bytes.size() - 8 - header.size());
    const Status whole = CheckSizes(header, rest.bytes.size());
    AscendDump dump = {ValidUtf8(TextOf(header, 6)), {}, {}, whole};
    for (const Fields* fields : {&kInput, &kOutput}) {
      proto::ForEach(header, fields->in_dump, [&](std::string_view operand) {
        Result<Array> array = whole.ok() ? TakeArray(operand, *fields, rest) : whole.error();
        if (!array.ok() && dump.damage.ok()) dump.damage = array.error();
        (fields == &kInput ? dump.inputs : dump.outputs)
            .push_back({array.ok() ? *std::move(array) : Array::Damaged(array.error()), LayoutOf(operand, *fields)});
      });
    }
    return dump;
  });
}

Result<std::vector<OverflowReport>> ParseOverflowPayload(ByteSpan payload) {
  constexpr uint32_t kNewerMagic = 0x5a5a5a5a;
  const bool newer = payload.size() >= 4 && NumberAt<uint32_t>(payload, 0) == kNewerMagic;
  if (payload.size() < (newer ? 48 : 1048)) return Invalid("its overflow record is cut short");
  const auto word = [&](size_t offset) { return NumberAt<uint64_t>(payload, offset); };
  std::vector<OverflowReport> reports;
  if (newer) {  // It is written only for the unit that overflowed, whose ids lie alike in all its forms.
    if (NumberAt<uint32_t>(payload, 8) != 0) Add(word(32), word(40), reports);
    return reports;
  }
  // Where the record and the status lie, for the DHA's and the L2's atomic add and for the AI core.
  for (const auto& [record, status] : {std::pair<size_t, size_t>(0, 512), {128, 768}, {256, 1040}}) {
    if (word(status) != 0) Add(word(record + 8), word(record + 16), reports);
  }
  return reports;
}

Result<std::vector<OverflowReport>> ParseOverflowJson(std::string_view text) try {
  const auto number = [](const nlohmann::json& value) {
    return value.is_string() ? std::strtoull(value.get_ref<const std::string&>().c_str(), nullptr, 0)
                             : value.get<uint64_t>();
  };
  STEPTAPE_ASSIGN(const std::vector<std::string> lines, DecodeLines(text));
  std::vector<OverflowReport> reports;
  for (const nlohmann::json& unit : nlohmann::json::parse(Join(lines, "\n"))) {
    if (unit.contains("status") && number(unit.at("status")) != 0)
      Add(number(unit.at("stream_id")), number(unit.at("task_id")), reports);
  }
  return reports;
} catch (const nlohmann::json::exception&) {
  return Invalid("it is cut short, or is no overflow report in JSON");
}

}  // namespace steptape::convert
