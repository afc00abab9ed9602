#pragma once

#include "replayer/analysis/findings/non_finite.h"
#include "replayer/analysis/findings/series.h"
#include "replayer/analysis/findings/tensor_trends.h"

namespace steptape {

// The default findings for one rank. They need only summaries. docs/findings.md gives each one's rule.
class Diagnoser {
 public:
  // Without `updates`, as in attribution, nobody expects a gradient to move its parameter.
  explicit Diagnoser(bool updates) : updates_(updates) {}

  // Steps come in order. `when` is the step's number, or for an initial state that of the step that began with it.
  void Add(std::shared_ptr<const Step> step, int64_t when);
  // For a step that has since got a logged number that is not finite.
  void AddAgain(std::shared_ptr<const Step> step);
  void Finish(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes);

  // The few steps that stand for all of a roll-up's, or nothing if all must be read. It goes by the steps added so far
  // to know the masks and the loss.
  std::optional<std::vector<int64_t>> Sample(const RollUp& rollup) const;

 private:
  bool updates_;
  StepView view_;
  std::string loss_name_;
  NonFiniteFinder non_finite_;
  ScaleFinder scale_;
  InstabilityFinder instability_;
  GrowthFinder growth_;
  StarvationFinder starvation_;
  StuckFinder stuck_;
};

// Gravest first. What several ranks share is kept once, where it came first.
void Prioritize(std::vector<Diagnosis>& diagnoses);

}  // namespace steptape
