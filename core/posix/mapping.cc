// A store to a mapped file survives SIGKILL and costs no system call. It has two ways of hurting the run: it can wait
// for a file server, so only local disks are mapped; and it raises SIGBUS if the file is cut or its disk fails, so a
// handler then puts ordinary memory in the file's place.
#include "core/posix/mapping.h"

#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <mutex>

namespace steptape {
namespace {

bool IsOnLocalDisk(const Descriptor& file) {
  // Not those that copy on write, where a store needs room that a full disk lacks.
  constexpr std::array<uint32_t, 4> kLocal = {EXT4_SUPER_MAGIC, XFS_SUPER_MAGIC, TMPFS_MAGIC, OVERLAYFS_SUPER_MAGIC};
  struct statfs system {};
  return fstatfs(file.get(), &system) == 0 && std::ranges::count(kLocal, static_cast<uint32_t>(system.f_type)) > 0;
}

struct GuardedRange {
  std::atomic<uint8_t*> begin = nullptr;
  std::atomic<size_t> size = 0;
};
std::array<GuardedRange, 64> guarded_ranges;
struct sigaction earlier_action;

void OnBusError(int number, siginfo_t* info, void* context) {
  const bool is_fault = info->si_code > 0;
  for (const GuardedRange& range : guarded_ranges) {
    uint8_t* begin = range.begin;
    const size_t size = range.size;
    if (!is_fault || reinterpret_cast<uintptr_t>(info->si_addr) - reinterpret_cast<uintptr_t>(begin) >= size) continue;
    if (mmap(begin, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) return;
  }
  if ((earlier_action.sa_flags & SA_SIGINFO) != 0) return earlier_action.sa_sigaction(number, info, context);
  if (earlier_action.sa_handler == SIG_IGN && !is_fault) return;
  if (earlier_action.sa_handler != SIG_DFL && earlier_action.sa_handler != SIG_IGN) {
    return earlier_action.sa_handler(number);
  }
  signal(number, SIG_DFL);
  raise(number);
}

// Null if there are too many.
GuardedRange* Guard(uint8_t* begin, size_t size) {
  static std::once_flag installed;
  std::call_once(installed, [] {
    struct sigaction action {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_action);
  });
  for (GuardedRange& range : guarded_ranges) {
    uint8_t* free = nullptr;
    if (!range.begin.compare_exchange_strong(free, begin)) continue;
    range.size = size;
    return &range;
  }
  return nullptr;
}

class SharedMapping final : public MappedFile {
 public:
  explicit SharedMapping(GuardedRange& range) : range_(range), bytes_(range.begin.load(), range.size.load()) {}
  ~SharedMapping() override {
    range_.size = 0;
    range_.begin = nullptr;
    munmap(bytes_.data(), bytes_.size());
  }

  std::span<uint8_t> bytes() override { return bytes_; }
  bool writes_through() const override { return true; }
  Status Publish(ByteSpan, bool) override { return {}; }

 private:
  GuardedRange& range_;
  std::span<uint8_t> bytes_;
};

class PublishedCopy final : public MappedFile {
 public:
  PublishedCopy(Descriptor file, ByteSpan contents)
      : file_(std::move(file)), bytes_(contents.begin(), contents.end()) {}

  std::span<uint8_t> bytes() override { return bytes_; }
  bool writes_through() const override { return false; }
  Status Publish(ByteSpan copy, bool to_other_machines) override {
    const bool written = pwrite(file_.get(), copy.data(), copy.size(), 0) == std::ssize(copy);
    return written && (!to_other_machines || fdatasync(file_.get()) == 0) ? Status() : file_.LastError("write");
  }

 private:
  Descriptor file_;
  Bytes bytes_;
};

}  // namespace

std::unique_ptr<MappedFile> Map(Descriptor file, ByteSpan contents) {
  void* address = IsOnLocalDisk(file)
                      ? mmap(nullptr, contents.size(), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0)
                      : MAP_FAILED;
  if (address != MAP_FAILED) {
    mlock(address, contents.size());  // Where that is allowed, no store waits for a read.
    if (GuardedRange* range = Guard(static_cast<uint8_t*>(address), contents.size())) {
      return std::make_unique<SharedMapping>(*range);
    }
    munmap(address, contents.size());
  }
  return std::make_unique<PublishedCopy>(std::move(file), contents);
}

}  // namespace steptape
