#pragma once

#include <string>
#include <vector>

#include "replayer/trace/step.h"
#include "schema/value_writer.h"

// What writing a copy of a trace takes.
namespace steptape {

inline constexpr uint64_t kMemoryForBasesOfCopy = 256 << 20;

// The original may be deleted next, so each of its files is on the disk when it is closed.
class CopyDirectory final : public Destination {
 public:
  CopyDirectory(FileSystem& file_system, std::string directory)
      : file_system_(file_system), directory_(std::move(directory)) {}

  // Fails unless it is new or empty.
  Status Prepare();
  Result<std::unique_ptr<WritableFile>> Create(const FileName& name) override { return Create(Format(name)); }
  Result<std::unique_ptr<WritableFile>> Create(const std::string& name);
  Status Write(const std::string& name, ByteSpan contents);
  const std::vector<std::string>& names() const { return names_; }
  // Removes the files that it has created.
  void Discard();

 private:
  FileSystem& file_system_;
  std::string directory_;
  std::vector<std::string> names_;
};

// Fails as reading or writing them does.
Result<std::vector<BlockRef>> CopyValues(const Tensor& tensor, int64_t to_step, ValueWriter& writer);

}  // namespace steptape
