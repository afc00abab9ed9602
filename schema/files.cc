#include "schema/files.h"

#include <cstddef>
#include <limits>

#include "core/errors.h"
#include "core/hash.h"
#include "core/text.h"

namespace steptape {
namespace {

// The first byte is not ASCII, and a line-ending conversion changes the last two.
constexpr std::array<uint8_t, 8> kMagic = {0x89, 'S', 'T', 'A', 'P', 'E', '\r', '\n'};
constexpr std::array<std::string_view, 5> kExtensions = {"steps", "values", "rollup64", "rollup4096", "journal"};

uint64_t ChecksumOf(const FileHeader& header) {
  return Checksum(BytesOf(header).first(offsetof(FileHeader, checksum)));
}

std::optional<uint32_t> NumberAfter(std::string_view prefix, std::string_view text) {
  const std::optional<int64_t> number =
      text.starts_with(prefix) ? ParseInteger(text.substr(prefix.size())) : std::nullopt;
  if (!number || *number < 0 || *number > std::numeric_limits<int32_t>::max()) return std::nullopt;
  return static_cast<uint32_t>(*number);
}

}  // namespace

std::string Format(const FileName& name) {
  return fmt::format("rank{}-attempt{}-{:06}.{}", name.id.rank, name.id.attempt, name.id.segment,
                     kExtensions.at(static_cast<size_t>(name.kind) - 1));
}

std::optional<FileName> ParseFileName(std::string_view name) {
  const std::vector<std::string_view> parts = Split(name, "-.");
  if (parts.size() != 4) return std::nullopt;
  const auto rank = NumberAfter("rank", parts[0]), attempt = NumberAfter("attempt", parts[1]);
  const auto segment = NumberAfter("", parts[2]);
  for (uint32_t kind = 1; rank && attempt && segment && kind <= kExtensions.size(); ++kind) {
    const FileName parsed = {{*rank, *attempt, *segment}, static_cast<FileKind>(kind)};
    if (Format(parsed) == name) return parsed;
  }
  return std::nullopt;
}

std::string LedgerName(uint32_t rank) { return fmt::format("rank{}.ledger", rank); }
std::string LockName(uint32_t rank) { return fmt::format("rank{}.lock", rank); }

FileHeader MakeFileHeader(FileKind kind) {
  FileHeader header = {kMagic, kFormatMajor, kFormatMinor, kind, 0, 0};
  header.checksum = ChecksumOf(header);
  return header;
}

Status CheckFileHeader(const FileHeader& header, FileKind kind) {
  if (header.magic != kMagic) return Error{ErrorCode::kDamaged, "it does not start as a Steptape file does"};
  if (header.checksum != ChecksumOf(header)) return Error{ErrorCode::kDamaged, "the file header fails its checksum"};
  if (header.major > kFormatMajor) {
    return MakeError(ErrorCode::kUnsupported,
                     "it has format version {}.{}, newer than this Steptape reads ({}). Upgrade Steptape", header.major,
                     header.minor, kFormatMajor);
  }
  if (header.required_features != 0) {
    return MakeError(ErrorCode::kUnsupported, "it needs features ({:#x}) of a newer Steptape. Upgrade Steptape",
                     header.required_features);
  }
  if (header.kind != kind) return Error{ErrorCode::kDamaged, "the file header is of another kind of file"};
  return {};
}

}  // namespace steptape
