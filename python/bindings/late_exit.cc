#include "python/bindings/late_exit.h"

#include <unistd.h>

#include <cstdlib>
#include <memory>

#include "core/errors.h"
#include "core/file_system.h"
#include "core/machine.h"
#include "schema/files.h"
#include "schema/ledger.h"

namespace steptape::python {
namespace {

struct ClosedAttempt {
  std::string directory;
  uint32_t rank;
  uint32_t attempt;
  bool replaces_ending;
  pid_t process;
};

Status NoteExitStatus(const ClosedAttempt& closed, int status) {
  FileSystem& file_system = LocalFileSystem();
  const std::string path = closed.directory + "/" + LedgerName(closed.rank);
  STEPTAPE_TRY(file_system.Open(path));
  STEPTAPE_ASSIGN(const auto lock, file_system.Lock(closed.directory + "/" + LockName(closed.rank), kWriterLock));
  STEPTAPE_ASSIGN(Ledger ledger, ReadLedger(file_system, path));
  const AttemptEntry* entry = ledger.Find(closed.attempt);
  if (entry == nullptr || (entry->ending && !closed.replaces_ending)) return {};
  ledger.Of(closed.attempt).ending = {.cause = Ending::Cause::kExit,
                                      .type = "SystemExit",
                                      .message = fmt::format("status {}", status),
                                      .step = entry->last_step,
                                      .time_ns = NowNs()};
  return file_system.Replace(path, LedgerFile(ledger), /*sync=*/false);
}

void OnExit(int status, void* context) noexcept try {
  const std::unique_ptr<ClosedAttempt> closed(static_cast<ClosedAttempt*>(context));
  if (status != 0 && closed->process == getpid()) std::ignore = NoteExitStatus(*closed, status);
} catch (const std::exception&) {
  // The exit status must stay the script's own.
}

}  // namespace

void NoteExitStatusLater(std::string directory, uint32_t rank, uint32_t attempt, bool replaces_ending) {
  on_exit(OnExit, new ClosedAttempt{std::move(directory), rank, attempt, replaces_ending, getpid()});
}

}  // namespace steptape::python
