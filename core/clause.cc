#include "core/clause.h"

#include <algorithm>
#include <cmath>

#include "core/errors.h"
#include "core/file_system.h"
#include "core/text.h"

namespace steptape {
namespace {

Result<std::vector<double>> ParseSettings(const ClauseForm& form, std::string_view text) {
  std::vector<std::string> names;
  std::vector<double> values;
  for (const ClauseForm::Setting& setting : form.settings) {
    names.emplace_back(setting.name);
    values.push_back(setting.fallback);
  }
  STEPTAPE_ASSIGN(const NamedNumbers given, ParseNumbers(form.word, names, text));
  for (const auto& [name, value] : given) {
    const size_t index = std::ranges::find(names, name) - names.begin();
    const ClauseForm::Setting& setting = form.settings[index];
    if (value < setting.least || value > setting.most)
      return Invalid("{} is {}, and must be from {} to {}", name, value, setting.least, setting.most);
    values[index] = value;
  }
  return values;
}

// Cuts "VALUE [KEYWORD ...]" before the keyword. A value in quotes may hold it.
std::pair<std::string_view, std::string_view> CutBefore(std::string_view keyword, std::string_view text) {
  const bool quoted = text.starts_with('"') || text.starts_with('\'');
  const size_t from = quoted ? std::min(text.find(text[0], 1), text.size()) : 0;
  for (size_t at = from; (at = text.find_first_of(" \t", at)) != std::string_view::npos; ++at) {
    if (Lowercase(SplitWord(text.substr(at)).first) == keyword) return {text.substr(0, at), text.substr(at)};
  }
  return {text, ""};
}

}  // namespace

Result<ClauseText> SplitClause(std::string_view text) {
  text = Trim(text);
  const size_t word_end = std::min(text.find_first_of("( \t"), text.size());
  const std::string_view word = text.substr(0, word_end), rest = Trim(text.substr(word_end));
  if (!rest.starts_with('(')) return ClauseText{word, "", rest};
  const size_t close = rest.find(')');
  if (close == std::string_view::npos) return Invalid("its '(' is never closed");
  return ClauseText{word, rest.substr(1, close - 1), Trim(rest.substr(close + 1))};
}

std::pair<std::string_view, std::string_view> SplitWord(std::string_view text) {
  text = Trim(text);
  const size_t end = std::min(text.find_first_of(" \t"), text.size());
  return {text.substr(0, end), Trim(text.substr(end))};
}

std::string_view Unquote(std::string_view text) {
  const bool quoted = text.size() >= 2 && text.front() == text.back() && (text.front() == '"' || text.front() == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

Result<uint64_t> ParseCount(std::string_view text) {
  const std::optional<int64_t> count = text.empty() ? 1 : ParseInteger(text);
  if (!count || *count < 1) return Invalid("'{}' is not a count. Write a number from 1, or nothing", text);
  return static_cast<uint64_t>(*count);
}

Result<NamedNumbers> ParseNumbers(std::string_view owner, std::span<const std::string> names, std::string_view text) {
  NamedNumbers numbers;
  if (Trim(text).empty()) return numbers;
  if (names.empty()) return Invalid("{} takes no parameters", owner);
  for (const std::string_view piece : Split(text, ",")) {
    const size_t equals = piece.find('=');
    if (equals == std::string_view::npos)
      return Invalid("'{}' is not NAME=NUMBER. {} takes {}", Trim(piece), owner, Join(names, ", "));
    const std::string name = Lowercase(Trim(piece.substr(0, equals)));
    if (std::ranges::find(names, name) == names.end())
      return Invalid("{} has no parameter '{}'. It takes {}", owner, name, Join(names, ", "));
    const std::string_view number = Trim(piece.substr(equals + 1));
    const std::optional<double> value = ParseNumber(number);
    if (!value || std::isnan(*value)) return Invalid("'{}' is not a number, for {}", number, name);
    if (std::ranges::count(numbers, name, &NamedNumbers::value_type::first) > 0)
      return Invalid("{} is given twice", name);
    numbers.emplace_back(name, *value);
  }
  return numbers;
}

Result<Clause> ParseClause(std::string_view text, std::span<const ClauseForm> forms, std::string_view noun) {
  STEPTAPE_ASSIGN(const ClauseText parts, SplitClause(text));
  const auto form = std::ranges::find(forms, Lowercase(parts.word), &ClauseForm::word);
  if (form == forms.end()) {
    std::vector<std::string> words;
    for (const ClauseForm& known : forms) words.emplace_back(known.word);
    return Invalid("there is no {} '{}'. There are {}", noun, parts.word, Join(words, ", "));
  }
  Clause clause;
  clause.form = form - forms.begin();
  STEPTAPE_ASSIGN(clause.settings, ParseSettings(*form, parts.arguments));
  for (std::string_view rest = parts.rest; !rest.empty();) {
    const auto [word, after] = SplitWord(rest);
    const bool on = Lowercase(word) == "on" && !clause.pattern, at = Lowercase(word) == "at" && !clause.steps;
    if (!on && !at) return Invalid("expected 'on PATTERN' or 'at STEPS', found '{}'", Trim(rest));
    if (on ? !form->takes_pattern : !form->takes_steps) return Invalid("{} takes no '{}'", form->word, word);
    std::string_view value;
    std::tie(value, rest) = CutBefore(on ? "at" : "on", after);
    if (on) {
      STEPTAPE_ASSIGN(clause.pattern, Selector::Parse(Unquote(value)));
    } else {
      STEPTAPE_ASSIGN(clause.steps, StepSet::Parse(Unquote(value)));
    }
  }
  return clause;
}

std::string DescribeForms(std::span<const ClauseForm> forms) {
  std::vector<std::string> lines;
  for (const ClauseForm& form : forms) {
    std::vector<std::string> settings;
    settings.reserve(form.settings.size());
    for (const ClauseForm::Setting& setting : form.settings)
      settings.push_back(fmt::format("{}={}", setting.name, setting.fallback));
    lines.push_back(fmt::format("  {}{}{}{}", form.word, settings.empty() ? "" : "(" + Join(settings, ", ") + ")",
                                form.takes_pattern ? " [on PATTERN]" : "", form.takes_steps ? " [at STEPS]" : ""));
  }
  return Join(lines, "\n");
}

std::string_view WithoutComment(std::string_view line) {
  line = Trim(line);
  return line.starts_with('#') ? "" : Trim(line.substr(0, std::min(line.find(" #"), line.find("\t#"))));
}

Status ForEachLine(const std::string& path, uint64_t limit,
                   const std::function<Status(std::string_view line, size_t number)>& visit) {
  STEPTAPE_ASSIGN(const std::string contents, ReadSmallFile(path, limit));
  const Result<std::vector<std::string>> lines = DecodeLines(contents);
  if (!lines.ok()) return Within(path, lines.error());
  for (size_t i = 0; i < lines->size(); ++i) {
    const std::string_view line = Trim((*lines)[i]);
    if (line.empty() || line.starts_with('#')) continue;
    if (const Status status = visit(line, i + 1); !status.ok())
      return Within(fmt::format("{}:{}", path, i + 1), status.error());
  }
  return {};
}

}  // namespace steptape
