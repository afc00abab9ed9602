#include "tools/cli/command.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <limits>

#include "core/errors.h"
#include "core/text.h"

namespace steptape::cli {
namespace {

template <typename T>
Status ReadWhole(const std::string& text, T& to) {
  const char* end = text.data() + text.size();
  const std::from_chars_result read = std::from_chars(text.data(), end, to);
  if (read.ec == std::errc() && read.ptr == end) return {};
  return Invalid("it is '{}', and must be a whole number from 0 to {}", text, std::numeric_limits<T>::max());
}

}  // namespace

Parameter& Parameter::Required() {
  required = true;
  return *this;
}

Parameter& Parameter::Repeats() {
  repeats = true;
  return *this;
}

Parameter& Parameter::ByDefault(std::string words) {
  by_default = std::move(words);
  return *this;
}

Parameter& Parameter::Needs(std::string other) {
  needs = std::move(other);
  return *this;
}

Parameter& Parameter::Excludes(std::vector<std::string> others) {
  excludes = std::move(others);
  return *this;
}

Parameter& Parameter::Check(Take check) {
  take = [check = std::move(check), then = std::move(take)](const std::string& value) -> Status {
    STEPTAPE_TRY(check(value));
    return then(value);
  };
  return *this;
}

Parameter& Parameter::OneOf(std::vector<std::string> words) {
  choices = words;
  return Check([words = std::move(words)](const std::string& value) -> Status {
    if (std::ranges::count(words, value) > 0) return {};
    const std::string others = Join(std::span(words).first(words.size() - 1), ", ");
    return Invalid("it is '{}', and must be {}{}{}", value, others, others.empty() ? "" : " or ", words.back());
  });
}

Status Read(const std::string& text, std::string& to) {
  to = text;
  return {};
}

Status Read(const std::string& text, uint16_t& to) { return ReadWhole(text, to); }
Status Read(const std::string& text, uint32_t& to) { return ReadWhole(text, to); }
Status Read(const std::string& text, uint64_t& to) { return ReadWhole(text, to); }

Status Read(const std::string& text, double& to) {
  to = ParseNumber(text).value_or(-1);
  if (std::isfinite(to) && to >= 0) return {};
  return Invalid("it is '{}', and must be a number from 0 on", text);
}

Status IsSeconds(const std::string& text) {
  constexpr int kMostSeconds = 1'000'000;
  if (const double seconds = ParseNumber(text).value_or(-1); seconds >= 0 && seconds <= kMostSeconds) return {};
  return Invalid("it is '{}', and must be a number of seconds from 0 to {}", text, kMostSeconds);
}

Status IsOutputPath(const std::string& text) {
  if (text.empty()) return Invalid("it is empty");
  if (text == "-") return Invalid("this cannot go to standard output. Name a path, or ./- for one of that name");
  return {};
}

Parameter& Command::AddAction(std::string_view usage, std::string description, Parameter::Take take) {
  const std::vector<std::string_view> words = Split(usage, " "), names = Split(words.front(), ",");
  const bool is_switch = usage.starts_with('-') && words.size() == 1;
  parameters.push_back({{names.begin(), names.end()},
                        std::string(is_switch ? "" : words.back()),
                        std::move(description),
                        std::move(take)});
  return parameters.back();
}

Parameter& Command::Add(std::string_view usage, bool& to, std::string description) {
  return AddAction(usage, std::move(description), [&to](const std::string&) {
    to = true;
    return Status();
  });
}

Parameter& Command::Add(std::string_view usage, std::vector<std::string>& to, std::string description) {
  const auto append = [&to](const std::string& text) { return Read(text, to.emplace_back()); };
  return AddAction(usage, std::move(description), append).Repeats();
}

void Command::Remove(std::string_view flag) {
  std::erase_if(parameters, [&](const Parameter& each) { return each.names.back() == flag; });
}

const Parameter* Command::Find(std::string_view flag) const {
  for (const Parameter& each : parameters) {
    if (!each.is_operand() && std::ranges::count(each.names, flag) > 0) return &each;
  }
  return nullptr;
}

}  // namespace steptape::cli
