#include "tools/debug/commands.h"

#include <algorithm>
#include <map>

#include "core/clause.h"
#include "core/errors.h"
#include "core/text.h"

namespace steptape::cli {
namespace {

constexpr uint64_t kLargestScript = 16 << 20;
constexpr int kMostFilesOpen = 16;

// A command's name ends at a space, or at the slash of "histogram/20".
std::pair<std::string_view, std::string_view> SplitCommand(std::string_view line) {
  const size_t end = std::min(line.find_first_of(" \t/"), line.size());
  return {line.substr(0, end), Trim(line.substr(end))};
}

LineEditor::Completions Matching(std::string_view typed, std::span<const std::string> words) {
  LineEditor::Completions found = {typed, {}};
  for (const std::string& word : words) {
    if (word.starts_with(typed)) found.words.push_back(word);
  }
  std::ranges::sort(found.words);
  return found;
}

}  // namespace

struct Interpreter::Command {
  std::string_view name;
  std::string_view alias;
  std::string_view arguments;
  std::string_view purpose;
  std::function<Status(Interpreter&, std::string_view arguments)> run;
  bool repeats = false;
};

std::span<const Interpreter::Command> Interpreter::Commands() {
  const auto on = [](auto function, auto... extra) {
    return [=](Interpreter& self, std::string_view text) { return function(self.session_, text, extra...); };
  };
  const auto move = [](auto function, Direction direction) {
    return [=](Interpreter& self, std::string_view text) { return function(self.session_, direction, text); };
  };
  constexpr Direction kOn = Direction::kForward, kBack = Direction::kBackward;
  static const std::vector<Command> commands = {
      {"next", "n", "[N]", "Run one op, or N", move(NextOp, kOn), true},
      {"step", "s", "[N]", "Run to the end of a step", move(NextStep, kOn), true},
      {"continue", "c", "[N]", "Run to the next breakpoint or hit, or the Nth", move(Continue, kOn), true},
      {"reverse-next", "rn", "[N]", "Go back one op", move(NextOp, kBack), true},
      {"reverse-step", "rs", "[N]", "Go back to the end of the step before", move(NextStep, kBack), true},
      {"reverse-continue", "rc", "[N]", "Go back to the last breakpoint or hit", move(Continue, kBack), true},
      {"run", "r", "", "Continue from the start", on(RunFromStart)},
      {"goto", "g", "STEP [OP] | start | end | origin", "Go to a step's end, to an op, or to what why found", on(GoTo)},
      {"break", "b", "OP | TYPE | FILE:LINE | step STEPS", "Stop after these ops or steps. OP may be a glob",
       on(Break)},
      {"tbreak", "", "...", "The same, once", on(BreakOnce)},
      {"watch", "", "RULE", "Stop where a rule hits", on(Watch)},
      {"delete", "d", "[ID...]", "Remove breakpoints and watchpoints, by default all", on(Delete)},
      {"disable", "", "[ID...]", "Pass them by", on(Enable, false)},
      {"enable", "", "[ID...]", "Stop at them again", on(Enable, true)},
      {"info", "i", "breakpoints | hits", "List those, or the hits of this step so far", on(InfoOn)},
      {"print", "p", "[TENSOR][[SLICE]]", "Show values, as in print fc.weight[0, :4]", on(Print)},
      {"summary", "", "[TENSOR]", "Show counts, range, mean and fingerprint", on(Summarize)},
      {"histogram", "", "[/BINS] [TENSOR]", "Show how the values are spread", on(Histogram)},
      {"previous", "", "[summary | histogram] [TENSOR]", "The same three, one step earlier", on(Previous)},
      {"display", "", "TENSOR[[SLICE]]", "Show it after every move: in brief, or that slice", on(Display)},
      {"undisplay", "", "[TENSOR]", "No longer do that, by default for all", on(Undisplay)},
      {"where", "bt", "[OP]", "Show an op's scope, source line and phase", on(Where)},
      {"list", "l", "[PATTERN]", "List the ops around here, or what matches", on(List)},
      {"inputs", "", "[OP]", "List what an op read", on(Inputs)},
      {"users", "", "[TENSOR]", "List the ops that read a tensor", on(Users)},
      {"why", "", "[--all] [TENSOR]", "Follow a bad value back to where it was born", on(Explain)},
      {"source", "", "FILE", "Carry out the commands in a file",
       [](Interpreter& self, std::string_view path) { return self.RunFile(std::string(Unquote(path))); }},
      {"help", "h", "[COMMAND]", "Show this", [](Interpreter&, std::string_view topic) { return Help(topic); }},
      {"quit", "q", "", "Leave",
       [](Interpreter& self, std::string_view) {
         self.has_quit_ = true;
         return Status();
       }},
  };
  return commands;
}

Result<const Interpreter::Command*> Interpreter::Find(std::string_view word) {
  static const std::map<std::string, std::string> kInGdb = {
      {"exit", "quit"}, {"backtrace", "where"}, {"frame", "where"}, {"f", "where"},   {"finish", "step"},
      {"ni", "next"},   {"nexti", "next"},      {"si", "next"},     {"stepi", "next"}};
  std::string wanted = Lowercase(word);
  if (kInGdb.contains(wanted)) wanted = kInGdb.at(wanted);
  std::vector<std::string> names, starting_so;
  const Command* found = nullptr;
  for (const Command& command : Commands()) {
    names.emplace_back(command.name);
    if (wanted.empty()) continue;
    if (command.name == wanted || command.alias == wanted) return &command;
    if (!command.name.starts_with(wanted)) continue;
    starting_so.emplace_back(command.name);
    found = &command;
  }
  if (starting_so.size() == 1) return found;
  if (found != nullptr) return Invalid("'{}' could be {}", word, Join(starting_so, " or "));
  return Invalid("there is no command '{}'.{} `help` lists them all", word, Suggest(wanted, names));
}

Status Interpreter::Help(std::string_view topic) {
  std::span<const Command> shown = Commands();
  if (!topic.empty()) {
    STEPTAPE_ASSIGN(const Command* command, Find(topic));
    shown = {command, 1};
  }
  Table table({"", "", ""});
  for (const Command& command : shown) {
    table.Add({std::string(command.alias), fmt::format("{} {}", command.name, command.arguments),
               std::string(command.purpose)});
  }
  table.Print("  ");
  if (topic.empty()) {
    PrintLine("Without a name, a command is about the op that has just run. NAME:1 is an output, and NAME#1 a repeat.");
    PrintLine("Tab completes, an empty line repeats a move, and Ctrl-C ends one.");
  } else if (shown.front().name == "watch") {
    PrintLine("A rule is CONDITION[(parameter=number, ...)] [on PATTERN]. The conditions are:");
    const std::string conditions = DescribeConditions();
    for (const std::string_view line : Split(conditions, "\n")) PrintLine(line);
  }
  return {};
}

Status Interpreter::RunTyped(std::string_view line) {
  const std::string text = Trim(line).empty() ? last_move_ : std::string(WithoutComment(line));
  last_move_.clear();
  session_.lost_its_way = false;
  if (text.empty()) return {};
  const auto [word, arguments] = SplitCommand(text);
  STEPTAPE_ASSIGN(const Command* command, Find(word));
  STEPTAPE_TRY(command->run(*this, arguments));
  last_move_ = command->repeats ? text : "";
  return {};
}

Status Interpreter::RunScripted(std::string_view line) {
  if (has_quit_ || WithoutComment(line).empty()) return {};
  if (echo_) PrintLine(fmt::format("{}{}", kDebugPrompt, Trim(line)));
  Status status = RunTyped(line);
  if (status.ok() || status.error().code != ErrorCode::kNotRecorded || session_.lost_its_way) return status;
  Warn(status.error().message);
  session_.incomplete = true;
  return {};
}

Status Interpreter::RunFile(const std::string& path) {
  if (files_open_ == kMostFilesOpen) return Invalid("scripts are nested more than {} deep", kMostFilesOpen);
  ++files_open_;
  Status status =
      ForEachLine(path, kLargestScript, [this](std::string_view line, size_t) { return RunScripted(line); });
  --files_open_;
  return status;
}

const std::vector<std::string>& Interpreter::Names() {
  if (names_.empty()) {
    names_ = session_.trace.Names();
    std::erase_if(names_, [](const std::string& name) { return Printable(name) != name; });
  }
  return names_;
}

LineEditor::Completions Interpreter::Complete(std::string_view before_cursor) {
  const size_t space = before_cursor.find_last_of(" \t");
  const std::string_view typed = before_cursor.substr(space + 1);
  const auto [word, between] = SplitCommand(Trim(before_cursor.substr(0, space + 1)));
  const Result<const Command*> command = Find(word);
  const std::string_view name = command.ok() ? (*command)->name : "";
  std::vector<std::string> words;
  if (word.empty() || name == "help") {
    for (const Command& each : Commands()) words.push_back(fmt::format("{} ", each.name));
  } else if (name == "watch" && between.empty()) {
    for (int i = 0; i < kConditionCount; ++i) words.emplace_back(Name(static_cast<Condition>(i)));
  } else if (name == "info") {
    words = {"breakpoints", "hits"};
  } else if (name == "goto" && between.empty()) {
    words = {"start", "end", "origin"};
  } else if (command.ok() && !(*command)->repeats && name != "source") {
    return Matching(typed, Names());
  }
  return Matching(typed, words);
}

}  // namespace steptape::cli
