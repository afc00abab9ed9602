#pragma once

#include <string>
#include <string_view>
#include <system_error>

#include "steptape/result.h"

namespace steptape {

Error FileError(std::string_view action, const std::string& path, std::error_code cause);
// With errno as the cause.
Error LastFileError(std::string_view action, const std::string& path);

// An open file. If it is open for writing, a forked child closes it: a data loader's worker would otherwise hold a dead
// writer's lock, and keep the space of files that were removed.
class Descriptor {
 public:
  Descriptor(std::string path, int flags);
  Descriptor(Descriptor&& other) noexcept;
  ~Descriptor() { Close(); }

  bool is_open() const { return fd_ >= 0; }
  int get() const { return fd_; }
  const std::string& path() const { return path_; }
  Error LastError(std::string_view action) const { return LastFileError(action, path_); }
  // False, with errno set, if the file system reports an error.
  bool Close();

 private:
  std::string path_;
  int fd_;
  bool writes_;
};

}  // namespace steptape
