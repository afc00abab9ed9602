#pragma once

#include <deque>
#include <set>

#include "replayer/analysis/diff/cause.h"

namespace steptape {

// Walks the tensors of two steps of one program, up to the first pair that is apart. It takes steps in order, and
// remembers the differences that it has let pass.
class StepDiff {
 public:
  // With `of_stages`, what only one of them has may be on another rank of the other.
  StepDiff(const Trace& a, const Trace& b, const DiffOptions& options, DiffReport& report, bool of_stages)
      : a_(a), b_(b), options_(options), report_(report), of_stages_(of_stages) {}

  // With `starting`, these are the steps before the two that are compared, and only their held tensors count.
  std::optional<Divergence> Compare(const Step& a, const Step& b, const Settings& settings, bool starting);
  // Whether the state that the next steps begin with has been compared.
  void set_start_is_compared(bool is_compared) { start_is_compared_ = is_compared; }
  // Goes through all tensors of two steps. It needs a tolerance.
  Ranking Rank(const Step& a, const Step& b) const;
  // On what one run alone has, and what was not compared.
  void AddNotes();

 private:
  // The differences that the tolerance or a pattern let pass.
  struct Passed {
    std::optional<Divergence> cause;  // Of the first, or with a tolerance of the last that was a jump.
    double error = 0;                 // The largest.
    double error_of_held = 0;
    double rounding = 0;  // The largest error that was reached without a jump.
  };

  bool IsWanted(const Trace& trace, const Tensor& tensor) const;
  bool Counts(const Tensor& tensor) const;
  std::optional<Divergence> CompareEntries(const Step& a, const Step& b, const Alignment& alignment,
                                           const Settings& settings, bool starting);
  std::optional<Divergence> WalkEntries(const Step& a, const Step& b, const Alignment& alignment,
                                        const Settings& settings, bool starting);
  std::optional<Divergence> CompareLaterWrites(const Step& a, const Step& b, const Alignment& alignment);
  std::optional<Divergence> FindUnpaired(const Step& a, const Step& b, const Alignment& alignment,
                                         const Settings& settings, bool parameters) const;
  bool DifferInBits(const Tensor& a, const Tensor& b, bool wanted);
  void NoteUnreadable(const Tensor& a, const Tensor& b);
  std::optional<Divergence> Judge(const Tensor& a, const Tensor& b, bool wanted,
                                  const std::function<Divergence()>& explain);

  const Trace &a_, &b_;
  const DiffOptions& options_;
  DiffReport& report_;
  bool of_stages_;
  std::deque<Alignment> alignments_;
  bool start_is_compared_ = false;
  Passed passed_;
  // The step's first tensor that is apart, if rounding may be all of that. A later jump takes its place.
  std::optional<Divergence> by_rounding_;
  std::set<std::string> only_a_, only_b_, skipped_, uncounted_;
};

}  // namespace steptape
