#pragma once

#include <optional>
#include <unordered_map>

#include "replayer/analysis/findings/finder.h"
#include "steptape/run_facts.h"

namespace steptape {

// Tells batches that come again too soon from later epochs, from a run on one batch, and from a batch that a loop uses
// several times. docs/silent-bugs.md gives the rules.
class BatchOrder {
 public:
  struct Batch {
    uint64_t digest;
    const Tensor& first_input;
    const LoaderProgress* loader;  // Null unless a DataLoader is known to have delivered it just now.
    bool may_be_reused;            // The run has rollouts, which several updates may learn from.
    bool may_be_generated;         // No loader delivered it, and the model ran without gradients just before.
  };

  void Add(const Batch& batch);
  // Batches may have been left out before the next one.
  void Interrupt();

  const std::optional<Diagnosis>& found() const { return found_; }
  // Whether batches are coming again, and the next ones will tell why.
  bool is_undecided() const { return is_undecided_ && !found_; }
  // Whether two equal batches in a row could still lead to a finding.
  bool minds_repeats() const { return !found_ && seen_.size() > 1 && !is_reused_; }

 private:
  struct Sighting {
    uint64_t index;  // Among all batches.
    int64_t step;
    uint32_t attempt;
    int64_t position;  // In its loader's pass, or 0.
  };
  // Batches that each come again.
  struct Repeats {
    Place first;
    Sighting original = {};
    size_t length = 0;
  };

  void AddNew(const Batch& batch);
  void AddRepeat(const Batch& batch, const Sighting& earlier);
  void AddEcho(const Batch& batch);
  void AddReplay(const Batch& batch, const Sighting& earlier);
  void Report(const Repeats& repeats, const std::string& message, std::string_view remedy);

  std::unordered_map<uint64_t, Sighting> seen_;
  uint64_t count_ = 0;
  size_t repeats_ = 0;
  bool has_loader_ = false;
  bool is_reused_ = false;
  bool is_undecided_ = false;
  int64_t furthest_position_ = 0;
  bool has_seen_all_ = true;  // Otherwise a batch that seems new may not be.
  Repeats echo_;              // An echo is a batch that equals the one directly before it.
  Repeats first_echo_;        // Its length counts the batches that had an echo and were followed by a new one,
  uint64_t echoes_from_ = 0;  // since the time when this many batches had been seen.
  Repeats replay_;            // A replay is a series of earlier batches that come again in the same order.
  uint64_t replay_next_ = 0;
  bool replay_began_early_ = false;  // It is the run's first, and began with a restart or in the middle of a pass.
  size_t new_after_replay_ = 0;
  std::optional<Diagnosis> found_;
};

}  // namespace steptape
