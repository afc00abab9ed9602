#pragma once

#include <optional>

#include "core/hash.h"
#include "replayer/analysis/findings/finder.h"

namespace steptape {

// Gathers the tensors that show a symptom for several steps. A step that cannot be judged, because it is not finite,
// was skipped or was not read, neither counts nor ends a streak.
class Streaks {
 public:
  // `describe` is called when a streak begins. It counts once it has lasted `needed` steps.
  template <typename Describe>
  void Observe(const Tensor& tensor, bool shows, size_t needed, const Describe& describe) {
    const std::string& name = tensor.node().name;
    if (!shows) {
      if (!open_.empty()) open_.erase(name);
      return;
    }
    last_shown_ = tensor.step().number;
    auto streak = open_.find(name);
    if (streak == open_.end()) streak = open_.emplace(name, Streak{describe()}).first;
    auto& [start, length] = streak->second;
    if (++length < needed) return;
    if (!first_) first_ = start;
    if (first_->place.tensor == start.place.tensor && length > longest_) {
      longest_ = length;
      span_ = {start.place.step, tensor.step().number};
    }
    counted_.try_emplace(name);
  }
  // Whether a streak has begun, and the next steps will decide on it. One whose tensor is gone stays open for good.
  bool is_undecided(int64_t step) const { return !first_ && !open_.empty() && last_shown_ == step; }
  // Names the first such tensor, and counts the others.
  void Conclude(Conclusions& found) const;

 private:
  struct Streak {
    Diagnosis start;
    size_t length = 0;
  };
  StringMap<Streak> open_;
  StringMap<bool> counted_;
  std::optional<Diagnosis> first_;
  int64_t last_shown_ = kNoStep;
  size_t longest_ = 0;  // Of the first tensor's streaks.
  StepRange span_;      // Of that one.
};

}  // namespace steptape
