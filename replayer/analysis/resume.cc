#include "replayer/analysis/resume.h"

#include <algorithm>

namespace steptape {
namespace {

enum class Match { kUnknown, kOtherModel, kOtherValues, kEqual };

Match MatchOf(const Step& step, const std::map<std::string, uint64_t>& fingerprints) {
  Match match = Match::kOtherModel;
  for (const auto& [name, fingerprint] : fingerprints) {
    const std::span<const Entry* const> calls = step.layout->Calls(name);
    if (calls.empty() || calls.back()->node->outputs == 0) continue;
    const Tensor tensor(step, *calls.back(), 0), rewritten(step, step.layout->EndOf(*calls.back()), 0);
    if (tensor.summary() == nullptr) continue;
    if (tensor.own_fingerprint() != fingerprint && rewritten.own_fingerprint() != fingerprint)
      return Match::kOtherValues;
    match = Match::kEqual;
  }
  return match;
}

}  // namespace

std::optional<RecordedState> FindStepWithState(Trace& trace, const StartingPoint& state) {
  std::vector<const Attempt*> candidates;
  for (const Attempt& attempt : trace.attempts()) {
    const std::shared_ptr<const Step> initial = trace.LoadOfAttempt(attempt.number, kInitialStep);
    const Match match = initial != nullptr ? MatchOf(*initial, state.weights) : Match::kUnknown;
    // An evaluation also begins with trained weights, and says nothing about where training starts.
    const bool trains = !attempt.info || std::ranges::count(attempt.info->environment,
                                                            KeyValues::value_type("torch.optimizers", "")) == 0;
    if (!trains) continue;
    if (match == Match::kEqual && attempt.first_step.value_or(0) == 0 &&
        (!attempt.info || attempt.info->job.start_step == 0))
      return std::nullopt;
    if (match != Match::kOtherModel) candidates.insert(candidates.begin(), &attempt);
  }
  for (const Attempt* attempt : candidates) {
    std::optional<RecordedState> found;
    for (auto number = attempt->steps.rbegin(); number != attempt->steps.rend(); ++number) {
      const std::shared_ptr<const Step> step = trace.LoadOfAttempt(attempt->number, *number);
      if (step == nullptr || step->facts.interrupted) continue;
      if (MatchOf(*step, state.weights) != Match::kEqual) {
        if (found) break;
        continue;
      }
      if (MatchOf(*step, state.optimizer_state) != Match::kOtherValues) return RecordedState{attempt->number, *number};
      if (!found) found = {attempt->number, *number};
    }
    if (found) return found;
  }
  return std::nullopt;
}

}  // namespace steptape
