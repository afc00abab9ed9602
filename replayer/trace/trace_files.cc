#include "replayer/trace/trace_files.h"

#include <algorithm>
#include <filesystem>

#include "core/errors.h"

namespace steptape {
namespace {

Error NotATrace(const std::string& path, const Error& listing) {
  if (listing.code == ErrorCode::kNotFound)
    return MakeError(ErrorCode::kNotFound, "there is no trace at '{}': it does not exist", path);
  if (listing.code != ErrorCode::kInvalidArgument) return listing;
  if (ParseFileName(std::filesystem::path(path).filename().string())) {
    return Invalid("'{}' is one file of a trace. Give the directory that holds it", path);
  }
  return Invalid("'{}' is not a trace: a trace is a directory", path);
}

}  // namespace

Result<std::shared_ptr<TraceFiles>> TraceFiles::Find(FileSystem& file_system, const std::string& directory) {
  const Result<std::vector<DirectoryEntry>> entries = file_system.List(directory);
  if (!entries.ok()) return NotATrace(directory, entries.error());
  std::vector<File> files;
  for (const DirectoryEntry& entry : *entries) {
    if (const std::optional<FileName> name = ParseFileName(entry.name)) files.push_back({*name, entry.size});
  }
  if (std::ranges::none_of(files, [](const File& file) { return file.name.kind == FileKind::kSteps; })) {
    return Invalid("'{}' is not a trace: it holds no file like {}", directory, Format(FileName()));
  }
  std::ranges::sort(files, {}, &File::name);
  std::string trimmed = directory;
  while (trimmed.size() > 1 && trimmed.ends_with('/')) trimmed.pop_back();
  return std::make_shared<TraceFiles>(file_system, std::move(trimmed), std::move(files));
}

Result<std::shared_ptr<const FrameReader>> TraceFiles::Open(const FileName& name) {
  const auto found = std::ranges::find_if(open_, [&](const auto& entry) { return entry.first == name; });
  if (found != open_.end()) {
    open_.splice(open_.begin(), open_, found);
  } else {
    STEPTAPE_ASSIGN(std::shared_ptr<const FrameReader> reader,
                    FrameReader::Open(file_system_, PathOf(name), name.kind));
    open_.emplace_front(name, std::move(reader));
    if (open_.size() > kMostOpen) open_.pop_back();
  }
  return open_.front().second;
}

}  // namespace steptape
