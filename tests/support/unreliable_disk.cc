#include "tests/support/unreliable_disk.h"

#include <filesystem>

#include "core/errors.h"

namespace steptape::testing {
namespace {

int64_t SizeOf(const std::string& path) {
  std::error_code missing;
  const auto size = static_cast<int64_t>(std::filesystem::file_size(path, missing));
  return missing ? 0 : size;
}

}  // namespace

class UnreliableDisk::File final : public WritableFile {
 public:
  File(UnreliableDisk& disk, std::string path, std::unique_ptr<WritableFile> file)
      : disk_(disk), path_(std::move(path)), file_(std::move(file)) {}

  Result<size_t> Write(ByteSpan bytes) override {
    const std::shared_lock moving(disk_.stall);
    STEPTAPE_TRY(disk_.Before("write", path_));
    if (disk_.free_bytes <= 0)
      return MakeError(ErrorCode::kNoSpace, "cannot write '{}': No space left on device", path_);
    const size_t wanted = disk_.shorten ? disk_.shorten(bytes.size()) : bytes.size();
    STEPTAPE_ASSIGN(const size_t written, file_->Write(bytes.first(std::min<size_t>(wanted, disk_.free_bytes))));
    disk_.free_bytes -= static_cast<int64_t>(written);
    if (disk_.after_write) disk_.after_write();
    return written;
  }
  Status Sync() override {
    STEPTAPE_TRY(disk_.Before("sync", path_));
    const std::lock_guard lock(disk_.mutex_);
    disk_.synced_sizes_[path_] = SizeOf(path_);
    return {};
  }
  Status Close() override {
    STEPTAPE_TRY(disk_.Before("close", path_));
    return file_->Close();
  }

 private:
  UnreliableDisk& disk_;
  std::string path_;
  std::unique_ptr<WritableFile> file_;
};

Status UnreliableDisk::Before(std::string_view call, const std::string& path) {
  if (!powered_) return Error{ErrorCode::kIo, "the power is off"};
  return before ? before(call, path) : Status();
}

Result<std::unique_ptr<WritableFile>> UnreliableDisk::Create(const std::string& path) {
  STEPTAPE_TRY(Before("create", path));
  STEPTAPE_ASSIGN(std::unique_ptr<WritableFile> file, local_.Create(path));
  const std::lock_guard lock(mutex_);
  synced_sizes_[path] = 0;
  unsynced_names_.insert(path);
  return {std::make_unique<File>(*this, path, std::move(file))};
}

Result<std::unique_ptr<MappedFile>> UnreliableDisk::CreateMapped(const std::string& path, ByteSpan contents) {
  STEPTAPE_TRY(Before("create", path));
  free_bytes -= std::ssize(contents);
  return local_.CreateMapped(path, contents);
}

Status UnreliableDisk::Resize(const std::string& path, uint64_t size) {
  STEPTAPE_TRY(Before("resize", path));
  return local_.Resize(path, size);
}

Status UnreliableDisk::Remove(const std::string& path) {
  STEPTAPE_TRY(Before("remove", path));
  free_bytes += SizeOf(path);
  const std::lock_guard lock(mutex_);
  synced_sizes_.erase(path);
  return local_.Remove(path);
}

Status UnreliableDisk::Rename(const std::string& from, const std::string& to) {
  STEPTAPE_TRY(Before("rename", from));
  free_bytes += SizeOf(to);
  const std::lock_guard lock(mutex_);
  if (!synced_sizes_.contains(to)) unsynced_names_.insert(to);
  synced_sizes_[to] = synced_sizes_[from];
  synced_sizes_.erase(from);
  return local_.Rename(from, to);
}

Status UnreliableDisk::SyncDirectory(const std::string& directory) {
  STEPTAPE_TRY(Before("sync", directory));
  const std::lock_guard lock(mutex_);
  unsynced_names_.clear();
  return {};
}

Result<uint64_t> UnreliableDisk::FreeBytes(const std::string& directory) {
  return reports_free_bytes ? static_cast<uint64_t>(std::max<int64_t>(free_bytes, 0)) : local_.FreeBytes(directory);
}

Result<bool> UnreliableDisk::IsLocked(const std::string& path, uint32_t number) {
  return has_locks ? local_.IsLocked(path, number) : Error{ErrorCode::kIo, "No locks available"};
}

void UnreliableDisk::CutPower(const std::function<uint64_t(uint64_t)>& survives, bool zeroed) {
  const std::lock_guard no_writes(stall);
  powered_ = false;
  const std::lock_guard lock(mutex_);
  std::error_code gone;
  for (const auto& [path, synced] : synced_sizes_) {
    const uint64_t size = SizeOf(path);
    if (unsynced_names_.contains(path) && survives(1) == 0) std::filesystem::remove(path, gone);
    std::filesystem::resize_file(path, synced + survives(size - std::min(size, synced)), gone);
    if (zeroed) std::filesystem::resize_file(path, size, gone);
  }
}

}  // namespace steptape::testing
