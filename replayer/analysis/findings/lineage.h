#pragma once

#include <deque>

#include "core/hash.h"
#include "replayer/analysis/findings/step_view.h"

namespace steptape {

// A NaN or Inf that no other explains.
struct Birth {
  enum class Grade { kDeliberate, kTolerable, kBad };
  Place place;
  Summary summary;
  Grade grade;
  const Entry* entry = nullptr;  // Null for a held tensor that had it before this step.
  uint32_t slot = 0;
  bool reported_by_device = false;
  bool absorbed = false;  // An op has read it, or what came of it, and given finite results.
  bool harmful = false;
  bool explained = false;  // It is part of a finding already.
};

inline bool OnlyNegativeInf(const Summary& summary) { return summary.nan == 0 && summary.positive_inf == 0; }
inline bool LooksLikeMask(const Summary& s) { return OnlyNegativeInf(s) && s.zero == s.finite() && s.zero > 0; }

// Traces each NaN and Inf of one step to its birth. Its arguments must outlive it.
class Lineage {
 public:
  // `held` has those that the step began with.
  Lineage(const StepView& view, const StringMap<Birth>& held);

  const std::deque<Birth>& births() const { return births_; }
  // The first that matters, or null.
  const Birth* Culprit() const;
  // Null for what is finite. For a held tensor that an op reads, it is that of its value as the step began.
  const Birth* Of(const Entry& entry, uint32_t slot) const {
    return slot < entry.node->outputs ? birth_of_row_[entry.first_row + slot] : nullptr;
  }

 private:
  void Visit(const Entry& entry);
  Birth* Explain(const Entry& entry, uint32_t slot, const Summary& summary, Birth* parent);
  Birth::Grade GradeOf(const Entry& entry, const Summary& summary) const;
  bool ReadsLowestNumber(const Entry& entry) const;
  Birth* WorstInput(const Entry& entry);
  Birth* BirthOf(const StepView::Input& input);

  const StepView& view_;
  const StringMap<Birth>& held_;
  std::deque<Birth> births_;
  std::vector<Birth*> birth_of_row_;
};

// For an op's overflow: a sentence, after a space, on the large inputs that led up to it. Empty if there were none.
std::string LeadUp(const Birth& birth, const StepView& view);

}  // namespace steptape
