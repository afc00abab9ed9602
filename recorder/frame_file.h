#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "core/file_system.h"
#include "schema/files.h"
#include "schema/frame.h"

namespace steptape {

// What all files of one writer share.
struct Destination {
  FileSystem& file_system;
  std::string directory;
  std::atomic<uint64_t> bytes_written = 0;
};

// Appends frames to one file of a segment. The file is created by the first Flush that has something to write.
class FrameFile {
 public:
  FrameFile(Destination& destination, const FileName& name) : destination_(destination), name_(name) {}

  // Buffers the frame, and returns its offset.
  Result<uint64_t> Add(const Frame& frame);
  // Writes all buffered frames in one call.
  Status Flush();
  Status Close();

  uint64_t buffered() const { return buffer_.size(); }
  uint64_t size() const { return written_ + buffered(); }

 private:
  Destination& destination_;
  FileName name_;
  std::unique_ptr<WritableFile> file_;
  FrameEncoder encoder_;
  Bytes buffer_;
  uint64_t written_ = 0;
};

}  // namespace steptape
