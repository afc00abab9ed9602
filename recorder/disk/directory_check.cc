#include "recorder/disk/directory_check.h"

#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "core/machine.h"

namespace steptape {
namespace {

Status TryCreateAndRename(FileSystem& file_system, const std::string& directory) {
  const std::string first = fmt::format("{}/.steptape-{}-{}", directory, getpid(), NowNs()), second = first + ".new";
  STEPTAPE_ASSIGN(const std::unique_ptr<WritableFile> file, file_system.Create(first));
  std::ignore = file->Close();
  Status renamed = file_system.Rename(first, second);
  std::ignore = file_system.Remove(renamed.ok() ? second : first);
  if (renamed.ok() || renamed.error().code == ErrorCode::kNoSpace) return renamed;
  return MakeError(ErrorCode::kIo,
                   "its file system cannot rename a file ({}), as mounts of object stores often cannot. Record to a "
                   "local or network disk, and copy the trace here afterwards",
                   renamed.error().message.substr(renamed.error().message.rfind(": ") + 2));
}

}  // namespace

Status CheckDirectory(FileSystem& file_system, const std::string& directory) {
  namespace fs = std::filesystem;
  if (directory.empty() || directory.find('\0') != std::string::npos)
    return Invalid("the trace's path is empty or holds a NUL");
  // Other ranks may be starting too, so a directory that is made here could not be removed safely afterwards.
  std::error_code unknown;
  fs::path nearest = fs::absolute(directory, unknown);
  while (nearest.has_relative_path() && !fs::exists(nearest, unknown)) nearest = nearest.parent_path();
  const Status tried = TryCreateAndRename(file_system, nearest);
  if (tried.ok() || tried.error().code == ErrorCode::kNoSpace) return {};
  std::string cause = tried.error().message;
  if (cause.starts_with("cannot "))
    cause = fmt::format("cannot create a file in '{}'{}", nearest.string(), cause.substr(cause.rfind(": ")));
  return MakeError(tried.error().code, "'{}' cannot hold a trace: {}", directory, cause);
}

}  // namespace steptape
