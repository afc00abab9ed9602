// The only user of CLI11, which is slow to compile.
#include "tools/cli/parser.h"

#include <CLI/CLI.hpp>
#include <algorithm>

#include "core/errors.h"
#include "core/text.h"

namespace steptape::cli {
namespace {

// CLI11 would split an operand like [1,2] into two. A NUL, which no argument can hold, hides its closing bracket.
void HideList(std::string& word) {
  if (word.starts_with('[') && word.ends_with(']')) word.push_back('\0');
}

std::string Unhidden(const std::string& word) { return word.substr(0, word.find('\0')); }

std::string Describe(const Parameter& parameter) {
  std::vector<std::string> notes;
  if (!parameter.choices.empty()) notes.push_back("one of: " + Join(parameter.choices, ", "));
  if (parameter.required && !parameter.is_operand()) notes.emplace_back("required");
  if (!parameter.needs.empty()) notes.push_back("needs " + parameter.needs);
  if (parameter.repeats && !parameter.is_operand()) notes.emplace_back("may be repeated");
  if (!parameter.by_default.empty()) notes.push_back("default: " + parameter.by_default);
  return parameter.description + (notes.empty() ? "" : " (" + Join(notes, "; ") + ")");
}

// Leaves the rest to Describe.
class TypeAlone : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    return option->get_positional() || option->get_type_name().empty() ? "" : " " + option->get_type_name();
  }
};

CLI::Option* Declare(CLI::App& verb, const Parameter& parameter) {
  const auto take = [&parameter](const CLI::results_t& values) {
    const std::string& name = parameter.names.back();
    if (values.size() > 1 && !parameter.repeats) throw CLI::ValidationError(name, "it is given more than once");
    for (const std::string& value : values) {
      if (const Status taken = parameter.take(Unhidden(value)); !taken.ok())
        throw CLI::ValidationError(name, taken.error().message);
    }
    return true;
  };
  const std::string names = Join(parameter.names, ",");
  if (parameter.is_switch()) {
    const auto set = [take] { take({""}); };
    return verb.add_flag_callback(names, set, Describe(parameter));
  }
  CLI::Option* option = verb.add_option(names, CLI::callback_t(take), Describe(parameter));
  option->type_name(parameter.type)->required(parameter.required)->take_all();
  if (!parameter.repeats) return option;
  // Repeated flags are taken as they come, so that two of them can share one list.
  return parameter.is_operand() ? option->expected(1, -1)->allow_extra_args() : option->trigger_on_parse();
}

void Declare(CLI::App& app, const Command& command) {
  CLI::App* verb = app.add_subcommand(command.name, command.purpose)->group("Commands");
  verb->footer("Examples:\n" + command.examples + (command.details.empty() ? "" : "\n\n" + command.details));
  verb->positionals_at_end(command.flags_come_first);
  for (const Parameter& parameter : command.parameters) Declare(*verb, parameter);
  for (const Parameter& parameter : command.parameters) {
    CLI::Option* option = verb->get_option(parameter.names.back());
    if (!parameter.needs.empty()) option->needs(verb->get_option(parameter.needs));
    for (const std::string& other : parameter.excludes) option->excludes(verb->get_option(other));
  }
}

std::unique_ptr<CLI::App> MakeApp(std::span<const Command> commands) {
  auto app = std::make_unique<CLI::App>("Steptape records machine-learning runs, and reads their traces.", "steptape");
  const auto formatter = std::make_shared<TypeAlone>();
  formatter->label("SUBCOMMAND", "COMMAND");
  formatter->label("Positionals", "Arguments");
  app->formatter(formatter);
  app->set_help_flag("-h,--help", "Print this help");
  app->set_version_flag("--version", "steptape " STEPTAPE_VERSION, "Print the version");
  app->footer(
      "Exit status: 0 clean, 1 findings, 2 error, 3 no findings, but the run died or stalled, or part of it was not "
      "recorded.\n"
      "steptape help COMMAND has its flags and examples. Start with: steptape check");
  app->require_subcommand(1);
  for (const Command& command : commands) Declare(*app, command);
  return app;
}

Error UnknownCommand(std::span<const Command> commands, const std::string& word) {
  std::vector<std::string> names;
  for (const Command& command : commands) names.push_back(command.name);
  return Invalid("'{}' is not a command.{} `steptape help` lists them all", word,
                 word.starts_with('-') ? "" : Suggest(word, names));
}

// `help COMMAND` is `COMMAND --help`.
void RespellHelp(std::vector<std::string>& words) {
  if (words.empty() || words.front() != "help") return;
  words = words.size() > 1 && words[1] != "help" ? std::vector<std::string>{words[1], "--help"}
                                                 : std::vector<std::string>{"--help"};
}

}  // namespace

Result<const Command*> Parse(std::span<const Command> commands, std::vector<std::string> words) {
  RespellHelp(words);
  const std::string first = words.empty() ? "" : words.front();
  const auto command = std::ranges::find(commands, first, &Command::name);
  if (command == commands.end() && !first.starts_with('-')) return UnknownCommand(commands, first);
  if (command != commands.end()) {
    for (const auto& [word, flag] : command->respellings) std::ranges::replace(words, word, flag);
  }
  std::ranges::for_each(words, HideList);
  std::ranges::reverse(words);  // As CLI11 wants them.
  const std::unique_ptr<CLI::App> app = MakeApp(commands);
  try {
    app->parse(words);
  } catch (const CLI::Success& request) {
    app->exit(request);
    return static_cast<const Command*>(nullptr);
  } catch (const CLI::ParseError& error) {
    const std::string_view cause = error.what();
    if (command != commands.end())
      return Invalid("{}{} See steptape {} --help", cause, cause.ends_with('?') ? "" : ".", first);
  }
  if (command == commands.end()) return UnknownCommand(commands, first);
  return &*command;
}

std::string Help(std::span<const Command> commands) { return MakeApp(commands)->help(); }

}  // namespace steptape::cli
