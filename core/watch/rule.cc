#include "core/watch/rule.h"

#include <algorithm>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"

namespace steptape {
namespace {

constexpr uint64_t kLargestRulesFile = 1 << 20;

Result<Condition> ParseCondition(std::string_view name) {
  if (const std::optional<Condition> condition = ConditionNamed(Lowercase(name))) return *condition;
  if (name.empty()) return Invalid("it has no condition. Write it like nan or max_gt(param=3) on fc.*");
  std::vector<std::string> names;
  names.reserve(kConditionCount);
  for (int i = 0; i < kConditionCount; ++i) names.emplace_back(Name(static_cast<Condition>(i)));
  return Invalid("there is no condition '{}'.{}", name, Suggest(name, names));
}

// Refuses parameters under which the rule would silently never hit, or always.
Status CheckMeaning(const Evaluator& evaluator) {
  std::optional<double> start, end;
  bool counts_range = false;
  for (const auto& [name, value, disabled] : evaluator.parameters()) {
    if (name == "range_start_inclusive") start = value;
    if (name == "range_end_inclusive") end = value;
    counts_range |= name.starts_with("range_percentage");
    if (name.find("percentage") != std::string::npos && (value < 0 || value > 100)) {
      return Invalid("{} is a percentage, from 0 to 100", name);
    }
    if ((name == "rtol" || name == "atol" || name == "epsilon") && value < 0) return Invalid("{} is negative", name);
  }
  if (counts_range && !start && !end) return Invalid("it needs range_start_inclusive or range_end_inclusive");
  if (start && end && *start > *end) return Invalid("its range ends before it starts");

  const Condition condition = evaluator.condition();
  std::vector<std::string> thresholds = ParameterNames(condition);
  std::erase_if(thresholds, [](const std::string& name) {
    return name != "param" && !name.ends_with("_gt") && !name.ends_with("_lt") && !name.ends_with("_ge");
  });
  if (thresholds.empty() || evaluator.has_comparisons()) return {};
  return Invalid("it needs a threshold, as in {}({}=...)", Name(condition), Join(thresholds, "=... or "));
}

Result<Rule> ParseTrimmedRule(std::string_view text) {
  STEPTAPE_ASSIGN(const ClauseText parts, SplitClause(text));
  STEPTAPE_ASSIGN(const Condition condition, ParseCondition(parts.word));
  STEPTAPE_ASSIGN(const NamedNumbers given, ParseNumbers(Name(condition), ParameterNames(condition), parts.arguments));
  std::vector<Parameter> parameters;
  for (const auto& [name, value] : given) parameters.push_back({name, value});
  std::string_view pattern =
      NeedsPreviousValue(condition) || condition == Condition::kInitialization ? "parameters" : "*";
  if (const auto [word, after] = SplitWord(parts.rest); !word.empty()) {
    if (Lowercase(word) != "on") return Invalid("expected 'on PATTERN', found '{}'", parts.rest);
    pattern = Unquote(after);
  }
  STEPTAPE_ASSIGN(Selector selector, Selector::Parse(pattern));
  STEPTAPE_ASSIGN(Evaluator evaluator, Evaluator::Make(condition, std::move(parameters)));
  STEPTAPE_TRY(CheckMeaning(evaluator));
  return Rule{std::string(text), std::move(evaluator), std::move(selector)};
}

}  // namespace

Result<Rule> ParseRule(std::string_view text) {
  Result<Rule> rule = ParseTrimmedRule(Trim(text));
  if (!rule.ok()) return Within(fmt::format("bad rule '{}'", Trim(text)), rule.error());
  return rule;
}

Result<std::vector<Rule>> ReadRulesFile(const std::string& path) {
  std::vector<Rule> rules;
  STEPTAPE_TRY(ForEachLine(path, kLargestRulesFile, [&](std::string_view line, size_t) -> Status {
    STEPTAPE_ASSIGN(Rule rule, ParseRule(WithoutComment(line)));
    rules.push_back(std::move(rule));
    return {};
  }));
  if (rules.empty()) return Invalid("'{}' holds no rules. Write one a line, such as nan", path);
  return rules;
}

}  // namespace steptape
