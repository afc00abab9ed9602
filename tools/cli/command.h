#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "steptape/result.h"

// What a verb takes, as data. The parser, the help and the shell completion are all made from it.
namespace steptape::cli {

// As for diff and grep.
enum class Exit { kClean = 0, kFindings = 1, kError = 2, kNotRecorded = 3 };

// A flag, or an operand such as TRACE.
struct Parameter {
  using Take = std::function<Status(const std::string& value)>;

  Parameter& Required();
  Parameter& Repeats();
  // For the help alone.
  Parameter& ByDefault(std::string words);
  Parameter& Needs(std::string other);
  Parameter& Excludes(std::vector<std::string> others);
  // These two refuse a value before it is taken.
  Parameter& Check(Take check);
  Parameter& OneOf(std::vector<std::string> words);

  bool is_operand() const { return !names.front().starts_with('-'); }
  bool is_switch() const { return type.empty(); }

  std::vector<std::string> names;  // Like "-o" and "--output".
  std::string type;                // What the help calls its value. That also decides how it is completed.
  std::string description;
  Take take;
  bool required = false;
  bool repeats = false;
  std::string by_default = {};
  std::string needs = {};
  std::vector<std::string> excludes = {};
  std::vector<std::string> choices = {};
};

// Each reads a value into `to`. Numbers are decimal, and not negative.
Status Read(const std::string& text, std::string& to);
Status Read(const std::string& text, uint16_t& to);
Status Read(const std::string& text, uint32_t& to);
Status Read(const std::string& text, uint64_t& to);
Status Read(const std::string& text, double& to);
template <typename T>
Status Read(const std::string& text, std::optional<T>& to) {
  return Read(text, to.emplace());
}

// Checks for Parameter::Check.
Status IsSeconds(const std::string& text);
Status IsOutputPath(const std::string& text);

struct Command {
  // Returns the arguments that `verb` will get, for the parameters to fill in.
  template <typename Arguments>
  Arguments& Runs(Result<Exit> (*verb)(const Arguments&)) {
    const auto arguments = std::make_shared<Arguments>();
    run = [verb, arguments] { return verb(*arguments); };
    return *arguments;
  }

  // `usage` is written as in the help: "-o,--output FILE", "--json" or "TRACE". The result is valid until the next.
  Parameter& AddAction(std::string_view usage, std::string description, Parameter::Take take);
  Parameter& Add(std::string_view usage, bool& to, std::string description);
  Parameter& Add(std::string_view usage, std::vector<std::string>& to, std::string description);
  template <typename T>
  Parameter& Add(std::string_view usage, T& to, std::string description) {
    return AddAction(usage, std::move(description), [&to](const std::string& text) { return Read(text, to); });
  }
  void Remove(std::string_view flag);

  // Null if it has none of that name.
  const Parameter* Find(std::string_view flag) const;

  std::string name;
  std::string purpose;
  std::string examples;
  std::string details = {};  // The end of its help.
  std::vector<Parameter> parameters = {};
  bool flags_come_first = false;                                      // From the first operand on, every word is one.
  std::vector<std::pair<std::string, std::string>> respellings = {};  // Words, and the flags that they stand for.
  std::function<Status()> fill_in = {};  // Runs first, for the arguments whose defaults take work to find.
  std::function<Result<Exit>()> run = {};
};

}  // namespace steptape::cli
