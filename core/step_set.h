#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "steptape/result.h"

namespace steptape {

// Step numbers, both ends included.
struct StepRange {
  int64_t first = 0;
  int64_t last = 0;

  bool Contains(int64_t step) const { return first <= step && step <= last; }
  bool operator==(const StepRange&) const = default;
};

// A choice of steps. Terms are joined by `|` or `,`: `all`, `7`, `5-8`, `100-` (from 100 on), `every 50` (the
// multiples of 50) and `initial`.
class StepSet {
 public:
  static Result<StepSet> Parse(std::string_view text);
  static StepSet All();
  static StepSet Between(int64_t first, int64_t last);

  bool Contains(int64_t step) const;
  bool ContainsAnyOf(int64_t first, int64_t last) const;
  bool is_all() const { return all_; }
  // What Parse reads as this set.
  const std::string& text() const { return text_; }

  // Lists the steps that are named here but absent from `present`, which is sorted, or gives "". Open-ended terms name
  // no step after the last one present, and `all` names none at all. It leaves out those in `excused`, which is sorted
  // too.
  std::string MissingFrom(std::span<const int64_t> present, std::span<const StepRange> excused = {}) const;

 private:
  static constexpr int64_t kOpenEnd = std::numeric_limits<int64_t>::max();
  struct Term {
    int64_t first = 0;
    int64_t last = kOpenEnd;
    int64_t every = 1;
  };
  static Result<Term> ParseTerm(std::string_view text);

  std::string text_;
  bool all_ = false;
  std::vector<Term> terms_;
};

// "7", or "initial".
std::string FormatStep(int64_t step);
Result<int64_t> ParseStep(std::string_view text);
// Sorted steps as "0-9, 12, 20-29", abridged in the middle when that gets long.
std::string FormatSteps(std::span<const int64_t> steps);
std::string FormatRanges(std::span<const StepRange> ranges);

}  // namespace steptape
