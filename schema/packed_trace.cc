#include "schema/packed_trace.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <map>
#include <numeric>

#include "core/errors.h"

namespace steptape {
namespace {

constexpr uint64_t kRecord = 512;
constexpr size_t kMostFiles = 1 << 20;
constexpr uint8_t kBinarySize = 0x80;  // For sizes from 8 GiB on, which have too many octal digits.

struct TarHeader {
  std::array<char, 100> name;
  std::array<char, 8> mode, owner, group;
  std::array<char, 12> size, time;
  std::array<char, 8> checksum;
  char type;
  std::array<char, 100> link;
  std::array<char, 8> magic;
  std::array<char, 247> rest;
};
static_assert(sizeof(TarHeader) == kRecord);

uint64_t Padded(uint64_t size) { return DivideRoundingUp(size, kRecord) * kRecord; }

uint64_t ChecksumOf(TarHeader header) {
  header.checksum.fill(' ');
  return std::accumulate(BytesOf(header).begin(), BytesOf(header).end(), uint64_t{0});
}

void PutNumber(uint64_t number, std::span<char> field) {
  const std::string digits = fmt::format("{:0{}o}", number, field.size() - 1);
  if (digits.size() < field.size()) {
    std::ranges::copy(digits, field.begin());
    return;
  }
  for (size_t i = field.size(); i-- > 1; number >>= 8) field[i] = static_cast<char>(number);
  field[0] = static_cast<char>(kBinarySize);
}

uint64_t NumberIn(std::span<const char> field) {
  uint64_t number = 0;
  if (static_cast<uint8_t>(field[0]) != kBinarySize) {
    std::from_chars(field.data(), field.data() + field.size(), number, 8);
    return number;
  }
  for (const char byte : field.subspan(1)) number = number << 8 | static_cast<uint8_t>(byte);
  return number;
}

TarHeader HeaderOf(const std::string& name, uint64_t size) {
  TarHeader header = {};
  name.copy(header.name.data(), header.name.size());
  PutNumber(0644, header.mode);
  for (const std::span<char> field : std::initializer_list<std::span<char>>{header.owner, header.group, header.time}) {
    PutNumber(0, field);
  }
  PutNumber(size, header.size);
  header.type = '0';
  header.magic = {'u', 's', 't', 'a', 'r', 0, '0', '0'};
  PutNumber(ChecksumOf(header), header.checksum);
  return header;
}

class Member final : public ReadableFile {
 public:
  Member(std::shared_ptr<const ReadableFile> archive, uint64_t offset, uint64_t size)
      : archive_(std::move(archive)), offset_(offset), size_(size) {}
  uint64_t size() const override { return size_; }
  Status ReadAt(uint64_t offset, std::span<uint8_t> out) const override {
    if (offset > size_ || out.size() > size_ - offset) return Error{ErrorCode::kDamaged, "its end is cut off"};
    return archive_->ReadAt(offset_ + offset, out);
  }

 private:
  std::shared_ptr<const ReadableFile> archive_;
  uint64_t offset_;
  uint64_t size_;
};

class Archive final : public FileSystem {
 public:
  Archive(std::string path, std::map<std::string, Member> members)
      : path_(std::move(path)), members_(std::move(members)) {}

  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override {
    const auto member = members_.find(path.substr(std::min(path.size(), path_.size() + 1)));
    if (member == members_.end()) return MakeError(ErrorCode::kNotFound, "'{}' does not exist", path);
    return {std::make_unique<Member>(member->second)};
  }
  Result<std::vector<DirectoryEntry>> List(const std::string&) override {
    std::vector<DirectoryEntry> entries;
    entries.reserve(members_.size());
    for (const auto& [name, member] : members_) entries.push_back({name, member.size()});
    return entries;
  }
  Result<bool> IsLocked(const std::string&, uint32_t) override { return false; }

  Result<std::unique_ptr<WritableFile>> Create(const std::string&) override { return ReadOnly(); }
  Result<std::unique_ptr<MappedFile>> CreateMapped(const std::string&, ByteSpan) override { return ReadOnly(); }
  Status Remove(const std::string&) override { return ReadOnly(); }
  Status Rename(const std::string&, const std::string&) override { return ReadOnly(); }
  Status CreateDirectories(const std::string&) override { return ReadOnly(); }
  Status SyncDirectory(const std::string&) override { return ReadOnly(); }
  Result<uint64_t> FreeBytes(const std::string&) override { return ReadOnly(); }
  Result<std::unique_ptr<FileLock>> Lock(const std::string&, uint32_t) override { return ReadOnly(); }

 private:
  Error ReadOnly() const { return Invalid("'{}' is a packed trace, which cannot be changed", path_); }

  std::string path_;
  std::map<std::string, Member> members_;
};

}  // namespace

Status PackTrace(FileSystem& file_system, const std::string& directory, std::span<const std::string> names,
                 WritableFile& archive) {
  Bytes buffer(1 << 20);
  for (const std::string& name : names) {
    STEPTAPE_ASSIGN(const std::unique_ptr<ReadableFile> file, file_system.Open(fmt::format("{}/{}", directory, name)));
    STEPTAPE_TRY(archive.Append(BytesOf(HeaderOf(name, file->size()))));
    for (uint64_t offset = 0; offset < file->size(); offset += buffer.size()) {
      const auto piece = std::span(buffer).first(std::min<uint64_t>(buffer.size(), file->size() - offset));
      STEPTAPE_TRY(file->ReadAt(offset, piece));
      STEPTAPE_TRY(archive.Append(piece));
    }
    STEPTAPE_TRY(archive.Append(Bytes(Padded(file->size()) - file->size())));
  }
  STEPTAPE_TRY(archive.Append(Bytes(2 * kRecord)));
  return archive.Sync();
}

std::unique_ptr<FileSystem> OpenPackedTrace(FileSystem& file_system, const std::string& path) {
  Result<std::unique_ptr<ReadableFile>> opened = file_system.Open(path);
  if (!opened.ok()) return nullptr;
  const std::shared_ptr<const ReadableFile> archive = *std::move(opened);
  std::map<std::string, Member> members;
  TarHeader header = {};
  for (uint64_t offset = 0; offset + kRecord <= archive->size() && members.size() < kMostFiles;) {
    if (!archive->ReadAt(offset, {reinterpret_cast<uint8_t*>(&header), kRecord}).ok()) break;
    if (std::memcmp(header.magic.data(), "ustar", 5) != 0 || NumberIn(header.checksum) != ChecksumOf(header)) break;
    offset += kRecord;
    const uint64_t size = std::min(NumberIn(header.size), archive->size() - offset);
    // Someone may have packed the directory itself.
    const std::string name(header.name.data(), strnlen(header.name.data(), header.name.size()));
    if (header.type == '0') members.try_emplace(name.substr(name.rfind('/') + 1), archive, offset, size);
    offset += Padded(size);
  }
  return members.empty() ? nullptr : std::make_unique<Archive>(path, std::move(members));
}

}  // namespace steptape
