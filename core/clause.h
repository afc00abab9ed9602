#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/selector.h"
#include "core/step_set.h"

// The one-line form that rules, faults and planted events share, and the files that hold such lines.
namespace steptape {

// `WORD[(ARGUMENTS)] REST`, not yet understood.
struct ClauseText {
  std::string_view word;
  std::string_view arguments;
  std::string_view rest;
};
Result<ClauseText> SplitClause(std::string_view text);

// The first word, and the trimmed text after it.
std::pair<std::string_view, std::string_view> SplitWord(std::string_view text);
// `text` without a pair of quotes around it.
std::string_view Unquote(std::string_view text);
// How often to do something: 1 unless it is given.
Result<uint64_t> ParseCount(std::string_view text);

using NamedNumbers = std::vector<std::pair<std::string, double>>;
// Reads "name=number, ..." for `owner`, which takes `names`.
Result<NamedNumbers> ParseNumbers(std::string_view owner, std::span<const std::string> names, std::string_view text);

// What one kind of clause accepts.
struct ClauseForm {
  struct Setting {
    std::string_view name;
    double fallback;
    double least;
    double most;
  };
  std::string_view word;
  std::vector<Setting> settings = {};
  bool takes_pattern = true;
  bool takes_steps = true;
};

// `WORD[(name=number, ...)] [on PATTERN] [at STEPS]`.
struct Clause {
  size_t form = 0;
  std::vector<double> settings;  // In the order of its form's.
  std::optional<Selector> pattern;
  std::optional<StepSet> steps;
};
// `noun` is what the forms are, as in "fault".
Result<Clause> ParseClause(std::string_view text, std::span<const ClauseForm> forms, std::string_view noun);
// A line for each, like "  slow(seconds=1) [at STEPS]".
std::string DescribeForms(std::span<const ClauseForm> forms);

// `line` up to a `#` at its start or after a space, and trimmed.
std::string_view WithoutComment(std::string_view line);
// Passes each trimmed line of a text file that is neither blank nor starts with `#`, with its number from 1. An error
// comes back with "PATH:LINE: " before it.
Status ForEachLine(const std::string& path, uint64_t limit,
                   const std::function<Status(std::string_view line, size_t number)>& visit);

}  // namespace steptape
