#pragma once

#include <list>
#include <memory>
#include <string>
#include <vector>

#include "replayer/trace/frame_reader.h"

namespace steptape {

// The files of a trace. It keeps a few of them open, however many there are. Not thread-safe.
class TraceFiles {
 public:
  struct File {
    FileName name;
    uint64_t size = 0;
  };

  // Fails, saying what the path is instead, unless it is a directory with at least one steps file.
  static Result<std::shared_ptr<TraceFiles>> Find(FileSystem& file_system, const std::string& directory);
  TraceFiles(FileSystem& file_system, std::string directory, std::vector<File> files)
      : file_system_(file_system), directory_(std::move(directory)), files_(std::move(files)) {}

  const std::string& directory() const { return directory_; }
  // By rank, attempt and segment.
  const std::vector<File>& files() const { return files_; }
  std::string PathOf(const FileName& name) const { return directory_ + "/" + Format(name); }

  Result<std::shared_ptr<const FrameReader>> Open(const FileName& name);

 private:
  static constexpr size_t kMostOpen = 8;

  FileSystem& file_system_;
  std::string directory_;
  std::vector<File> files_;
  std::list<std::pair<FileName, std::shared_ptr<const FrameReader>>> open_;  // Most recently used first.
};

}  // namespace steptape
