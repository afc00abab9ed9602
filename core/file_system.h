#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/bytes.h"
#include "steptape/result.h"

namespace steptape {

// Unbuffered: what has been written survives the death of the process. A forked child does not inherit it.
class WritableFile {
 public:
  virtual ~WritableFile() = default;
  // Appends some of `bytes`, and says how many.
  virtual Result<size_t> Write(ByteSpan bytes) = 0;
  // Makes what has been written survive a power cut.
  virtual Status Sync() = 0;
  // Reports errors that the file system deferred. The destructor closes too, silently.
  virtual Status Close() = 0;

  // Appends all of `bytes`. After a failure the file may end in a part of them.
  Status Append(ByteSpan bytes);
};

class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  // The size when it was opened.
  virtual uint64_t size() const = 0;
  // Fills all of `out`, or fails.
  virtual Status ReadAt(uint64_t offset, std::span<uint8_t> out) const = 0;
};

// Memory of a fixed size that stands for a file. Using it never raises a signal, whatever becomes of the file.
class MappedFile {
 public:
  virtual ~MappedFile() = default;
  virtual std::span<uint8_t> bytes() = 0;
  // If so, a store is in the file at once. Otherwise the file changes only through Publish.
  virtual bool writes_through() const = 0;
  // With `to_other_machines` it waits until a network file system has passed the bytes to its server.
  virtual Status Publish(ByteSpan copy, bool to_other_machines) = 0;
};

// Held until it is destroyed or its process dies. A forked child does not inherit it.
class FileLock {
 public:
  virtual ~FileLock() = default;
  // Whether its path is known to be gone, or to name another file.
  virtual bool Vanished() const = 0;
};

struct DirectoryEntry {
  std::string name;
  uint64_t size = 0;
};

// All access to traces goes through here, so that tests can stand in a slow, full or failing disk. Thread-safe.
// Errors name their path, and a full disk is kNoSpace.
class FileSystem {
 public:
  virtual ~FileSystem() = default;
  // These two never touch an existing file: that is kAlreadyExists.
  virtual Result<std::unique_ptr<WritableFile>> Create(const std::string& path) = 0;
  virtual Result<std::unique_ptr<MappedFile>> CreateMapped(const std::string& path, ByteSpan contents) = 0;
  virtual Result<std::unique_ptr<ReadableFile>> Open(const std::string& path) = 0;
  // Cuts a file, or extends it with a hole.
  virtual Status Resize(const std::string& path, uint64_t size);
  // A file that does not exist is no error.
  virtual Status Remove(const std::string& path) = 0;
  // Replaces `to` in one step.
  virtual Status Rename(const std::string& from, const std::string& to) = 0;

  virtual Status CreateDirectories(const std::string& path) = 0;
  // The regular files in `directory`, sorted by name.
  virtual Result<std::vector<DirectoryEntry>> List(const std::string& directory) = 0;
  // The names of the directories in it, sorted.
  virtual std::vector<std::string> ListFolders(const std::string& /*directory*/) { return {}; }
  virtual Status SyncDirectory(const std::string& directory) = 0;
  virtual Result<uint64_t> FreeBytes(const std::string& directory) = 0;

  // Takes one of a file's numbered locks, creating the file if need be. kAlreadyExists if it is taken. On a file system
  // without locks it succeeds and excludes nobody.
  virtual Result<std::unique_ptr<FileLock>> Lock(const std::string& path, uint32_t number) = 0;
  // Fails on a file system without locks.
  virtual Result<bool> IsLocked(const std::string& path, uint32_t number) = 0;

  // At most the first `limit` bytes.
  Result<Bytes> Read(const std::string& path, uint64_t limit);
  // Readers see the old contents or the new. With `sync`, so does a machine that has lost power.
  Status Replace(const std::string& path, ByteSpan contents, bool sync);
};

FileSystem& LocalFileSystem();

// The contents of a file that a user named, which may be a pipe. Refuses more than `limit` bytes.
Result<std::string> ReadSmallFile(const std::string& path, uint64_t limit);

}  // namespace steptape
