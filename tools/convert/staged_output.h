#pragma once

#include <filesystem>
#include <string>
#include <utility>

#include "steptape/result.h"

namespace steptape::convert {

// A file or directory that is written under another name, and gets its own only once it is whole. Otherwise it is
// removed, also if SIGINT, SIGTERM or SIGHUP ends the process. Nothing is ever overwritten.
class StagedOutput {
 public:
  // The caller creates the file.
  static Result<StagedOutput> File(const std::string& target);
  // The target may exist, if it is empty.
  static Result<StagedOutput> Directory(const std::string& target);

  StagedOutput(StagedOutput&& other) noexcept
      : target_(std::move(other.target_)), path_(std::exchange(other.path_, {})) {}
  ~StagedOutput();

  const std::filesystem::path& path() const { return path_; }
  Status Publish();

 private:
  explicit StagedOutput(std::filesystem::path target);
  static Result<StagedOutput> Beside(const std::string& target);

  std::filesystem::path target_;
  std::filesystem::path path_;
};

}  // namespace steptape::convert
