#include "core/file_system.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <system_error>

#include "core/errors.h"
#include "core/text.h"

namespace steptape {
namespace {

Error FileError(std::string_view action, const std::string& path, std::error_code cause) {
  ErrorCode code = ErrorCode::kIo;
  if (cause == std::errc::no_such_file_or_directory) code = ErrorCode::kNotFound;
  if (cause == std::errc::not_a_directory) code = ErrorCode::kInvalidArgument;
  if (cause == std::errc::file_exists) code = ErrorCode::kAlreadyExists;
  return MakeError(code, "cannot {} '{}': {}", action, path, cause.message());
}

class Descriptor {
 public:
  Descriptor(std::string path, int flags) : path_(std::move(path)), fd_(open(path_.c_str(), flags | O_CLOEXEC, 0666)) {}
  Descriptor(Descriptor&& other) noexcept : path_(std::move(other.path_)), fd_(other.Release()) {}
  ~Descriptor() {
    if (is_open()) close(fd_);
  }

  bool is_open() const { return fd_ >= 0; }
  int get() const { return fd_; }
  const std::string& path() const { return path_; }
  int Release() { return std::exchange(fd_, -1); }
  Error LastError(std::string_view action) const { return FileError(action, path_, {errno, std::generic_category()}); }

 private:
  std::string path_;
  int fd_;
};

class LocalWritableFile final : public WritableFile {
 public:
  explicit LocalWritableFile(Descriptor file) : file_(std::move(file)) {}

  Status Append(ByteSpan bytes) override {
    while (!bytes.empty()) {
      const ssize_t written = write(file_.get(), bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) return file_.LastError("write");
      if (written > 0) bytes = bytes.subspan(written);
    }
    return {};
  }

  Status Close() override {
    if (file_.is_open() && close(file_.Release()) != 0) return file_.LastError("write");
    return {};
  }

 private:
  Descriptor file_;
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

  Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) override {
    Descriptor file(path, O_RDONLY | O_NONBLOCK);  // A pipe under a trace's name must not hang the reader.
    struct stat status {};
    if (!file.is_open() || fstat(file.get(), &status) != 0) return file.LastError("open");
    return {std::make_unique<LocalReadableFile>(std::move(file), status.st_size)};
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
