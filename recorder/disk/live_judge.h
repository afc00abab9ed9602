#pragma once

#include <deque>
#include <memory>
#include <optional>

#include "judge/judge.h"
#include "recorder/disk/arrangement.h"
#include "schema/ledger.h"

namespace steptape {

// Puts captured steps before the judge that `check` uses, so that the recorder pins what `check` will report.
class LiveJudge {
 public:
  // Each returns the step's finding. The step must have been arranged, and must have its summaries.
  std::optional<Pin> Judge(const CapturedStep& step, const Arrangement& arrangement);
  // A draft leaves no trace in the judge's memory.
  std::optional<Pin> JudgeDraft(const CapturedStep& draft, const Arrangement& arrangement);
  // For an event that comes after its step has ended.
  std::optional<Pin> JudgeLateEvent(int64_t step, const Event& event);

 private:
  struct KnownGraph {
    std::vector<ContentId> programs;
    std::vector<uint32_t> order;
    std::vector<std::string> scalars;
    std::unique_ptr<StepGraph> graph;
  };

  // Null if the step is beyond the format's limits.
  const StepGraph* GraphOf(const CapturedStep& step, const Arrangement& arrangement);
  std::optional<Pin> Ask(NonFiniteJudge& judge, const CapturedStep& step, const Arrangement& arrangement);

  NonFiniteJudge judge_;
  std::deque<KnownGraph> graphs_;  // The latest first.
  std::optional<int64_t> last_skipped_;
};

}  // namespace steptape
