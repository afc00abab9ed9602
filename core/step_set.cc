#include "core/step_set.h"

#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "steptape/kinds.h"

namespace steptape {
namespace {

std::string FormatRun(int64_t first, int64_t last) {
  return first == last ? FormatStep(first) : fmt::format("{}-{}", first, last);
}

std::string Abridged(std::vector<std::string> runs) {
  constexpr int kMostRuns = 8;
  if (runs.size() > kMostRuns) {
    runs.erase(runs.begin() + kMostRuns - 2, runs.end() - 2);
    runs[kMostRuns - 2] = "...";
  }
  return Join(runs, ", ");
}

}  // namespace

Result<StepSet::Term> StepSet::ParseTerm(std::string_view text) {
  if (text.starts_with("every")) {
    const std::optional<int64_t> every = ParseInteger(Trim(text.substr(5)));
    if (!every || *every < 1) return Invalid("'every' needs a positive whole number");
    return Term{.every = *every};
  }
  const size_t dash = text.find('-');
  if (dash == std::string_view::npos) {
    STEPTAPE_ASSIGN(const int64_t step, ParseStep(text));
    return Term{.first = step, .last = step};
  }
  const std::string_view end = Trim(text.substr(dash + 1));
  const std::optional<int64_t> first = ParseInteger(Trim(text.substr(0, dash)));
  const std::optional<int64_t> last = end.empty() ? kOpenEnd : ParseInteger(end);
  if (!first || !last) return Invalid("'{}' is not a range of step numbers", text);
  if (*last < *first) return Invalid("'{}' ends before it starts", text);
  return Term{.first = *first, .last = *last};
}

Result<StepSet> StepSet::Parse(std::string_view text) {
  StepSet set;
  set.text_ = text;
  for (const std::string_view piece : Split(text, "|,")) {
    const std::string word = Lowercase(Trim(piece));
    if (word == "all") {
      set.all_ = true;
      continue;
    }
    const Result<Term> term = ParseTerm(word);
    if (!term.ok()) {
      return Invalid("bad steps '{}': {}. Write them like 0|5-8, 100-, every 50 or all", text, term.error().message);
    }
    set.terms_.push_back(*term);
  }
  return set;
}

StepSet StepSet::All() {
  StepSet set;
  set.text_ = "all";
  set.all_ = true;
  return set;
}

StepSet StepSet::Between(int64_t first, int64_t last) {
  StepSet set;
  set.text_ = fmt::format("{}-{}", first, last);
  set.terms_.push_back({.first = first, .last = last});
  return set;
}

bool StepSet::Contains(int64_t step) const {
  return all_ || std::ranges::any_of(terms_, [step](const Term& term) {
           return step >= term.first && step <= term.last && step % term.every == 0;
         });
}

bool StepSet::ContainsAnyOf(int64_t first, int64_t last) const {
  return all_ || std::ranges::any_of(terms_, [&](const Term& term) {
           const int64_t highest = std::min(last, term.last);
           return highest - highest % term.every >= std::max(first, term.first);
         });
}

std::string StepSet::MissingFrom(std::span<const int64_t> present, std::span<const StepRange> excused) const {
  std::vector<std::string> missing;
  for (const Term& term : terms_) {
    int64_t next = term.first / term.every;  // Both count in multiples of `every`.
    const auto missing_up_to = [&](int64_t last) {
      int64_t from = next;
      const auto add = [&](int64_t to) {
        if (from <= to) missing.push_back(FormatRun(from * term.every, to * term.every));
      };
      for (size_t i = 0; i < excused.size() && from <= last; ++i) {
        add(std::min(last, excused[i].first > 0 ? (excused[i].first - 1) / term.every : kInitialStep));
        from = std::max(from, excused[i].last / term.every + 1);
      }
      add(last);
    };
    bool found = false;
    for (const int64_t step : present) {
      if (step < term.first || step > term.last || step % term.every != 0) continue;
      if (found || term.every == 1) missing_up_to(step / term.every - 1);
      next = step / term.every + 1;
      found = true;
    }
    if (term.last != kOpenEnd) {
      missing_up_to(term.last);
    } else if (!found) {
      missing.push_back(term.every == 1 ? fmt::format("{}-", term.first) : fmt::format("every {}", term.every));
    }
  }
  return Abridged(std::move(missing));
}

std::string FormatStep(int64_t step) { return step == kInitialStep ? "initial" : std::to_string(step); }

Result<int64_t> ParseStep(std::string_view text) {
  if (text == "initial") return kInitialStep;
  const std::optional<int64_t> step = ParseInteger(text);
  if (!step || *step < 0) return Invalid("'{}' is not a step number or 'initial'", text);
  return *step;
}

std::string FormatSteps(std::span<const int64_t> steps) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < steps.size(); first = ++last) {
    while (last + 1 < steps.size() && steps[last + 1] - 1 == steps[last] && steps[last] != kInitialStep) ++last;
    runs.push_back(FormatRun(steps[first], steps[last]));
  }
  return runs.empty() ? "none" : Abridged(std::move(runs));
}

std::string FormatRanges(std::span<const StepRange> ranges) {
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < ranges.size(); first = ++last) {
    while (last + 1 < ranges.size() && ranges[last + 1].first - 1 == ranges[last].last) ++last;
    runs.push_back(FormatRun(ranges[first].first, ranges[last].last));
  }
  return runs.empty() ? "none" : Abridged(std::move(runs));
}

}  // namespace steptape
