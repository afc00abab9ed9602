#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <tuple>

#include "recorder/base/jobs.h"

namespace steptape {

// The ops at the end of an open step that it may give up again, as those of a long rollout. Not thread-safe.
class TentativeOps {
 public:
  enum class Outcome {
    kKept,
    kDropped,
    kDroppedWithNews,  // They had a NaN or +Inf that was new, but the step has kept too many such stretches.
  };

  // `positions` counts the step's nodes that are not held. It does nothing if a stretch is open.
  void Begin(const CapturedStep& step, uint32_t positions);
  bool is_open() const { return start_.has_value(); }
  // Where the open stretch began.
  uint32_t first_row() const { return start_->rows; }
  uint32_t first_position() const { return start_->positions; }
  void Keep() { start_.reset(); }
  // Ends the stretch, whose rows must all have their summaries.
  Outcome End(CapturedStep& step, std::string_view pass);

 private:
  struct Start {
    size_t nodes, dimensions, arguments, collectives;
    uint32_t rows, positions;
  };
  enum class Badness { kFinite, kNegativeInf, kPositiveInf, kNan };

  // The worst that the nodes from `scanned_` up to `end` show at a place that has not shown it before.
  Badness NewsUpTo(size_t end, const CapturedStep& step);
  static void CutBack(const Start& start, CapturedStep& step);

  std::optional<Start> start_;
  // By type, module and line. Names would not do, because the ops between calls are numbered through the step.
  std::set<std::tuple<std::string_view, std::string_view, std::string_view, Badness>> seen_;
  size_t scanned_ = 0;
  uint32_t kept_ = 0;
  bool has_kept_grave_ = false;
};

}  // namespace steptape
