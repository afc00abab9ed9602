#include "schema/journal.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>

#include "core/errors.h"
#include "core/hash.h"
#include "core/text.h"
#include "schema/limits.h"

namespace steptape {
namespace {

// A cell is a checksum of the rest, this head, and the three texts. A checksum of 0 marks it as empty.
struct Head {
  uint64_t sequence;
  int64_t step;
  int64_t number;
  Mark mark;
  Phase phase;
  uint16_t name_size, type_size, source_size;
};
static_assert(sizeof(Head) == 32);
constexpr size_t kTextBytes = kCellBytes - sizeof(uint64_t) - sizeof(Head);
constexpr size_t kMostNameBytes = 300, kMostTypeBytes = 64;

size_t OffsetOf(size_t cell) { return sizeof(FileHeader) + cell * kCellBytes; }

uint64_t CellChecksum(ByteSpan contents) { return std::max<uint64_t>(Checksum(contents), 1); }

Result<std::vector<Cell>> DecodeCells(ByteSpan journal, size_t first, size_t count) {
  std::vector<Cell> cells;
  for (size_t index = first; index < first + count; ++index) {
    const uint8_t* cell = &journal[OffsetOf(index)];
    uint64_t checksum = 0;
    Head head{};
    std::memcpy(&checksum, cell, sizeof(checksum));
    std::memcpy(&head, cell + sizeof(checksum), sizeof(head));
    if (checksum == 0) continue;
    const size_t text_size = size_t{head.name_size} + head.type_size + head.source_size;
    if (text_size > kTextBytes || checksum != CellChecksum({cell + sizeof(checksum), sizeof(head) + text_size}) ||
        head.step < kInitialStep || head.step > kMaxStep || head.number < 0) {
      return MakeError(ErrorCode::kDamaged, "its cell at byte {} fails its checksum", OffsetOf(index));
    }
    const std::string_view text(reinterpret_cast<const char*>(cell) + sizeof(checksum) + sizeof(head), text_size);
    cells.push_back({head.sequence, head.mark, head.step, head.number, std::min(head.phase, kLastPhase),
                     ValidUtf8(text.substr(0, head.name_size)), ValidUtf8(text.substr(head.name_size, head.type_size)),
                     ValidUtf8(text.substr(head.name_size + head.type_size))});
  }
  std::ranges::sort(cells, {}, &Cell::sequence);
  return cells;
}

// A finding's number is its reason's place in this list, times two, plus one if it is harmful.
constexpr std::array<std::string_view, 3> kFindingReasons = {"nan", "inf", "overflow"};
// An ending's number is its cause, plus this if it follows a peer.
constexpr int64_t kFollowsPeer = 256;

Status DecodeSingleCells(ByteSpan bytes, Journal& journal) {
  STEPTAPE_ASSIGN(std::vector<Cell> cells, DecodeCells(bytes, kHeartbeatCell, kEndingCell + 1 - kHeartbeatCell));
  for (Cell& cell : cells) {
    if (cell.mark == Mark::kFinding) {
      const std::string reason(kFindingReasons.at(cell.number / 2 % kFindingReasons.size()));
      journal.finding = {0,         cell.step,   reason,     cell.name,           0, 0, 0,
                         cell.type, cell.source, cell.phase, cell.number % 2 == 1};
    } else if (cell.mark == Mark::kEnding) {
      const auto cause = static_cast<Ending::Cause>(std::clamp<int64_t>(cell.number % kFollowsPeer, 1, 3));
      journal.ending = {cause,
                        cell.type,
                        cell.name,
                        cell.source,
                        cell.number >= kFollowsPeer,
                        cell.step,
                        static_cast<int64_t>(cell.sequence)};
    } else if (cell.mark == Mark::kHeartbeat || cell.mark == Mark::kUnjudged) {
      (cell.mark == Mark::kHeartbeat ? journal.heartbeat : journal.unjudged) = std::move(cell);
    }
  }
  return {};
}

}  // namespace

CellView CellOf(const Pin& finding) {
  const int64_t reason = std::ranges::find(kFindingReasons, finding.reason) - kFindingReasons.begin();
  return {0,
          Mark::kFinding,
          finding.step,
          2 * reason + (finding.harmful ? 1 : 0),
          finding.phase,
          finding.tensor,
          finding.op_type,
          finding.source};
}

// Its sequence number is its time.
CellView CellOf(const Ending& ending) {
  return {static_cast<uint64_t>(ending.time_ns),
          Mark::kEnding,
          ending.step,
          static_cast<int64_t>(ending.cause) + (ending.follows_peer ? kFollowsPeer : 0),
          Phase::kForward,
          ending.message,
          ending.type,
          ending.source};
}

Bytes EmptyJournal() {
  Bytes journal(kJournalBytes);
  std::ranges::copy(BytesOf(MakeFileHeader(FileKind::kJournal)), journal.begin());
  return journal;
}

void StoreCell(std::span<uint8_t> journal, size_t index, const CellView& cell) {
  const std::string_view name = cell.name.substr(0, kMostNameBytes), type = cell.type.substr(0, kMostTypeBytes);
  const size_t room = kTextBytes - name.size() - type.size();
  const std::string_view source = cell.source.substr(cell.source.size() - std::min(room, cell.source.size()));
  const Head head = {cell.sequence,
                     cell.step,
                     cell.number,
                     cell.mark,
                     cell.phase,
                     static_cast<uint16_t>(name.size()),
                     static_cast<uint16_t>(type.size()),
                     static_cast<uint16_t>(source.size())};
  uint8_t* const start = &journal[OffsetOf(index)];
  uint8_t* const contents = start + sizeof(uint64_t);
  const auto publish = [start](uint64_t checksum) {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    std::memcpy(start, &checksum, sizeof(checksum));
    std::atomic_signal_fence(std::memory_order_seq_cst);
  };
  publish(0);
  std::memcpy(contents, &head, sizeof(head));
  uint8_t* end = contents + sizeof(head);
  for (const std::string_view text : {name, type, source}) {
    if (!text.empty()) std::memcpy(end, text.data(), text.size());
    end += text.size();
  }
  publish(CellChecksum({contents, end}));
}

std::optional<Cell> LoadCell(ByteSpan journal, size_t index) {
  Result<std::vector<Cell>> cells = DecodeCells(journal, index, 1);
  return cells.ok() && !cells->empty() ? std::optional(std::move(cells->front())) : std::nullopt;
}

void ClearCell(std::span<uint8_t> journal, size_t index) {
  std::memset(&journal[OffsetOf(index)], 0, sizeof(uint64_t));
}

void AddToLedger(const Journal& journal, uint32_t attempt, Ledger& ledger) {
  if (journal.ending && !ledger.Of(attempt).ending) ledger.Of(attempt).ending = journal.ending;
  const auto is_as_grave = [&](const Pin& known) {
    return known.attempt == attempt && (known.harmful || !journal.finding->harmful);
  };
  if (journal.finding && std::ranges::none_of(ledger.findings, is_as_grave))
    ledger.findings.emplace_back(*journal.finding).attempt = attempt;
}

Result<Bytes> ReadJournalFile(FileSystem& file_system, const std::string& path) {
  constexpr int kTries = 16;
  for (int tries = 1;; ++tries) {
    Result<Bytes> bytes = file_system.Read(path, kJournalBytes);
    if (!bytes.ok() || tries == kTries || DecodeJournal(*bytes).ok()) return bytes;
  }
}

Result<Journal> DecodeJournal(ByteSpan bytes) {
  Journal journal;
  if (bytes.size() < kJournalBaseBytes) return Error{ErrorCode::kDamaged, "its end is cut off"};
  FileHeader header{};
  std::memcpy(&header, bytes.data(), sizeof(header));
  STEPTAPE_TRY(CheckFileHeader(header, FileKind::kJournal));
  for (size_t lane = 0; lane < kThreadLanes; ++lane) {
    STEPTAPE_ASSIGN(std::vector<Cell> cells, DecodeCells(bytes, lane * kCellsPerLane, kCellsPerLane));
    if (!cells.empty()) journal.lanes.push_back(std::move(cells));
  }
  std::ranges::sort(journal.lanes, {}, [](const std::vector<Cell>& lane) { return lane.back().sequence; });
  STEPTAPE_ASSIGN(journal.collectives, DecodeCells(bytes, kThreadLanes * kCellsPerLane, kCellsPerLane));
  STEPTAPE_ASSIGN(std::vector<Cell> status, DecodeCells(bytes, kJournalLanes * kCellsPerLane, kStatusCells));
  if (!status.empty()) journal.status = std::move(status.back());
  if (header.minor == 0) return journal;
  if (bytes.size() < kJournalBytes) return Error{ErrorCode::kDamaged, "its end is cut off"};
  STEPTAPE_TRY(DecodeSingleCells(bytes, journal));
  return journal;
}

}  // namespace steptape
