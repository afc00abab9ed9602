#pragma once

#include <list>
#include <mutex>

#include "replayer/ranks/pool.h"
#include "tools/viewer/question.h"

namespace steptape::viewer {

// The one or two traces that are served. A Trace is for one thread at a time, so requests borrow them. Thread-safe.
class Shelf {
 public:
  struct Run {
    std::string path;
    WorkerOptions worker;  // That recomputes its values.
  };
  // It goes back when it is released, which must be on the thread that borrowed it.
  using Loan = std::shared_ptr<Trace>;
  enum class Parts { kAsRecorded, kJoinedUnlessRankIsNamed };

  explicit Shelf(std::vector<Run> runs) : runs_(std::move(runs)) {}

  const std::vector<Run>& runs() const { return runs_; }
  Result<std::string> PathOf(const Address& address) const;

  // One that recomputes is lent to one request at a time, and tells `executed` of its progress. That must not throw.
  Result<Loan> Borrow(const Address& address, Parts parts, const ProgressCallback& executed = {});
  // Of all ranks. It is worked out again only when the files have grown or shrunk.
  std::optional<StepRange> SpanOf(const Address& address, const Trace& trace);
  // The files may have changed, so later loans look at them again.
  void NoteChange();

 private:
  struct Key {
    bool other;
    std::optional<uint32_t> rank, attempt;
    bool whole, recompute;
    bool operator==(const Key&) const = default;
  };
  struct Copy {
    Key key;
    uint64_t changes;  // That it has seen.
    Trace trace;
  };
  Result<std::unique_ptr<Copy>> TakeOrOpen(const Key& key, const std::string& path);
  void PutBack(std::unique_ptr<Copy> copy);

  const std::vector<Run> runs_;

  std::recursive_mutex recomputing_;  // Guards the next two. One request may borrow both traces.
  std::map<bool, std::shared_ptr<ValueSource>> recomputers_;
  ProgressCallback executed_;

  std::mutex mutex_;  // Guards the rest.
  uint64_t changes_ = 0;
  std::list<std::unique_ptr<Copy>> idle_;  // The latest first.
  // By trace and attempt, with the bytes that the files had.
  std::map<std::pair<bool, std::optional<uint32_t>>, std::pair<uint64_t, std::optional<StepRange>>> spans_;
};

}  // namespace steptape::viewer
