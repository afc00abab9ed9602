#pragma once

#include <cstring>
#include <map>

#include "core/errors.h"
#include "core/file_system.h"

namespace steptape::testing {

// Files in memory, for readers and `recover`. It has no locks to take and nothing to map.
class MemoryDisk final : public FileSystem {
 public:
  std::map<std::string, Bytes> files;

  Result<std::unique_ptr<WritableFile>> Create(const std::string& path) override {
    if (files.contains(path)) return Error{ErrorCode::kAlreadyExists, path};
    return {std::make_unique<Writable>(files[path])};
  }
  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override {
    if (!files.contains(path)) return Error{ErrorCode::kNotFound, path};
    return {std::make_unique<Readable>(files[path])};
  }
  Status Remove(const std::string& path) override {
    files.erase(path);
    return {};
  }
  Result<std::vector<DirectoryEntry>> List(const std::string& directory) override {
    std::vector<DirectoryEntry> entries;
    for (const auto& [path, bytes] : files) {
      if (path.starts_with(directory + "/")) entries.push_back({path.substr(directory.size() + 1), bytes.size()});
    }
    return entries;
  }
  Status CreateDirectories(const std::string&) override { return {}; }
  Status SyncDirectory(const std::string&) override { return {}; }
  Result<bool> IsLocked(const std::string&, uint32_t) override { return false; }

  Result<std::unique_ptr<MappedFile>> CreateMapped(const std::string&, ByteSpan) override { return Unsupported(); }
  Status Rename(const std::string&, const std::string&) override { return Unsupported(); }
  Result<uint64_t> FreeBytes(const std::string&) override { return Unsupported(); }
  Result<std::unique_ptr<FileLock>> Lock(const std::string&, uint32_t) override { return Unsupported(); }

 private:
  static Error Unsupported() { return {ErrorCode::kUnsupported, "only a recorder needs this"}; }

  class Writable final : public WritableFile {
   public:
    explicit Writable(Bytes& bytes) : bytes_(bytes) {}
    Result<size_t> Write(ByteSpan bytes) override {
      bytes_.insert(bytes_.end(), bytes.begin(), bytes.end());
      return bytes.size();
    }
    Status Sync() override { return {}; }
    Status Close() override { return {}; }

   private:
    Bytes& bytes_;
  };

  class Readable final : public ReadableFile {
   public:
    explicit Readable(const Bytes& bytes) : bytes_(bytes) {}
    uint64_t size() const override { return bytes_.size(); }
    Status ReadAt(uint64_t offset, std::span<uint8_t> out) const override {
      if (offset > size() || out.size() > size() - offset) return Error{ErrorCode::kDamaged, "it is cut"};
      std::ranges::copy(ByteSpan(bytes_).subspan(offset, out.size()), out.begin());
      return {};
    }

   private:
    const Bytes& bytes_;
  };
};

}  // namespace steptape::testing
