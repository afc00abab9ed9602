#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "core/file_system.h"

namespace steptape::testing {

// The local disk, but it can be held up, fill, fail and lose power.
class UnreliableDisk final : public FileSystem {
 public:
  std::atomic<int64_t> free_bytes = int64_t{1} << 40;
  // Otherwise it fills without warning, as under a quota.
  bool reports_free_bytes = false;
  bool has_locks = true;
  // Writes wait while someone holds it.
  std::shared_mutex stall;
  // Asked before each call that changes the disk. An error is that call's result.
  std::function<Status(std::string_view call, const std::string& path)> before = {};
  std::function<void()> after_write = {};
  // How many bytes the next write takes at most.
  std::function<size_t(size_t)> shorten = {};

  // Leaves what has been synced, and of each file's other bytes the share that `survives` picks. Those may be zeros.
  void CutPower(const std::function<uint64_t(uint64_t unsynced)>& survives, bool zeroed);

  Result<std::unique_ptr<WritableFile>> Create(const std::string& path) override;
  Result<std::unique_ptr<MappedFile>> CreateMapped(const std::string& path, ByteSpan contents) override;
  Status Remove(const std::string& path) override;
  Status Rename(const std::string& from, const std::string& to) override;
  Status Resize(const std::string& path, uint64_t size) override;
  Status SyncDirectory(const std::string& directory) override;
  Result<uint64_t> FreeBytes(const std::string& directory) override;
  Result<bool> IsLocked(const std::string& path, uint32_t number) override;

  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override { return local_.Open(path); }
  Status CreateDirectories(const std::string& path) override { return local_.CreateDirectories(path); }
  Result<std::vector<DirectoryEntry>> List(const std::string& path) override { return local_.List(path); }
  Result<std::unique_ptr<FileLock>> Lock(const std::string& path, uint32_t number) override {
    return local_.Lock(path, number);
  }

 private:
  class File;
  Status Before(std::string_view call, const std::string& path);

  FileSystem& local_ = LocalFileSystem();
  std::atomic<bool> powered_ = true;
  std::mutex mutex_;
  std::map<std::string, uint64_t> synced_sizes_;
  std::set<std::string> unsynced_names_;
};

}  // namespace steptape::testing
