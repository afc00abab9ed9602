#pragma once

#include <string>
#include <vector>

#include "core/file_system.h"
#include "schema/files.h"
#include "schema/model.h"

// A rank's ledger tells what the ring removed from what got lost, and carries pins from one attempt to the next. It is
// the one file that is replaced instead of appended to. trace.fbs says what each field means.
namespace steptape {

struct FileRun {
  FileKind kind;
  uint32_t first;
  uint32_t last;
};

// A set of one attempt's files.
struct FileRuns {
  std::vector<FileRun> runs = {};  // Sorted, and apart.

  // The run that has this file, or else the next of its kind, or null.
  const FileRun* From(FileKind kind, uint32_t segment) const;
  bool Has(FileKind kind, uint32_t segment) const;
  void Add(FileRun run);
  void Remove(FileKind kind, uint32_t segment);
};

struct Ending {
  enum class Cause : uint8_t { kException = 1, kInterrupt = 2, kExit = 3 };
  Cause cause = Cause::kException;
  std::string type = {};
  std::string message = {};
  std::string source = {};
  bool follows_peer = false;
  int64_t step = kInitialStep;
  int64_t time_ns = 0;
  std::string op = {};
  std::string op_type = {};
  std::string op_source = {};
  Phase phase = Phase::kForward;
  SourceLines lines = {};  // Of `source`.
};

struct AttemptEntry {
  uint32_t attempt = 0;
  int64_t first_step = kInitialStep;
  int64_t last_step = kInitialStep;
  bool closed = false;
  uint32_t last_segment = 0;
  FileRuns evicted = {};
  std::vector<uint32_t> cut_short = {};
  FileRuns lost = {};
  JobTie job = {};
  std::vector<uint32_t> name_hashes = {};
  std::optional<Ending> ending = {};
  FileRuns rollups = {};
  uint64_t unjudged_steps = 0;

  // Keeps only what a reader needs, so that the list is no longer than that of the files which remain.
  void NoteEvicted(FileKind kind, uint32_t segment);
};

// The reason of a pin that `steptape snapshot` asked for.
inline constexpr std::string_view kSnapshotReason = "snapshot";

struct Pin {
  uint32_t attempt = 0;
  int64_t step = 0;
  std::string reason;
  std::string tensor;
  uint32_t first_segment = 0;
  uint32_t segment = 0;
  uint32_t last_segment = 0;
  std::string op_type = {};
  std::string source = {};
  Phase phase = Phase::kForward;
  bool harmful = false;
};

struct Ledger {
  std::vector<AttemptEntry> attempts;  // By number.
  std::vector<Pin> pins;
  std::vector<Pin> findings = {};

  const AttemptEntry* Find(uint32_t attempt) const;
  // Adds an entry if there is none.
  AttemptEntry& Of(uint32_t attempt);
  // For steps and values files.
  bool WasEvicted(const FileName& file) const;
};

// A ledger that does not exist is empty.
Result<Ledger> ReadLedger(FileSystem& file_system, const std::string& path);
Bytes LedgerFile(const Ledger& ledger);

}  // namespace steptape
