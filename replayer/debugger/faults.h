#pragma once

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "core/clause.h"
#include "core/random.h"
#include "replayer/debugger/pause.h"
#include "replayer/trace/trace.h"

namespace steptape {

// A line for each kind of fault, with its settings.
std::string DescribeFaults();
std::vector<std::string_view> FaultNames();

// What is to go wrong in a replay, and when. Whether a fault strikes depends on the seed and the place alone, not on
// the commands that led there.
class Faults {
 public:
  // The end of a session before its time.
  struct Breakdown {
    enum class Kind { kDisconnect, kEnd } kind;
    Seconds absence = {};  // Infinite if it does not come back.
  };

  // Refuses a fault whose pattern or steps the trace lacks.
  static Result<Faults> Parse(std::span<const std::string> texts, uint64_t seed, Trace& trace);

  bool mismatches_version() const;
  bool concerns_heartbeats() const;
  bool strikes_at_ops() const;
  // Thread-safe.
  bool LosesHeartbeatsIn(int64_t step) const;
  Seconds DurationOf(Trace& trace, int64_t step) const;
  // Just before the step, or with `op` just after that. Each fault strikes once a step.
  std::optional<Breakdown> BreakdownAt(int64_t step, const Entry* op);

  // `step` is where the replay stands.
  bool Hides(int64_t step, const Tensor& tensor) const;
  std::optional<uint64_t> FalseSizeOf(int64_t step, const Tensor& tensor) const;

 private:
  bool Strikes(size_t fault, int64_t step, std::string_view name) const;
  const Clause* OnTensor(size_t form, int64_t step, const Tensor& tensor) const;

  std::vector<Clause> faults_;
  Random random_{0};
  std::set<std::pair<size_t, int64_t>> struck_;  // By fault and step.
};

}  // namespace steptape
