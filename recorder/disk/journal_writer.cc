#include "recorder/disk/journal_writer.h"

#include <algorithm>

#include "recorder/environment.h"

namespace steptape {

size_t JournalWriter::LaneOfThisThread() {
  const std::thread::id self = std::this_thread::get_id();
  auto* lane = std::ranges::find(lanes_, self, &Lane::thread);
  if (lane == lanes_.end()) {
    lane = std::ranges::min_element(lanes_, {}, &Lane::last_sequence);
    lane->thread = self;
  }
  return lane - lanes_.begin();
}

uint64_t JournalWriter::Store(size_t index, CellView& cell) {
  cell.sequence = sequence_.load(std::memory_order_relaxed) + 1;
  std::unique_lock lock(copying_, std::defer_lock);
  if (!writes_through_) lock.lock();
  StoreCell(bytes_, index, cell);
  sequence_.store(cell.sequence, std::memory_order_relaxed);
  return cell.sequence;
}

void JournalWriter::Note(CellView&& cell) {
  const size_t index = LaneOfThisThread();
  Lane& lane = lanes_[index];
  lane.last_sequence = Store(index * kCellsPerLane + lane.cells++ % kCellsPerLane, cell);
}

void JournalWriter::NoteCollective(CellView cell) {
  for (Started& earlier : collectives_) earlier.latest &= earlier.group != cell.name;
  Started* place = std::ranges::min_element(
      collectives_, {}, [](const Started& started) { return std::pair(started.latest, started.sequence); });
  *place = {true, Store(kThreadLanes * kCellsPerLane + (place - collectives_.begin()), cell), std::string(cell.name)};
}

Status JournalWriter::Update(Mark mark, std::string_view write_error) {
  const uint64_t sequence = sequence_.load(std::memory_order_relaxed);
  const bool moved = std::exchange(sequence_seen_, sequence) != sequence || status_.sequence == 0;
  if (!moved && mark == status_.mark && write_error == status_.name) return {};
  status_ = {.sequence = status_.sequence + 1,
             .mark = mark,
             .number = moved ? NowNs() : status_.number,
             .name = std::string(write_error)};
  // The two cells take turns, so that one is whole whenever the process dies.
  StoreCell(bytes_, kJournalLanes * kCellsPerLane + status_.sequence % kStatusCells,
            {.sequence = status_.sequence, .mark = mark, .number = status_.number, .name = write_error});
  if (writes_through_) return {};
  Bytes copy(bytes_.size());
  {
    const std::lock_guard lock(copying_);
    std::ranges::copy(bytes_, copy.begin());
  }
  return file_->Publish(copy);
}

}  // namespace steptape
