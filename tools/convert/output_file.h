#pragma once

#include <filesystem>
#include <memory>

#include "core/bytes.h"
#include "core/file_system.h"

namespace steptape::convert {

// Writes a new file in large pieces. After a failure it writes no more, and Close reports that.
class OutputFile {
 public:
  explicit OutputFile(const std::filesystem::path& path);
  void Write(ByteSpan bytes);
  void Write(std::string_view text) { Write(BytesOfText(text)); }
  const Status& status() const { return status_; }
  Status Close();

 private:
  void Drain();

  std::unique_ptr<WritableFile> file_;
  Bytes waiting_;
  Status status_;
};

}  // namespace steptape::convert
