#include "schema/liveness.h"

#include <chrono>
#include <thread>

#include "core/machine.h"
#include "core/posix/process.h"

namespace steptape {
namespace {

// Nothing if the journal is gone or closed, or has no heartbeat.
std::optional<Cell> ReadHeartbeat(FileSystem& file_system, const std::string& path) {
  const Result<Bytes> bytes = ReadJournalFile(file_system, path);
  const Result<Journal> journal = bytes.ok() ? DecodeJournal(*bytes) : bytes.error();
  const bool open = journal.ok() && !(journal->status && journal->status->mark == Mark::kClosed);
  return open ? journal->heartbeat : std::nullopt;
}

}  // namespace

Liveness LivenessOf(FileSystem& file_system, const std::string& directory, uint32_t rank, uint32_t attempt,
                    int64_t since_ns) {
  const std::string lock_path = directory + "/" + LockName(rank);
  const Result<bool> locked = file_system.IsLocked(lock_path, AttemptLock(attempt));
  if (locked.ok() && *locked) return Liveness::kAlive;

  const std::string journal_path = directory + "/" + Format({{rank, attempt, 0}, FileKind::kJournal});
  const std::optional<Cell> first = ReadHeartbeat(file_system, journal_path);
  if (!first) return locked.ok() ? Liveness::kGone : Liveness::kUnknown;
  const std::string lock_file = FileIdentity(lock_path);
  if (lock_file.empty()) return Liveness::kGone;  // This is a copy, which `recover` or `extract` made.
  if (const ProcessState process = StateOfProcess(first->name); process != ProcessState::kOnAnotherMachine)
    return process == ProcessState::kAlive && first->type == lock_file ? Liveness::kAlive : Liveness::kGone;

  const int64_t now = NowNs();
  if (first->number > since_ns && first->number <= now) return Liveness::kAlive;
  const int64_t deadline = std::min(first->number, now) + kSilenceOfTheDeadNs;
  while (NowNs() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    const std::optional<Cell> next = ReadHeartbeat(file_system, journal_path);
    if (!next || next->number != first->number) return next ? Liveness::kAlive : Liveness::kGone;
  }
  return Liveness::kGone;
}

}  // namespace steptape
