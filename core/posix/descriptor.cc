#include "core/posix/descriptor.h"

#include <fcntl.h>
#include <pthread.h>
#include <unistd.h>

#include <mutex>
#include <utility>
#include <vector>

#include "core/errors.h"

namespace steptape {
namespace {

struct Writers {
  std::mutex mutex;  // Held across fork(), and never during I/O.
  std::vector<int> descriptors;
};

Writers& TheWriters() {
  static auto* const writers = [] {  // Never destroyed: a fork may come during exit.
    pthread_atfork([] { TheWriters().mutex.lock(); }, [] { TheWriters().mutex.unlock(); },
                   [] {
                     for (const int fd : TheWriters().descriptors) close(fd);
                     TheWriters().descriptors.clear();
                     TheWriters().mutex.unlock();
                   });
    return new Writers;
  }();
  return *writers;
}

}  // namespace

Error FileError(std::string_view action, const std::string& path, std::error_code cause) {
  ErrorCode code = ErrorCode::kIo;
  if (cause == std::errc::no_such_file_or_directory) code = ErrorCode::kNotFound;
  if (cause == std::errc::not_a_directory) code = ErrorCode::kInvalidArgument;
  if (cause == std::errc::file_exists) code = ErrorCode::kAlreadyExists;
  if (cause == std::errc::no_space_on_device || cause.value() == EDQUOT) code = ErrorCode::kNoSpace;
  return MakeError(code, "cannot {} '{}': {}", action, path, cause.message());
}

Error LastFileError(std::string_view action, const std::string& path) {
  return FileError(action, path, {errno, std::generic_category()});
}

Descriptor::Descriptor(std::string path, int flags)
    : path_(std::move(path)),
      fd_(open(path_.c_str(), flags | O_CLOEXEC, 0666)),
      writes_((flags & O_ACCMODE) != O_RDONLY) {
  if (!is_open() || !writes_) return;
  const std::lock_guard lock(TheWriters().mutex);
  TheWriters().descriptors.push_back(fd_);
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : path_(std::move(other.path_)), fd_(std::exchange(other.fd_, -1)), writes_(other.writes_) {}

bool Descriptor::Close() {
  if (!is_open()) return true;
  const int fd = std::exchange(fd_, -1);
  if (writes_) {
    const std::lock_guard lock(TheWriters().mutex);
    std::erase(TheWriters().descriptors, fd);
  }
  return close(fd) == 0;
}

}  // namespace steptape
