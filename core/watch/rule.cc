#include "core/watch/rule.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/file_system.h"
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

Result<Parameter> ParseParameter(Condition condition, std::string_view text) {
  const std::vector<std::string> names = ParameterNames(condition);
  if (names.empty()) return Invalid("{} takes no parameters", Name(condition));
  const size_t equals = text.find('=');
  if (equals == std::string_view::npos) {
    return Invalid("'{}' is not NAME=NUMBER. {} takes {}", text, Name(condition), Join(names, ", "));
  }
  const std::string name = Lowercase(Trim(text.substr(0, equals)));
  if (std::ranges::find(names, name) == names.end()) {
    return Invalid("{} has no parameter '{}'. It takes {}", Name(condition), name, Join(names, ", "));
  }
  const std::string_view number = Trim(text.substr(equals + 1));
  const std::optional<double> value = ParseNumber(number);
  if (!value || std::isnan(*value)) return Invalid("'{}' is not a number, for {}", number, name);
  return Parameter{name, *value};
}

Result<std::vector<Parameter>> ParseParameters(Condition condition, std::string_view text) {
  std::vector<Parameter> parameters;
  if (Trim(text).empty()) return parameters;
  for (const std::string_view piece : Split(text, ",")) {
    STEPTAPE_ASSIGN(Parameter parameter, ParseParameter(condition, Trim(piece)));
    if (std::ranges::count(parameters, parameter.name, &Parameter::name) > 0) {
      return Invalid("{} is given twice", parameter.name);
    }
    parameters.push_back(std::move(parameter));
  }
  return parameters;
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

std::string_view Unquote(std::string_view text) {
  const bool quoted = text.size() >= 2 && text.front() == text.back() && (text.front() == '"' || text.front() == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

Result<Rule> ParseTrimmedRule(std::string_view text) {
  const size_t name_end = std::min(text.find_first_of("( \t"), text.size());
  STEPTAPE_ASSIGN(const Condition condition, ParseCondition(text.substr(0, name_end)));
  std::string_view rest = Trim(text.substr(name_end));

  std::vector<Parameter> parameters;
  if (rest.starts_with('(')) {
    const size_t close = rest.find(')');
    if (close == std::string_view::npos) return Invalid("its '(' is never closed");
    STEPTAPE_ASSIGN(parameters, ParseParameters(condition, rest.substr(1, close - 1)));
    rest = Trim(rest.substr(close + 1));
  }
  std::string_view pattern =
      NeedsPreviousValue(condition) || condition == Condition::kInitialization ? "parameters" : "*";
  if (!rest.empty()) {
    const size_t word_end = std::min(rest.find_first_of(" \t"), rest.size());
    if (Lowercase(rest.substr(0, word_end)) != "on") return Invalid("expected 'on PATTERN', found '{}'", rest);
    pattern = Unquote(Trim(rest.substr(word_end)));
  }
  STEPTAPE_ASSIGN(Selector selector, Selector::Parse(pattern));
  STEPTAPE_ASSIGN(Evaluator evaluator, Evaluator::Make(condition, std::move(parameters)));
  STEPTAPE_TRY(CheckMeaning(evaluator));
  return Rule{std::string(text), std::move(evaluator), std::move(selector)};
}

std::string_view WithoutComment(std::string_view line) {
  if (line.starts_with('#')) return "";
  return line.substr(0, std::min(line.find(" #"), line.find("\t#")));
}

}  // namespace

Result<Rule> ParseRule(std::string_view text) {
  Result<Rule> rule = ParseTrimmedRule(Trim(text));
  if (!rule.ok()) return Within(fmt::format("bad rule '{}'", Trim(text)), rule.error());
  return rule;
}

Result<std::vector<Rule>> ReadRulesFile(const std::string& path) {
  STEPTAPE_ASSIGN(const std::string contents, ReadSmallFile(path, kLargestRulesFile));
  const std::vector<std::string> lines = DecodeLines(contents);
  std::vector<Rule> rules;
  for (size_t i = 0; i < lines.size(); ++i) {
    const std::string_view line = Trim(WithoutComment(lines[i]));
    if (line.empty()) continue;
    Result<Rule> rule = ParseRule(line);
    if (!rule.ok()) return Within(fmt::format("{}:{}", path, i + 1), rule.error());
    rules.push_back(*std::move(rule));
  }
  if (rules.empty()) return Invalid("'{}' holds no rules. Write one a line, such as nan", path);
  return rules;
}

}  // namespace steptape
