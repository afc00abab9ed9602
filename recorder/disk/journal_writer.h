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
  explicit JournalWriter(std::unique_ptr<MappedFile> file)
      : file_(std::move(file)), bytes_(file_->bytes()), writes_through_(file_->writes_through()) {}

  // Adds a cell to the calling thread's lane, and gives it its sequence number. It makes no system call.
  void Note(CellView&& cell);
  // Takes the place of the oldest collective that is not the latest of its group.
  void NoteCollective(CellView cell);
  // Stores the status, which is kOpen or kClosed, if there is any news.
  Status Update(Mark mark, std::string_view write_error);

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
};

}  // namespace steptape
