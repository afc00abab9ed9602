#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "core/hash.h"
#include "judge/step_graph.h"

namespace steptape {

// A NaN or Inf that no other explains, and what became of it.
struct Birth {
  enum class Grade {
    kLiteral,    // The code asked for it, as for a mask.
    kTolerable,  // Healthy runs often have one like it.
    kBad,
  };

  Place place;
  Summary summary;
  Grade grade;
  const Entry* entry = nullptr;  // Null for a held tensor that had it before this step.
  uint32_t slot = 0;
  bool reported_by_device = false;
  bool familiar = false;           // The same tensor has had one in an earlier step, which did no harm.
  bool computed = false;           // An op has done arithmetic on it.
  bool looked_at = false;          // An op has made integers or bools of it, as a comparison does.
  bool tested = false;             // An op such as isnan has looked at it.
  bool in_number = false;          // It has reached a tensor of one number, which may be a loss.
  bool meets_model = false;        // It is in a tensor that was computed from the model's outputs or weights.
  bool fills_batch = false;        // It is all that a tensor of several dimensions holds, in a pass without gradients.
  bool in_module = false;          // It has reached the output of a module.
  bool discarded = false;          // An op has read it, or what came of it, and given finite results.
  bool harmful = false;            // It has reached a loss, a gradient, a weight or a model's output.
  bool was_caught = false;         // See Lineage::WasCaught.
  const Entry* updated = nullptr;  // It is in this weight, which an op has read after the step's update.
  bool fails_test = false;         // The same as `tested`, where no module has returned since.
  bool explained = false;          // It is part of a finding already.

  // The NaN or Inf is still there when the step ends, and the code did not ask for it.
  bool is_loose() const { return grade != Grade::kLiteral && !discarded && entry != nullptr; }
};

inline bool OnlyNegativeInf(const Summary& summary) { return summary.nan == 0 && summary.positive_inf == 0; }
inline bool LooksLikeMask(const Summary& s) { return OnlyNegativeInf(s) && s.zero == s.finite() && s.zero > 0; }

// What the steps before have shown.
struct NonFiniteHistory {
  StringMap<Birth> held;     // The held tensors that were not finite when the last step ended.
  StringMap<bool> harmless;  // The tensors whose NaN or Inf has done no harm.
};

// Traces each NaN and Inf of one step from its birth to where it goes. Its arguments must outlive it.
class Lineage {
 public:
  Lineage(const JudgedStep& step, const NonFiniteHistory& history);

  // In execution order.
  const std::deque<Birth>& births() const { return births_; }
  // Null for what is finite. For a held tensor that an op reads, it is that of its value as the step began.
  const Birth* Of(const Entry& entry, uint32_t slot) const {
    return slot < entry.node->outputs ? birth_of_row_[entry.first_row + slot] : nullptr;
  }
  // The first birth that is harmful, or else the first that is loose, or null. It passes over those that `excused` is
  // true of.
  const Birth* Culprit(const std::function<bool(const Birth&)>& excused = {}) const;
  // Whether the step ends just after a test has found the NaN, which has passed through a module.
  bool WasCaught(const Birth& birth) const;

 private:
  void Visit(const Entry& entry);
  bool IsInMetric(const Birth& birth, bool trained_well) const;
  bool ComesFromModel(const Entry& entry) const;
  Birth* Explain(const Entry& entry, uint32_t slot, const Summary& summary, Birth* parent);
  bool Inherits(const Entry& entry, const Summary& summary, const Birth& parent) const;
  void NoteHarm(Birth& birth);
  Birth::Grade GradeOf(const Entry& entry, const Summary& summary) const;
  bool AnyInput(const Entry& entry, const std::function<bool(const Node&, const TensorRow&)>& has) const;
  Birth* WorstInput(const Entry& entry);
  Birth* BirthOf(const StepGraph::Input& input, const Entry& reader);
  bool WasRuinedByUpdate(const Entry& held) const;

  const JudgedStep step_;
  const NonFiniteHistory& history_;
  std::deque<Birth> births_;
  std::vector<Birth*> birth_of_row_;
  std::map<const Entry*, Birth*> births_of_updates_;
  bool any_ruined_by_update_ = false;
  uint32_t last_module_position_ = 0;
  std::vector<bool> from_model_;  // By row: a path of floating-point tensors leads to it from a module or a weight.
};

}  // namespace steptape
