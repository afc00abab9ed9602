#pragma once

#include <memory>

#include "core/file_system.h"
#include "schema/files.h"
#include "schema/frame.h"

namespace steptape {

// Where the files of segments are made.
class Destination {
 public:
  virtual ~Destination() = default;
  virtual Result<std::unique_ptr<WritableFile>> Create(const FileName& name) = 0;
};

// Appends frames to one file of a segment. The file is created by the first Flush that has something to write.
class FrameFile {
 public:
  FrameFile(Destination& destination, const FileName& name) : destination_(destination), name_(name) {}

  // Buffers the frame, and returns its offset. If given, `header` gets the frame's.
  Result<uint64_t> Add(const Frame& frame, FrameHeader* header = nullptr);
  // Writes all buffered frames in one call.
  Status Flush();
  // Of what has been flushed.
  Status Sync();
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
  uint64_t synced_ = 0;
};

}  // namespace steptape
