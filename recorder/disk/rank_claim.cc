#include "recorder/disk/rank_claim.h"

#include <algorithm>
#include <limits>

#include "core/errors.h"
#include "core/machine.h"
#include "recorder/disk/directory_check.h"
#include "schema/liveness.h"

namespace steptape {
namespace {

Status Survey(RankClaim& claim) {
  STEPTAPE_ASSIGN(const std::vector<DirectoryEntry> entries, claim.file_system->List(claim.directory));
  for (const DirectoryEntry& entry : entries) {
    const std::optional<FileName> name = ParseFileName(entry.name);
    if (name) claim.ranks_seen = std::max(claim.ranks_seen, name->id.rank + 1);
    if (!name || name->id.rank != claim.rank) continue;
    claim.sizes[*name] = entry.size;
    claim.attempt = std::max(claim.attempt, name->id.attempt + 1);
  }
  if (claim.attempt > std::numeric_limits<int32_t>::max()) {
    return Invalid("'{}' has no attempt number left. Choose another path", claim.directory);
  }
  Result<Ledger> ledger = ReadLedger(*claim.file_system, claim.PathOf(LedgerName(claim.rank)));
  if (!ledger.ok()) {
    if (ledger.error().code != ErrorCode::kDamaged) return ledger.error();
    claim.ledger_damage = ledger.error().message;
    return {};
  }
  // What it says of later attempts than have files is about a trace that someone removed.
  claim.ledger = *std::move(ledger);
  std::erase_if(claim.ledger.attempts, [&](const AttemptEntry& entry) { return entry.attempt >= claim.attempt; });
  for (std::vector<Pin>* pins : {&claim.ledger.pins, &claim.ledger.findings})
    std::erase_if(*pins, [&](const Pin& pin) { return pin.attempt >= claim.attempt; });
  return {};
}

// On a full disk the last attempt may have left its finding and its ending in its journal alone, which the ring evicts.
void TakeOverJournal(RankClaim& claim) {
  const uint32_t last = claim.attempt - 1;
  const Result<Bytes> bytes =
      ReadJournalFile(*claim.file_system, claim.PathOf(Format({{claim.rank, last, 0}, FileKind::kJournal})));
  if (const Result<Journal> journal = bytes.ok() ? DecodeJournal(*bytes) : bytes.error(); journal.ok())
    AddToLedger(*journal, last, claim.ledger);
}

Error BeingRecorded(const RankClaim& claim) {
  return MakeError(ErrorCode::kAlreadyExists,
                   "rank {} of '{}' is being recorded already. Close that recorder, or choose another path or rank",
                   claim.rank, claim.directory);
}

}  // namespace

Result<RankClaim> RankClaim::Take(FileSystem& file_system, const std::string& directory, uint32_t rank,
                                  IfExists if_exists) {
  RankClaim claim = {&file_system, directory, rank};
  STEPTAPE_TRY(CheckDirectory(file_system, directory));
  STEPTAPE_TRY(file_system.CreateDirectories(directory));
  const std::string lock_path = claim.PathOf(LockName(rank));
  Result<std::unique_ptr<FileLock>> lock = file_system.Lock(lock_path, kWriterLock);
  if (!lock.ok() && lock.error().code == ErrorCode::kAlreadyExists) return BeingRecorded(claim);
  STEPTAPE_ASSIGN(claim.writer_lock, std::move(lock));
  STEPTAPE_TRY(Survey(claim));
  if (claim.attempt > 0 && if_exists == IfExists::kError) {
    return MakeError(ErrorCode::kAlreadyExists,
                     "'{}' already holds a trace of rank {}. Choose another path, or let if_exists append an attempt",
                     directory, rank);
  }
  if (claim.attempt > 0) {
    // The lock that was just taken may be local to this machine.
    if (LivenessOf(file_system, directory, rank, claim.attempt - 1, NowNs()) == Liveness::kAlive)
      return BeingRecorded(claim);
    TakeOverJournal(claim);
  }
  if (const std::string marker = claim.PathOf(std::string(kUnrecordedCommandName)); file_system.Open(marker).ok())
    std::ignore = file_system.Remove(marker);
  std::ignore = file_system.Resize(lock_path, 0);  // A request for a snapshot was meant for an earlier attempt.
  STEPTAPE_ASSIGN(claim.attempt_lock, file_system.Lock(lock_path, AttemptLock(claim.attempt)));
  return claim;
}

}  // namespace steptape
