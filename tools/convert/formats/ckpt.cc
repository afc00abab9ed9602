#include <zlib.h>

#include <array>
#include <protozero/pbf_writer.hpp>

#include "core/strided.h"
#include "core/text.h"
#include "tools/convert/formats/checkpoints.h"
#include "tools/convert/formats/proto.h"

namespace steptape::convert {
namespace {

// The fields of Checkpoint, Value and Tensor.
constexpr uint32_t kValue = 1;
constexpr uint32_t kTag = 1, kTensor = 2;
constexpr uint32_t kDims = 1, kType = 2, kContent = 3;

// By dtype.
constexpr std::array<std::string_view, static_cast<size_t>(DType::kBFloat16) + 1> kTypeNames = {
    "",       "Bool",   "Int8",   "Int16",   "Int32",   "Int64",   "UInt8",
    "UInt16", "UInt32", "UInt64", "Float16", "Float32", "Float64", "BFloat16"};

// The entries of one tag that follow each other.
struct Slices {
  std::string_view tag = {}, type = {};
  std::vector<int64_t> dims = {};
  std::vector<std::string_view> contents = {};
  uint64_t size = 0;

  bool IsFull() const { return size >= ElementCount(dims).value_or(0) * ElementSize(DTypeSpelled(type)); }

  Result<Array> Join(const Blob& file) const {
    const DType dtype = DTypeSpelled(type);
    if (type.empty()) return Array::Skipped("it is a map parameter");
    if (dtype == DType::kUnknown) return Array::Skipped(fmt::format("its type is {:.20}", ValidUtf8(type)));
    const bool old_scalar = dims == std::vector<int64_t>{0} && size > 0;
    Blob data = file.Part(contents.front());
    if (contents.size() > 1) {
      Bytes joined;
      joined.reserve(size);
      for (const std::string_view content : contents) joined.insert(joined.end(), content.begin(), content.end());
      data = Blob::Own(std::move(joined));
    }
    return Array::Make(dtype, old_scalar ? std::vector<int64_t>() : dims, std::move(data));
  }
};

// Without its trailer, if it has one.
std::string_view Body(std::string_view file, Status& checksum) {
  constexpr std::string_view kMark = "crc_num";
  constexpr size_t kTrailerBytes = 17;
  if (file.size() < kTrailerBytes || !file.substr(file.size() - kTrailerBytes).starts_with(kMark)) return file;
  const std::string_view body = file.substr(0, file.size() - kTrailerBytes);
  const uint32_t stated = __builtin_bswap32(NumberAt<uint32_t>(BytesOfText(file), file.size() - 4));
  if (stated != crc32_z(0, BytesOfText(body).data(), body.size()))
    checksum = Invalid("it fails its checksum, so some of the values that were read from it are wrong");
  return body;
}

std::string FieldHeader(uint32_t field, uint64_t size) {
  std::string header;
  protozero::add_varint_to_buffer(&header, protozero::tag_and_type(field, protozero::pbf_wire_type::length_delimited));
  protozero::add_varint_to_buffer(&header, size);
  return header;
}

}  // namespace

Status ReadCkpt(const Blob& file, const ArrayVisitor& visit) {
  if (file.bytes.empty()) return Invalid("it is empty");
  if (file.text().starts_with("PK") || file.text().starts_with('\x80'))
    return Invalid("it is a PyTorch pickle, which is never loaded. Save it as safetensors");
  if (!file.text().starts_with('\x0a')) return Invalid("it is no MindSpore checkpoint, or is encrypted");
  Status failure;
  const std::string_view body = Body(file.text(), failure);
  Slices slices;
  const auto finish = [&] {
    if (slices.contents.empty()) return;
    const Result<Array> array = slices.Join(file);
    const std::string name = ValidUtf8(slices.tag);
    visit(name, array.ok() ? *array : Array::Skipped(array.error().message));
    if (!array.ok() && failure.ok()) failure = Within(name, array.error());
    slices = {};
  };
  const Status parsed = proto::Guarded("MindSpore checkpoint", [&] {
    proto::ForEach(body, kValue, [&](std::string_view value) {
      const std::string_view tag = proto::TextOf(value, kTag), tensor = proto::TextOf(value, kTensor);
      if (tag != slices.tag || (slices.IsFull() && DTypeSpelled(slices.type) != DType::kUnknown)) finish();
      if (slices.contents.empty()) slices = {tag, proto::TextOf(tensor, kType), proto::NumbersOf(tensor, kDims)};
      slices.size += slices.contents.emplace_back(proto::TextOf(tensor, kContent)).size();
    });
    return Status();
  });
  const std::string last = ValidUtf8(slices.tag);
  finish();
  if (parsed.ok()) return failure;
  return last.empty() ? parsed.error() : Invalid("it is cut short or damaged after its tensor {}", last);
}

bool FitsCkpt(DType dtype) { return static_cast<size_t>(dtype) < kTypeNames.size(); }

std::string CkptEntryHeader(std::string_view name, DType dtype, Span<int64_t> shape, uint64_t size) {
  std::string tensor;
  protozero::pbf_writer writer(tensor);
  for (const int64_t dimension : shape) writer.add_int64(kDims, dimension);
  writer.add_string(kType, std::string(kTypeNames.at(static_cast<size_t>(dtype))));
  tensor += FieldHeader(kContent, size);
  const std::string value =
      FieldHeader(kTag, name.size()).append(name) + FieldHeader(kTensor, tensor.size() + size) + tensor;
  return FieldHeader(kValue, value.size() + size) + value;
}

}  // namespace steptape::convert
