#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.h"
#include "schema/files.h"
#include "schema/ledger.h"

// An attempt's journal says what its threads did last. It is a small file of cells that are overwritten in turn, in
// memory, so that it is up to date whenever the process stops. A recorder that closes well removes it.
namespace steptape {

inline constexpr size_t kThreadLanes = 7;
inline constexpr size_t kJournalLanes = kThreadLanes + 1;  // The last has the latest collectives that were started.
inline constexpr size_t kCellsPerLane = 8;
inline constexpr size_t kStatusCells = 2;  // They follow the lanes.
inline constexpr size_t kCellBytes = 496;
// What a journal has at least. Format 1.0 ends here.
inline constexpr size_t kJournalBaseBytes =
    sizeof(FileHeader) + (kJournalLanes * kCellsPerLane + kStatusCells) * kCellBytes;
static_assert(kJournalBaseBytes == 32 << 10);
inline constexpr size_t kJournalBytes = 36 << 10;

// The cells that follow, each with one job. They hold what must be known even if the disk has no room for more.
inline constexpr size_t kHeartbeatCell = kJournalLanes * kCellsPerLane + kStatusCells;  // And the next, in turn.
inline constexpr size_t kUnjudgedCell = kHeartbeatCell + 2;
inline constexpr size_t kFindingCell = kHeartbeatCell + 3;
inline constexpr size_t kEndingCell = kHeartbeatCell + 4;

enum class Mark : uint8_t {
  kStepBegan = 1,
  kOpBegan = 2,
  kOpFinished = 3,
  kStepEnded = 4,
  // For the status cells. Their name is the error that keeps the recorder from writing, if there is one.
  kOpen = 5,
  kClosed = 6,
  // Its number is the sequence number. Its name is the ranks, a space, and the group.
  kCollective = 7,
  // Its number is the time, and its step the longest pause of the run so far, in milliseconds. Its name is the
  // process's identity, and its type that of the lock file.
  kHeartbeat = 8,
  // An op that gave a NaN or Inf, which the writer did not judge in time.
  kUnjudged = 9,
  // The attempt's gravest finding, and its ending. The functions below say how they are stored.
  kFinding = 10,
  kEnding = 11,
};

template <typename Text>
struct BasicCell {
  uint64_t sequence = 0;  // Rises over the cells of all lanes, and by itself over the status cells.
  Mark mark = Mark::kOpen;
  int64_t step = kInitialStep;
  // How many ops the step had before this. In a status cell: when a lane was last seen to change, in nanoseconds.
  int64_t number = 0;
  Phase phase = Phase::kForward;
  Text name = {};
  Text type = {};
  Text source = {};
};
using CellView = BasicCell<std::string_view>;
using Cell = BasicCell<std::string>;

CellView CellOf(const Pin& finding);
CellView CellOf(const Ending& ending);

Bytes EmptyJournal();
// Long text is cut. If the process dies during this call, the cell reads as empty.
void StoreCell(std::span<uint8_t> journal, size_t index, const CellView& cell);
// Nothing if it is empty or damaged.
std::optional<Cell> LoadCell(ByteSpan journal, size_t index);
void ClearCell(std::span<uint8_t> journal, size_t index);

struct Journal {
  std::vector<std::vector<Cell>> lanes;  // Those in use, each oldest first. The last one changed last.
  std::vector<Cell> collectives;         // Oldest first.
  std::optional<Cell> status;
  std::optional<Cell> heartbeat;
  std::optional<Cell> unjudged;
  std::optional<Pin> finding;  // Without its attempt and segments.
  std::optional<Ending> ending;
};
// Fails with kDamaged, as it may by chance while the writer is running.
Result<Journal> DecodeJournal(ByteSpan bytes);
// Adds the finding and the ending of an attempt's journal, if the ledger lacks them.
void AddToLedger(const Journal& journal, uint32_t attempt, Ledger& ledger);
// The bytes of a journal. It tries again if a running writer is in the middle of a cell.
Result<Bytes> ReadJournalFile(FileSystem& file_system, const std::string& path);

}  // namespace steptape
