#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"

namespace steptape {

// Unbuffered: once Append returns, the bytes survive the death of the process.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual Status Append(ByteSpan bytes) = 0;
  // Reports errors that the file system deferred. The destructor closes too, silently.
  virtual Status Close() = 0;
};

class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  // The size when it was opened.
  virtual uint64_t size() const = 0;
  // Fills all of `out`, or fails.
  virtual Status ReadAt(uint64_t offset, std::span<uint8_t> out) const = 0;
};

struct DirectoryEntry {
  std::string name;
  uint64_t size = 0;
};

// All access to traces goes through here, so that tests can stand in a slow, full or failing disk. Thread-safe.
// Errors name their path.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  // Never touches an existing file: that is kAlreadyExists.
  virtual Result<std::unique_ptr<WritableFile>> Create(const std::string& path) = 0;
  virtual Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) = 0;
  virtual Status CreateDirectories(const std::string& path) = 0;
  // The regular files in `directory`, sorted by name.
  virtual Result<std::vector<DirectoryEntry>> List(const std::string& directory) = 0;
};

FileSystem& LocalFileSystem();

// The contents of a file that a user named, which may be a pipe. Refuses more than `limit` bytes.
Result<std::string> ReadSmallFile(const std::string& path, uint64_t limit);

}  // namespace steptape
