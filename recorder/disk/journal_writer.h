#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "core/file_system.h"
#include "schema/journal.h"

namespace steptape {

// Keeps an attempt's journal. The run's threads take turns at Note, and the writer thread calls Update beside them.
class JournalWriter {
 public:
  // Without a file, as on a full disk, it keeps the journal in memory.
  JournalWriter(std::unique_ptr<MappedFile> file, const std::string& lock_path);

  // Adds a cell to the calling thread's lane, and gives it its sequence number. It makes no system call.
  void Note(CellView&& cell);
  // Takes the place of the oldest collective that is not the latest of its group.
  void NoteCollective(CellView cell);
  // Fills or clears one of the cells that have a single job. Each has one thread at a time that writes it.
  void Set(size_t index, const std::optional<CellView>& cell);
  // What any thread did last.
  std::optional<Cell> Latest() const;

  // Stores the status, which is kOpen or kClosed, and the heartbeat.
  Status Update(Mark mark, std::string_view write_error);
  // From here on the run's pauses count towards the longest. Start-up and the first step are slow in ways of their own.
  void NoteStepWritten() { has_steps_ = true; }
  // Whether the file is on a disk of this machine.
  bool is_local() const { return writes_through_; }

 private:
  struct Lane {
    std::thread::id thread;
    uint64_t cells = 0;
    uint64_t last_sequence = 0;
  };
  size_t LaneOfThisThread();
  // Returns the sequence number that it gave the cell.
  uint64_t Store(size_t index, CellView& cell);

  const std::unique_ptr<MappedFile> file_;
  const std::span<uint8_t> bytes_;
  const bool writes_through_;
  std::mutex copying_;  // Unless the file is written through, it keeps Note from tearing the copy that Update takes.
  std::array<Lane, kThreadLanes> lanes_;
  struct Started {
    bool latest = false;  // Of its group.
    uint64_t sequence = 0;
    std::string group;
  };
  std::array<Started, kCellsPerLane> collectives_;
  std::atomic<uint64_t> sequence_ = 0;

  uint64_t sequence_seen_ = 0;
  Cell status_;
  Cell heartbeat_;
  bool has_steps_ = false;
  bool had_steps_at_last_move_ = false;
  std::atomic<bool> has_news_ = false;  // Set has been called since the last Update.
  int64_t synced_ns_ = 0;
};

}  // namespace steptape
