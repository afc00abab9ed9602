#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>

#include "core/errors.h"
#include "core/file_system.h"
#include "core/posix/mapping.h"
#include "core/text.h"

namespace steptape {
namespace {

class LocalWritableFile final : public WritableFile {
 public:
  explicit LocalWritableFile(Descriptor file) : file_(std::move(file)) {}

  Result<size_t> Write(ByteSpan bytes) override {
    const ssize_t written = write(file_.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return file_.LastError("write");
    return static_cast<size_t>(std::max<ssize_t>(written, 0));
  }
  Status Sync() override { return fdatasync(file_.get()) == 0 ? Status() : file_.LastError("sync"); }
  Status Close() override { return file_.Close() ? Status() : file_.LastError("write"); }

  Descriptor Release() { return std::move(file_); }

 private:
  Descriptor file_;
};

// These locks belong to the open file, not to the process. So a process can test its own, and loses none by closing
// another descriptor of the file.
struct flock LockOn(uint32_t number, int16_t type) {
  return {.l_type = type, .l_whence = SEEK_SET, .l_start = number, .l_len = 1, .l_pid = 0};
}

class LocalFileLock final : public FileLock {
 public:
  LocalFileLock(Descriptor file, uint32_t number) : file_(std::move(file)), number_(number) {}
  ~LocalFileLock() override {
    const struct flock lock = LockOn(number_, F_UNLCK);  // A child between fork and exec may share the file.
    fcntl(file_.get(), F_OFD_SETLK, &lock);
  }

  bool Vanished() const override {
    struct stat named {
    }, held{};
    if (stat(file_.path().c_str(), &named) != 0) return errno == ENOENT || errno == ENOTDIR;
    return fstat(file_.get(), &held) == 0 && (named.st_ino != held.st_ino || named.st_dev != held.st_dev);
  }

 private:
  Descriptor file_;
  uint32_t number_;
};

class LocalReadableFile final : public ReadableFile {
 public:
  LocalReadableFile(Descriptor file, uint64_t size) : file_(std::move(file)), size_(size) {}

  uint64_t size() const override { return size_; }

  Status ReadAt(uint64_t offset, std::span<uint8_t> out) const override {
    while (!out.empty()) {
      const ssize_t got = pread(file_.get(), out.data(), out.size(), static_cast<off_t>(offset));
      if (got < 0 && errno == EINTR) continue;
      if (got < 0) return file_.LastError("read");
      if (got == 0) return MakeError(ErrorCode::kDamaged, "'{}' was cut at byte {}", file_.path(), offset);
      out = out.subspan(got);
      offset += got;
    }
    return {};
  }

 private:
  Descriptor file_;
  uint64_t size_;
};

class Local final : public FileSystem {
 public:
  Result<std::unique_ptr<WritableFile>> Create(const std::string& path) override {
    Descriptor file(path, O_WRONLY | O_CREAT | O_EXCL);
    if (!file.is_open()) return file.LastError("create");
    return {std::make_unique<LocalWritableFile>(std::move(file))};
  }

  Result<std::unique_ptr<MappedFile>> CreateMapped(const std::string& path, ByteSpan contents) override {
    Descriptor file(path, O_RDWR | O_CREAT | O_EXCL);
    if (!file.is_open()) return file.LastError("create");
    LocalWritableFile writer(std::move(file));
    STEPTAPE_TRY(writer.Append(contents));  // Not a hole, for which the disk might have no room later.
    return Map(writer.Release(), contents);
  }

  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override {
    Descriptor file(path, O_RDONLY | O_NONBLOCK);  // A pipe under a trace's name must not hang the reader.
    struct stat status {};
    if (!file.is_open() || fstat(file.get(), &status) != 0) return file.LastError("open");
    return {std::make_unique<LocalReadableFile>(std::move(file), status.st_size)};
  }

  Status Resize(const std::string& path, uint64_t size) override {
    return truncate(path.c_str(), static_cast<off_t>(size)) == 0 ? Status() : LastFileError("write", path);
  }

  Status Remove(const std::string& path) override {
    return unlink(path.c_str()) == 0 || errno == ENOENT ? Status() : LastFileError("remove", path);
  }

  Status Rename(const std::string& from, const std::string& to) override {
    return rename(from.c_str(), to.c_str()) == 0 ? Status() : LastFileError("replace", to);
  }

  Status CreateDirectories(const std::string& path) override {
    std::error_code error;
    std::filesystem::create_directories(path, error);
    if (error) return FileError("create the directory", path, error);
    return {};
  }

  Result<std::vector<DirectoryEntry>> List(const std::string& directory) override {
    std::vector<DirectoryEntry> entries;
    std::error_code error;
    for (std::filesystem::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
      std::error_code not_regular;
      const uint64_t size = it->file_size(not_regular);
      if (!not_regular) entries.push_back({it->path().filename(), size});
    }
    if (error) return FileError("list", directory, error);
    std::ranges::sort(entries, {}, &DirectoryEntry::name);
    return entries;
  }

  std::vector<std::string> ListFolders(const std::string& directory) override {
    std::vector<std::string> names;
    std::error_code error, unknown;
    for (std::filesystem::directory_iterator it(directory, error), end; !error && it != end; it.increment(error)) {
      if (it->is_directory(unknown)) names.push_back(it->path().filename());
    }
    std::ranges::sort(names);
    return names;
  }

  Status SyncDirectory(const std::string& directory) override {
    const Descriptor file(directory, O_RDONLY | O_DIRECTORY);
    const bool synced = file.is_open() && (fsync(file.get()) == 0 || errno == EINVAL);  // Not all file systems can.
    return synced ? Status() : file.LastError("sync");
  }

  Result<uint64_t> FreeBytes(const std::string& directory) override {
    struct statvfs disk {};
    if (statvfs(directory.c_str(), &disk) != 0) return LastFileError("measure", directory);
    if (disk.f_blocks == 0) return MakeError(ErrorCode::kUnsupported, "'{}' has no known size", directory);
    return uint64_t{disk.f_bavail} * disk.f_frsize;
  }

  Result<std::unique_ptr<FileLock>> Lock(const std::string& path, uint32_t number) override {
    Descriptor file(path, O_RDWR | O_CREAT);
    if (!file.is_open()) return file.LastError("create");
    const struct flock lock = LockOn(number, F_WRLCK);
    if (fcntl(file.get(), F_OFD_SETLK, &lock) != 0 && (errno == EAGAIN || errno == EACCES)) {
      return MakeError(ErrorCode::kAlreadyExists, "'{}' is locked", path);
    }
    return {std::make_unique<LocalFileLock>(std::move(file), number)};
  }

  Result<bool> IsLocked(const std::string& path, uint32_t number) override {
    const Descriptor file(path, O_RDONLY | O_NONBLOCK);
    if (!file.is_open() && errno == ENOENT) return false;
    struct flock lock = LockOn(number, F_RDLCK);
    if (!file.is_open() || fcntl(file.get(), F_OFD_GETLK, &lock) != 0) return file.LastError("test the lock on");
    return lock.l_type != F_UNLCK;
  }
};

}  // namespace

FileSystem& LocalFileSystem() {
  static auto* const local = new Local;  // Never destroyed: a writer thread may outlive main().
  return *local;
}

Result<std::string> ReadSmallFile(const std::string& path, uint64_t limit) {
  const Descriptor file(path, O_RDONLY);
  if (!file.is_open()) return file.LastError("open");
  std::string contents;
  std::array<char, 65536> buffer{};
  while (contents.size() <= limit) {
    const ssize_t got = read(file.get(), buffer.data(), buffer.size());
    if (got == 0) return contents;
    if (got < 0 && errno != EINTR) return file.LastError("read");
    if (got > 0) contents.append(buffer.data(), got);
  }
  return Invalid("'{}' is larger than the limit of {}", path, FormatByteSize(limit));
}

}  // namespace steptape
