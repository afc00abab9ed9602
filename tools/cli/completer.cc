#include "tools/cli/completer.h"

#include <algorithm>
#include <array>
#include <set>

#include "core/machine.h"
#include "core/text.h"
#include "core/watch/condition.h"
#include "replayer/debugger/faults.h"
#include "replayer/trace/trace.h"

namespace steptape::cli {
namespace {

constexpr std::array<std::string_view, 8> kPathTypes = {"TRACE", "OTHER", "SOURCE",  "SCENARIO",
                                                        "FILE",  "OUT",   "COMMAND", "[NAME=]FILE"};
constexpr std::array<std::string_view, 3> kNameTypes = {"TENSOR", "PATTERN", "OP"};

// What the words before the cursor amount to.
struct Position {
  const Parameter* flag = nullptr;     // The one whose value comes next.
  const Parameter* operand = nullptr;  // The next.
  bool flags_ended = false;
  std::string trace;
  std::optional<uint32_t> rank;
};

Position Follow(const Command& command, std::span<const std::string> words) {
  const auto operand_from = [&](const Parameter* from) -> const Parameter* {
    const Parameter* end = command.parameters.data() + command.parameters.size();
    const Parameter* found = std::ranges::find_if(from, end, &Parameter::is_operand);
    return found == end ? nullptr : found;
  };
  Position position;
  position.operand = operand_from(command.parameters.data());
  const auto give = [&](const std::string& value) {
    if (std::exchange(position.flag, nullptr) == command.Find("--rank")) std::ignore = Read(value, position.rank);
  };
  for (const std::string& word : words) {
    if (position.flag != nullptr) {
      give(word);
    } else if (!position.flags_ended && word.starts_with('-')) {
      const size_t equals = word.find('=');
      const Parameter* flag = command.Find(word.substr(0, equals));
      position.flags_ended = word == "--";
      position.flag = flag != nullptr && !flag->is_switch() ? flag : nullptr;
      if (position.flag != nullptr && equals != std::string::npos) give(word.substr(equals + 1));
    } else if (position.operand != nullptr) {
      if (position.operand->type == "TRACE") position.trace = word;
      if (!position.operand->repeats) position.operand = operand_from(position.operand + 1);
      position.flags_ended |= command.flags_come_first;
    }
  }
  return position;
}

// Those of the first and the last step, because a key press must not read a week of them.
std::set<std::string> NamesIn(std::string path, std::optional<uint32_t> rank) {
  if (path.starts_with("~/")) path.replace(0, 1, Variable("HOME"));
  if (path.empty()) return {};
  Result<Trace> trace = Trace::Open(path, {.rank = rank, .trust_index_from = 0});
  const std::vector<int64_t> steps = trace.ok() ? trace->steps() : std::vector<int64_t>();
  if (steps.empty()) return {};
  std::set<std::string> names;
  for (const int64_t number : {steps.front(), steps.back()}) {
    const Result<std::shared_ptr<const Step>> step = trace->Load(number);
    if (!step.ok()) continue;
    for (const Entry& entry : (*step)->layout->entries()) names.insert(entry.node->name);
  }
  return names;
}

Offer ValuesOf(const Parameter& parameter, const Position& position, const std::string& lead = "") {
  Offer offer = {.paths = std::ranges::count(kPathTypes, parameter.type) > 0};
  const auto add = [&](std::string_view value) { offer.words.push_back({lead + std::string(value), ""}); };
  std::ranges::for_each(parameter.choices, add);
  if (std::ranges::count(kNameTypes, parameter.type) > 0)
    std::ranges::for_each(NamesIn(position.trace, position.rank), add);
  for (int i = 0; parameter.type == "RULE" && i < kConditionCount; ++i) add(Name(static_cast<Condition>(i)));
  if (parameter.type == "FAULT") std::ranges::for_each(FaultNames(), add);
  return offer;
}

Offer FlagsOf(const Command& command) {
  Offer offer = {.words = {{"--help", ""}}};
  for (const Parameter& parameter : command.parameters) {
    for (const std::string& name : parameter.names) {
      if (!parameter.is_operand()) offer.words.push_back({name, parameter.description});
    }
  }
  return offer;
}

Offer AllThatFit(std::span<const Command> commands, std::span<const std::string> before, const std::string& typed) {
  if (before.empty() && typed.starts_with('-')) return {.words = {{"--help", ""}, {"--version", ""}}};
  if (before.empty() || (before.size() == 1 && before.front() == "help")) {
    Offer offer;
    if (before.empty()) offer.words.push_back({"help", "Print a command's flags and examples"});
    for (const Command& command : commands) offer.words.push_back({command.name, command.purpose});
    return offer;
  }
  const auto command = std::ranges::find(commands, before.front(), &Command::name);
  if (command == commands.end()) return {};
  const Position position = Follow(*command, before.subspan(1));
  if (position.flag != nullptr) return ValuesOf(*position.flag, position);
  if (position.flags_ended || (!typed.starts_with('-') && position.operand != nullptr))
    return position.operand != nullptr ? ValuesOf(*position.operand, position) : Offer();
  const size_t equals = typed.find('=');
  if (equals == std::string::npos) return FlagsOf(*command);
  const Parameter* flag = command->Find(typed.substr(0, equals));
  return flag != nullptr ? ValuesOf(*flag, position, typed.substr(0, equals + 1)) : Offer();
}

}  // namespace

Offer Complete(std::span<const Command> commands, std::span<const std::string> words) {
  if (words.empty()) return {};
  Offer offer = AllThatFit(commands, words.first(words.size() - 1), words.back());
  std::erase_if(offer.words, [&](const Offer::Word& word) {
    return !word.text.starts_with(words.back()) || Printable(word.text) != word.text;
  });
  return offer;
}

}  // namespace steptape::cli
