#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "core/bytes.h"
#include "schema/files.h"

// An attempt's journal says what its threads did last. It is a small file of cells that are overwritten in turn, in
// memory, so that it is up to date whenever the process stops. A recorder that closes well removes it.
namespace steptape {

inline constexpr size_t kThreadLanes = 7;
inline constexpr size_t kJournalLanes = kThreadLanes + 1;  // The last has the latest collectives that were started.
inline constexpr size_t kCellsPerLane = 8;
inline constexpr size_t kStatusCells = 2;  // They follow the lanes.
inline constexpr size_t kCellBytes = 496;
inline constexpr size_t kJournalBytes =
    sizeof(FileHeader) + (kJournalLanes * kCellsPerLane + kStatusCells) * kCellBytes;
static_assert(kJournalBytes == 32 << 10);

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

Bytes EmptyJournal();
// Long text is cut. If the process dies during this call, the cell reads as empty.
void StoreCell(std::span<uint8_t> journal, size_t index, const CellView& cell);

struct Journal {
  std::vector<std::vector<Cell>> lanes;  // Those in use, each oldest first. The last one changed last.
  std::vector<Cell> collectives;         // Oldest first.
  std::optional<Cell> status;
};
// Fails with kDamaged, as it may by chance while the writer is running.
Result<Journal> DecodeJournal(ByteSpan bytes);

}  // namespace steptape
