#pragma once

#include "replayer/analysis/findings/finder.h"
#include "replayer/analysis/findings/history.h"
#include "replayer/trace/trace.h"

namespace steptape {

// Shows one rank's steps to all finders.
class Diagnoser {
 public:
  // The trace must outlive it.
  explicit Diagnoser(const Trace& trace);

  // Steps come in order. `when` is the step's number, or for an initial state that of the step that began with it.
  void Add(std::shared_ptr<const Step> step, int64_t when);
  // For a step that has since got a logged number that is not finite.
  void AddAgain(std::shared_ptr<const Step> step);
  // The steps of a roll-up that some finder needs, ascending. Call it before any of them is added.
  std::vector<int64_t> Skim(const RollUp& rollup);
  bool NeedsNextStep() const;
  // It may be called again after more steps.
  Conclusions Conclude() const;

 private:
  void AddOutOfTurn(std::shared_ptr<const Step> step, int64_t when);
  RunContext ContextOf(const Step& step) const;
  bool BeginsOtherModel();

  const Trace& trace_;
  NonFiniteJudge judge_;
  StepView view_;
  std::optional<uint32_t> attempt_;  // Of the last step,
  RunContext context_;               // and what is known of that attempt.
  std::vector<History> losses_;      // By optimizer.
  std::vector<std::unique_ptr<Finder>> finders_;
};

}  // namespace steptape
