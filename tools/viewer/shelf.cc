#include "tools/viewer/shelf.h"

#include <algorithm>

#include "replayer/overview/sweep.h"
#include "replayer/rerun/recomputer.h"

namespace steptape::viewer {
namespace {

// Refresh takes files of the same name for the same files, but the folder may have been recorded anew.
bool IsSameRecording(const Trace& trace) {
  const Attempt& latest = trace.attempts().back();
  const auto files = TraceFiles::Find(LocalFileSystem(), trace.path());
  const std::optional<SegmentInfo> now = files.ok() ? (*files)->ReadInfo(trace.rank(), latest.number) : std::nullopt;
  return now && latest.info && now->started_ns == latest.info->started_ns;
}

}  // namespace

Result<std::string> Shelf::PathOf(const Address& address) const {
  if (address.other && runs_.size() < 2)
    return Invalid("there is no second trace. Give one: steptape view TRACE OTHER");
  return runs_[address.other ? 1 : 0].path;
}

Result<Shelf::Loan> Shelf::Borrow(const Address& address, Parts parts, const ProgressCallback& executed) {
  STEPTAPE_ASSIGN(const std::string path, PathOf(address));
  const auto turn = std::make_shared<std::unique_lock<std::recursive_mutex>>(recomputing_, std::defer_lock);
  if (address.recompute) {
    turn->lock();
    executed_ = executed;
  }
  const Key key = {address.other, address.rank, address.attempt,
                   parts == Parts::kJoinedUnlessRankIsNamed && !address.rank, address.recompute};
  STEPTAPE_ASSIGN(std::unique_ptr<Copy> copy, TakeOrOpen(key, path));
  const std::shared_ptr<Copy> lent(copy.release(), [this, turn](Copy* back) { PutBack(std::unique_ptr<Copy>(back)); });
  return Loan(lent, &lent->trace);
}

std::optional<StepRange> Shelf::SpanOf(const Address& address, const Trace& trace) {
  if (trace.rank_count() == 1) return steptape::SpanOf(trace);
  std::unique_lock lock(mutex_);
  auto& [bytes, span] = spans_[{address.other, address.attempt}];
  if (bytes == trace.bytes()) return span;
  lock.unlock();
  const std::optional<StepRange> found = SpanOfAllRanks(trace);
  lock.lock();
  bytes = trace.bytes();
  return span = found;
}

void Shelf::NoteChange() {
  const std::lock_guard lock(mutex_);
  ++changes_;
}

Result<std::unique_ptr<Shelf::Copy>> Shelf::TakeOrOpen(const Key& key, const std::string& path) {
  std::unique_lock lock(mutex_);
  const uint64_t changes = changes_;
  const auto found = std::ranges::find_if(idle_, [&](const auto& copy) { return copy->key == key; });
  if (found != idle_.end()) {
    std::unique_ptr<Copy> copy = std::move(*found);
    idle_.erase(found);
    lock.unlock();
    if (std::exchange(copy->changes, changes) == changes) return copy;
    if (IsSameRecording(copy->trace) && copy->trace.Refresh().ok()) return copy;
  } else {
    lock.unlock();
  }
  TraceOptions options = {.rank = key.rank, .attempt = key.attempt, .whole = key.whole};
  if (key.recompute) {
    WorkerOptions worker = runs_[key.other ? 1 : 0].worker;
    worker.progress = [this](uint64_t done, uint64_t total) {
      if (executed_) executed_(done, total);
    };
    std::shared_ptr<ValueSource>& source = recomputers_[key.other];
    options.value_source = source = source != nullptr ? source : MakeRecomputer(std::move(worker));
  }
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, options));
  return std::make_unique<Copy>(Copy{key, changes, std::move(trace)});
}

void Shelf::PutBack(std::unique_ptr<Copy> copy) {
  constexpr size_t kMostIdle = 8;
  const std::lock_guard lock(mutex_);
  idle_.push_front(std::move(copy));
  if (idle_.size() > kMostIdle) idle_.pop_back();
}

}  // namespace steptape::viewer
