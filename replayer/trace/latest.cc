#include "replayer/trace/latest.h"

#include <deque>
#include <filesystem>
#include <optional>

#include "core/errors.h"
#include "schema/files.h"

namespace steptape {

Result<std::string> LatestTraceHere() {
  namespace fs = std::filesystem;
  constexpr int kDeepest = 2;
  // A data set may lie here too, so a folder is left once it has shown this many entries that are not a trace's.
  constexpr size_t kMaxOtherEntries = 2000, kMaxFolders = 5000;

  std::optional<std::pair<fs::file_time_type, fs::path>> latest;
  std::deque<std::pair<fs::path, int>> folders = {{".", 0}};
  for (size_t visited = 0; !folders.empty() && visited < kMaxFolders; ++visited, folders.pop_front()) {
    const auto [folder, depth] = folders.front();
    size_t others = 0;
    std::error_code error, ignored;
    for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
      const std::string name = it->path().filename();
      if (const std::optional<FileName> file = ParseFileName(name)) {
        const std::pair written(it->last_write_time(ignored), folder.lexically_normal());
        if (BeginsAttempt(file->kind) && (!latest || written > *latest)) latest = written;
      } else if (++others > kMaxOtherEntries && depth > 0) {
        break;
      } else if (depth < kDeepest && !name.starts_with('.') && it->is_directory(ignored)) {
        folders.emplace_back(it->path(), depth + 1);
      }
    }
  }
  if (latest) return latest->second.string();
  return MakeError(ErrorCode::kNotFound,
                   "there is no trace in this directory, or in the two levels below it. Name one");
}

}  // namespace steptape
