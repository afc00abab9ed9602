#include "core/file_system.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {

Status WritableFile::Append(ByteSpan bytes) {
  while (!bytes.empty()) {
    STEPTAPE_ASSIGN(const size_t written, Write(bytes));
    bytes = bytes.subspan(written);
  }
  return {};
}

Status FileSystem::Resize(const std::string& path, uint64_t) {
  return MakeError(ErrorCode::kUnsupported, "'{}' cannot be changed", path);
}

Result<Bytes> FileSystem::Read(const std::string& path, uint64_t limit) {
  STEPTAPE_ASSIGN(const std::unique_ptr<ReadableFile> file, Open(path));
  Bytes contents(std::min(file->size(), limit));
  STEPTAPE_TRY(file->ReadAt(0, contents));
  return contents;
}

Status FileSystem::Replace(const std::string& path, ByteSpan contents, bool sync) {
  const std::string draft = path + ".new";
  const auto write = [&]() -> Status {
    STEPTAPE_TRY(Remove(draft));  // A writer may have died here.
    STEPTAPE_ASSIGN(const std::unique_ptr<WritableFile> file, Create(draft));
    STEPTAPE_TRY(file->Append(contents));
    if (sync) STEPTAPE_TRY(file->Sync());
    STEPTAPE_TRY(file->Close());
    return Rename(draft, path);
  };
  Status status = write();
  if (!status.ok()) std::ignore = Remove(draft);
  return status;
}

}  // namespace steptape
