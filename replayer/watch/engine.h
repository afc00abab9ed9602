#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "core/watch/rule.h"
#include "replayer/trace/trace.h"

namespace steptape {

struct Watchpoint {
  Evaluator evaluator;
  // It must depend on the entry's node, graph and call alone: answers are cached for each layout.
  std::function<bool(const Entry& entry, uint32_t slot)> watches;
};

// A rule, as the engine takes it.
Watchpoint WatchpointOf(const Rule& rule);

// A watchpoint that was met on a tensor, or that could not be evaluated on it.
struct Hit {
  int watchpoint;
  std::shared_ptr<const Step> step;  // Keeps `tensor` valid.
  Tensor tensor;
  Verdict verdict;
  std::string why_not_recorded;  // With kErrorNotRecorded.
  bool with_its_op = false;      // It was met as soon as its op had run, and not only at the end of the step.
};

// A sentence on a hit with kErrorNotRecorded.
std::string DescribeUndecided(const Hit& hit);

// Which tensors have a previous value. A live debugger keeps only those of held tensors.
enum class PreviousValues { kHeldTensors, kAllTensors };

// Evaluates watchpoints on recorded tensors. When to do so is the timeline's business.
class WatchEngine {
 public:
  enum class Occasion {
    kInitial,    // Only tensor_initialization, which runs on no other occasion.
    kAfterOp,    // All but the conditions on change. Each pair of tensor and watchpoint once a step.
    kEndOfStep,  // All pairs not yet evaluated in this step. It takes all the step's entries.
    kRecheck,    // All pairs.
  };

  WatchEngine(Trace& trace, PreviousValues previous_values) : trace_(trace), previous_values_(previous_values) {}

  // Replaces any watchpoint with this id. What that one has evaluated in the current step stays evaluated.
  void Set(int id, Watchpoint watchpoint);
  void Remove(int id) { watchpoints_.erase(id); }
  void RemoveAll() { watchpoints_.clear(); }
  // Whether the watchpoint has been evaluated on any tensor, which a clean result means nothing without.
  bool WasEvaluated(int id) const { return watchpoints_.at(id).was_evaluated; }

  // Forgets which pairs have been evaluated.
  void BeginStep();

  // Leaves the marks that Evaluate would after these ops, without evaluating anything.
  void PassOver(const Step& step, std::span<const Entry> ops);

  // Appends hits in the order of `entries`, then by slot, then by watchpoint id.
  void Evaluate(const std::shared_ptr<const Step>& step, std::span<const Entry> entries, Occasion occasion,
                std::vector<Hit>& hits);
  // Appends a "not recorded" hit for each pair that a recheck would evaluate.
  void ReportNotRecorded(const std::shared_ptr<const Step>& step, std::span<const Entry> entries, std::string_view why,
                         std::vector<Hit>& hits);

 private:
  using Flags = std::vector<uint8_t>;  // By row. Bits would slow a check down by a tenth.
  struct Armed {
    Watchpoint watchpoint;
    std::shared_ptr<const Layout> layout;
    Flags watched_rows;  // Of `layout`.
    bool was_evaluated = false;
    size_t ops_seen = 0;  // In this step, as they ran.
  };
  static void SelectRows(Armed& armed, const std::shared_ptr<const Layout>& layout);

  Trace& trace_;
  PreviousValues previous_values_;
  std::map<int, Armed> watchpoints_;
  std::map<int, Flags> evaluated_;
};

}  // namespace steptape
