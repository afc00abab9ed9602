#include "tools/convert/formats/npy.h"

#include <zip.h>

#include <algorithm>
#include <array>
#include <optional>

#include "core/errors.h"
#include "core/text.h"

namespace steptape::convert {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// By dtype. The others have no code.
constexpr std::array<std::string_view, static_cast<size_t>(kLastDType) + 1> kCodes = {
    "", "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "", "", "", "c8", "c16"};

DType DTypeOfCode(std::string_view code) {
  if (code == "E2" || code == "V2") return DType::kBFloat16;  // As MindSpore and ml_dtypes write it.
  if (code == "f1") return DType::kFloat8E5M2;                // The other 1-byte dtypes of ml_dtypes all become V1.
  const auto* found = std::ranges::find(kCodes, code);
  return found == kCodes.end() ? DType::kUnknown : static_cast<DType>(found - kCodes.begin());
}

// The rest of the header's dictionary, from a key's value on.
std::string_view ValueOf(std::string_view header, std::string_view key) {
  const size_t colon = header.find(':', header.find(key));
  return colon == std::string_view::npos ? "" : Trim(header.substr(colon + 1));
}

std::optional<std::vector<int64_t>> ParseTuple(std::string_view text) {
  const size_t end = text.find(')');
  if (!text.starts_with('(') || end == std::string_view::npos) return std::nullopt;
  std::vector<int64_t> numbers;
  for (const std::string_view item : Split(text.substr(1, end - 1), ", L")) {  // Python 2 wrote 3L.
    if (item.empty()) continue;
    const std::optional<int64_t> number = ParseInteger(item);
    if (!number) return std::nullopt;
    numbers.push_back(*number);
  }
  return numbers;
}

Blob ByteSwapped(const Array& array) {
  Bytes swapped(array.data.bytes.begin(), array.data.bytes.end());
  const auto width = static_cast<ptrdiff_t>(ElementSize(NumberType(array.dtype)));
  for (auto number = swapped.begin(); number != swapped.end(); number += width) std::reverse(number, number + width);
  return Blob::Own(std::move(swapped));
}

struct ZipCloser {
  void operator()(zip_t* archive) const { zip_discard(archive); }
  void operator()(zip_file_t* member) const { zip_fclose(member); }
};

Result<std::unique_ptr<zip_t, ZipCloser>> OpenZip(ByteSpan bytes) {
  zip_source_t* source = zip_source_buffer_create(bytes.data(), bytes.size(), /*freep=*/0, nullptr);
  if (source == nullptr) throw std::bad_alloc();
  zip_error_t error;
  zip_error_init(&error);
  std::unique_ptr<zip_t, ZipCloser> archive(zip_open_from_source(source, ZIP_RDONLY, &error));
  const std::string cause = archive != nullptr ? "" : zip_error_strerror(&error);
  zip_error_fini(&error);
  if (archive != nullptr) return archive;
  zip_source_free(source);
  return Invalid("it is cut short, or is no .npz file: {}", cause);
}

// The buffer grows with what is really there, whatever size the archive claims, and not far beyond the array.
Result<Array> ReadMember(zip_t* archive, zip_uint64_t index) {
  const std::unique_ptr<zip_file_t, ZipCloser> member(zip_fopen_index(archive, index, 0));
  if (member == nullptr) return Invalid("{}", zip_strerror(archive));
  Bytes bytes;
  std::array<uint8_t, 1 << 16> piece;
  size_t next_look = 1;
  while (const zip_int64_t count = zip_fread(member.get(), piece.data(), piece.size())) {
    if (count < 0) return Invalid("it is damaged: {}", zip_file_strerror(member.get()));
    if (bytes.size() >= next_look) {
      if (ParseNpy({bytes}).ok()) break;
      next_look = 2 * bytes.size();
    }
    bytes.insert(bytes.end(), piece.begin(), piece.begin() + count);
    if (bytes.size() >= kMagic.size() && !IsNpy(bytes)) break;
  }
  return ParseNpy(Blob::Own(std::move(bytes)));
}

// The array that `file` starts with. `size` is the bytes that it takes, or for a skipped one those of its header.
Result<Array> FirstArray(const Blob& file, size_t& size) {
  if (file.bytes.empty()) return Invalid("it is empty");
  if (!kMagic.starts_with(file.text().substr(0, kMagic.size()))) return Invalid("it is no .npy file");
  const Error cut = Invalid("it is cut short, inside its header");
  if (file.bytes.size() < 12) return cut;
  const int version = file.bytes[6];
  if (version < 1 || version > 3) return Invalid("it is of .npy version {}, and the last that is known is 3", version);
  const size_t start = version == 1 ? 10 : 12;
  const size_t length = version == 1 ? NumberAt<uint16_t>(file.bytes, 8) : NumberAt<uint32_t>(file.bytes, 8);
  if (length > file.bytes.size() - start) return cut;
  size = start + length;

  const std::string_view header = file.text().substr(start, length), description = ValueOf(header, "descr");
  if (description.starts_with('[')) return Array::Skipped("it holds records");
  const std::optional<std::vector<int64_t>> shape = ParseTuple(ValueOf(header, "shape"));
  const size_t closing = description.find_first_of("'\"", 1);
  if (!shape || closing == std::string_view::npos) return Invalid("its header is damaged");
  const std::string_view written = description.substr(1, closing - 1);
  const DType dtype = DTypeOfCode(written.substr(written.find_first_of("<>|=") == 0 ? 1 : 0));
  if (dtype == DType::kUnknown) return Array::Skipped(fmt::format("its dtype is {:.20}", ValidUtf8(written)));

  STEPTAPE_ASSIGN(Array array, Array::Make(dtype, *shape, file.Part(size, file.bytes.size() - size)));
  size += array.data.bytes.size();
  if (written.starts_with('>')) array.data = ByteSwapped(array);
  if (ValueOf(header, "fortran_order").starts_with("True")) {
    for (int64_t stride = 1; const int64_t extent : array.shape)
      array.strides.push_back(std::exchange(stride, stride * extent));
  }
  return array;
}

}  // namespace

bool IsNpy(ByteSpan start) { return Blob{start}.text().starts_with(kMagic); }

Result<Array> ParseNpy(const Blob& file) {
  size_t size = 0;
  return FirstArray(file, size);
}

Status ReadNpy(Blob file, const std::string& name, const ArrayVisitor& visit) {
  for (size_t number = 1, size = 0;; ++number) {
    const Result<Array> array = FirstArray(file, size);
    visit(name, array.ok() ? *array : Array::Skipped(array.error().message));
    if (!array.ok()) return number == 1 ? array.error() : Within(fmt::format("array {}", number), array.error());
    file = file.Part(size, file.bytes.size() - size);
    if (!array->skipped.empty() && file.text().find(kMagic) != std::string_view::npos)
      return Invalid("more arrays follow array {}, whose end is not known: {}", number, array->skipped);
    if (!array->skipped.empty() || file.bytes.empty()) return {};
    if (!IsNpy(file.bytes)) return Invalid("it ends in {} of no array", Counted(file.bytes.size(), "byte"));
  }
}

Status ReadNpz(const Blob& file, const ArrayVisitor& visit) {
  if (file.bytes.empty()) return Invalid("it is empty");
  STEPTAPE_ASSIGN(const auto archive, OpenZip(file.bytes));
  Status first_failure;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i) {
    const char* stored_name = zip_get_name(archive.get(), i, ZIP_FL_ENC_RAW);
    std::string name = ValidUtf8(stored_name != nullptr ? stored_name : "");
    if (name.ends_with('/')) continue;
    if (name.ends_with(".npy")) name.resize(name.size() - 4);
    const Result<Array> array = ReadMember(archive.get(), i);
    visit(name, array.ok() ? *array : Array::Skipped(array.error().message));
    if (!array.ok() && first_failure.ok()) first_failure = Within(name, array.error());
  }
  return first_failure;
}

DType NpyDType(DType dtype) { return kCodes.at(static_cast<size_t>(dtype)).empty() ? DType::kFloat32 : dtype; }

std::string NpyHeader(DType dtype, Span<int64_t> shape) {
  std::string sizes;
  for (const int64_t size : shape) sizes += fmt::format("{},", size);
  std::string text = fmt::format("{{'descr': '{}{}', 'fortran_order': False, 'shape': ({}), }}",
                                 ElementSize(dtype) == 1 ? '|' : '<', kCodes.at(static_cast<size_t>(dtype)), sizes);
  text.append(63 - (10 + text.size()) % 64, ' ').push_back('\n');
  const std::array<char, 4> version_and_length = {1, 0, static_cast<char>(text.size()),
                                                  static_cast<char>(text.size() >> 8)};
  return std::string(kMagic).append(version_and_length.data(), version_and_length.size()).append(text);
}

}  // namespace steptape::convert
