#include "tools/convert/staged_output.h"

#include <unistd.h>

#include <random>

#include "core/errors.h"
#include "core/posix/descriptor.h"

namespace steptape::convert {

namespace fs = std::filesystem;

StagedOutput::StagedOutput(fs::path target)
    : target_(std::move(target)), path_(fmt::format("{}.{:08x}.part", target_.native(), std::random_device()())) {}

Result<StagedOutput> StagedOutput::Beside(const std::string& target) {
  if (target.empty()) return Invalid("the output's name is empty");
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(target), error);
  if (!resolved.has_filename()) resolved = resolved.parent_path();
  if (!error) fs::create_directories(resolved.parent_path(), error);
  if (error) return FileError("write", target, error);
  if (access(resolved.parent_path().c_str(), W_OK) != 0) return LastFileError("write", target);
  return StagedOutput(std::move(resolved));
}

Result<StagedOutput> StagedOutput::File(const std::string& target) {
  std::error_code absent;
  if (fs::exists(fs::symlink_status(target, absent)))
    return MakeError(ErrorCode::kAlreadyExists, "'{}' exists. Give a new file", target);
  return Beside(target);
}

Result<StagedOutput> StagedOutput::Directory(const std::string& target) {
  std::error_code error;
  if (fs::exists(target, error) && (!fs::is_directory(target, error) || !fs::is_empty(target, error)))
    return MakeError(ErrorCode::kAlreadyExists, "'{}' exists. Name a new or empty directory", target);
  STEPTAPE_ASSIGN(StagedOutput output, Beside(target));
  fs::create_directory(output.path_, error);
  if (error) return FileError("write", target, error);
  return output;
}

StagedOutput::~StagedOutput() {
  std::error_code ignored;
  if (!path_.empty()) fs::remove_all(path_, ignored);
}

Status StagedOutput::Publish() {
  std::error_code error;
  fs::rename(path_, target_, error);
  if (error) return FileError("write", target_, error);
  path_.clear();
  return {};
}

}  // namespace steptape::convert
