#pragma once

#include <optional>

#include "judge/lineage.h"

namespace steptape {

// Decides, step by step, whether a NaN or Inf matters. The recorder pins what it finds, and `check` reports it.
// docs/findings.md gives the rules.
class NonFiniteJudge {
 public:
  struct Ruling {
    // The step's new finding. Its entry, if it has one, points into the step's layout.
    std::optional<Birth> finding;
    // Where the gradients first overflowed, if a scaler skipped the step for that.
    std::optional<Place> scaler_overflow;
    bool had_births = false;   // Some op gave a NaN or Inf, whether or not it matters.
    bool ruins_model = false;  // A parameter or its optimizer's state turned bad in the step.
  };

  Ruling Judge(const JudgedStep& step);
  // In place of that, for a step in which all is finite. It spares the caller the step's graph.
  void PassOver(bool has_gradients, bool has_scaler);
  // Whether the held tensors are all finite, so that PassOver may be used.
  bool is_clear() const { return history_.held.empty(); }
  const NonFiniteHistory& history() const { return history_; }

 private:
  std::optional<Birth> JudgeOps(const JudgedStep& step, Ruling& ruling);
  bool MayBeSkipped(const JudgedStep& step) const;
  void RememberHarmless(const Lineage& lineage, const JudgedStep& step);
  // Returns the first held tensor that has turned bad.
  std::optional<Birth> FollowHeldTensors(const JudgedStep& step, bool explained);

  NonFiniteHistory history_;
  bool ruined_ = false;  // A parameter is not finite, after which all else is a consequence.
  bool has_seen_a_step_ = false;
  std::optional<bool> uses_scaler_;  // Not known until a step has had gradients.
};

// "nan", "inf" or "overflow".
std::string_view ConditionOf(const Birth& finding);

}  // namespace steptape
