#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "replayer/analysis/check/check.h"
#include "replayer/analysis/findings/diagnoser.h"
#include "replayer/timeline/timeline.h"

namespace steptape {

// Whether the rule asks about a tensor as a whole. A NaN or an overflow is rather named with the rank that has it.
bool JudgesWholes(const Rule& rule);

// Checks one rank with the report's rules, or without any for the default findings, and appends what it finds to the
// report.
class RankCheck {
 public:
  enum class Scope {
    kAll,
    kAllButWholes,  // It leaves parts to the next, where a rule judges wholes.
    kWholes,        // Only those, of the meshes that begin with this rank. The trace must join them.
  };
  RankCheck(Trace& trace, const CheckOptions& options, CheckReport& report, Scope scope = Scope::kAll);

  // These three in turn make a whole check. A live run's steps come in several batches.
  void NoteWhatTheTraceLacks();
  void CheckEvicted();
  Status CheckSteps(std::vector<int64_t> steps);
  // For a step that has been checked, and has got these events since.
  Status CheckLateEvents(int64_t number, const std::vector<Event>& events);
  // Adds the default findings from all steps so far, and returns what the ranks must compare. It may be called again
  // after more.
  std::vector<RankSeries> Diagnose(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes) const;
  // For steps that follow no earlier one, as after a restart.
  void BeginAnew();
  // The report has room for as many hits again.
  void ListMore() { listed_ = 0; }
  // What every rule would have wanted to see.
  void NoteDamage(std::optional<int64_t> step, const std::string& reason);

  // Whether the rule met any tensor, in a step or in a roll-up.
  bool WasEvaluated(size_t rule);

 private:
  void NoteLostFilesAndTriggers();
  void CountSteps(uint64_t count, bool rolled_up);
  void CheckStateBefore(int64_t first_step);
  void NoteParametersWithoutInitialValue(size_t rule, const Step& first, const Step* initial);
  Status CheckStep(int64_t number);
  Status Evaluate(int64_t number);
  void AddToDiagnoser(const std::shared_ptr<const Step>& step);
  // With `only_of`, the overflow reports of other events have been collected before.
  void Collect(const Step& step, const std::vector<Hit>& hits, const std::vector<Event>* only_of = nullptr);
  void CollectUnclaimedOverflows(size_t rule, const Step& step, const std::vector<Event>* only_of);
  bool IsInScope(const Rule& rule, const Tensor& tensor) const;
  void NoteThinning(const Step& step);
  void NoteThinning(const std::string& pass);
  void AddFinding(Finding finding);

  // What one rule could not see.
  void NoteUndecided(size_t rule, const std::string& tensor, int64_t step, const std::string& reason);
  void Note(std::optional<size_t> rule, const std::string& tensor, std::optional<int64_t> step,
            const std::string& reason);

  // For each of `steps`, whether a roll-up shows that no rule reports anything in it.
  std::vector<bool> ClearByRollUps(const std::vector<int64_t>& steps);
  // For the default findings. In a long run it reads only the steps that a finder needs.
  Status CheckAsFindersChoose(const std::vector<int64_t>& steps);
  Status Visit(const std::vector<int64_t>& steps, size_t index, bool is_cleared);

  Trace& trace_;
  const CheckOptions& options_;
  CheckReport& report_;
  const Scope scope_;
  Timeline timeline_;
  std::optional<Diagnoser> diagnoser_;
  int64_t now_ = 0;
  uint64_t listed_ = 0;
  uint64_t steps_checked_ = 0;
  uint64_t steps_rolled_up_ = 0;
  std::vector<bool> seen_in_rollup_;  // For each rule.
  // By rule, and tensor or else reason: where it is in the report, and the last step that was counted.
  std::map<std::pair<std::optional<size_t>, std::string>, std::pair<size_t, std::optional<int64_t>>> noted_;
};

}  // namespace steptape
