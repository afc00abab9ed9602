#include "tools/convert/staged_output.h"

#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <random>
#include <set>
#include <thread>

#include "core/errors.h"
#include "core/posix/descriptor.h"

namespace steptape::convert {
namespace {

namespace fs = std::filesystem;

// The outputs under way. A signal handler may not remove files, so it wakes a thread that does, and then lets the
// signal end the process.
class Unfinished {
 public:
  static Unfinished& Get() {
    static auto* const instance = new Unfinished;  // Its thread outlives main.
    return *instance;
  }

  void Add(const fs::path& path) {
    const std::lock_guard lock(mutex_);
    paths_.insert(path);
  }

  // After a signal it never returns, so the removal is not cut short by an exit.
  void Forget(const fs::path& path) {
    const std::lock_guard lock(mutex_);
    paths_.erase(path);
  }

 private:
  Unfinished() {
    sem_init(&woken_, /*pshared=*/0, /*value=*/0);
    std::thread([this] { RemoveAllOnSignal(); }).detach();
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      const auto before = std::signal(number, [](int caught) {
        caught_ = caught;
        sem_post(&woken_);
      });
      if (before != SIG_DFL) std::signal(number, before);  // As under nohup.
    }
  }

  void RemoveAllOnSignal() {
    while (sem_wait(&woken_) != 0) continue;
    const std::lock_guard lock(mutex_);
    for (const fs::path& path : paths_) {
      // Other threads still add files. It moves out of their reach, and a link to nowhere keeps them from starting
      // anew.
      const fs::path doomed = path.native() + ".removed";
      std::error_code ignored;
      fs::rename(path, doomed, ignored);
      fs::create_symlink(path, path, ignored);
      fs::remove_all(doomed, ignored);
      fs::remove_all(path, ignored);
    }
    std::signal(caught_, SIG_DFL);
    std::raise(caught_);
  }

  static inline sem_t woken_;
  static inline std::atomic<int> caught_;
  std::mutex mutex_;
  std::set<fs::path> paths_;
};

}  // namespace

StagedOutput::StagedOutput(fs::path target)
    : target_(std::move(target)), path_(fmt::format("{}.{:08x}.part", target_.native(), std::random_device()())) {
  Unfinished::Get().Add(path_);
}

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
    return MakeError(ErrorCode::kAlreadyExists, "'{}' exists. Name a new file", target);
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
  if (path_.empty()) return;
  std::error_code ignored;
  fs::remove_all(path_, ignored);
  Unfinished::Get().Forget(path_);
}

Status StagedOutput::Publish() {
  Unfinished::Get().Forget(path_);
  std::error_code error;
  fs::rename(path_, target_, error);
  if (error) return FileError("write", target_, error);
  path_.clear();
  return {};
}

}  // namespace steptape::convert
