#include <cstdio>

#include "core/errors.h"
#include "tools/cli/parser.h"
#include "tools/cli/verbs.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

Result<Exit> Run(const std::vector<std::string>& words) {
  const std::vector<Command> commands = {
      RecordCommand(),  InfoCommand(),     LsCommand(),        ShowCommand(),    CheckCommand(),   WhyCommand(),
      ViewCommand(),    ReportCommand(),   DebugCommand(),     DiffCommand(),    CompareCommand(), RerunCommand(),
      ExtractCommand(), SnapshotCommand(), VerifyCommand(),    RecoverCommand(), ImportCommand(),  ExportCommand(),
      ReplayCommand(),  SynthCommand(),    CompletionCommand()};
  if (words.empty()) {
    std::fputs(Help(commands).c_str(), stderr);
    return Exit::kError;
  }
  if (words.front() == "__complete") {
    AnswerShell(commands, std::span(words).subspan(1));
    return Exit::kClean;
  }
  STEPTAPE_ASSIGN(const Command* command, Parse(commands, words));
  if (command == nullptr) return Exit::kClean;
  if (command->fill_in) STEPTAPE_TRY(command->fill_in());
  return command->run();
}

Exit Main(const std::vector<std::string>& words) {
  const Result<Exit> exit = Run(words);
  if (!exit.ok()) {
    Warn(exit.error().message);
    return exit.error().code == ErrorCode::kNotRecorded ? Exit::kNotRecorded : Exit::kError;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    Warn("cannot write to standard output");
    return Exit::kError;
  }
  return *exit;
}

}  // namespace
}  // namespace steptape::cli

int main(int argc, char** argv) {
  try {
    return static_cast<int>(steptape::cli::Main(std::vector<std::string>(argv + 1, argv + argc)));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "steptape: %s\n", error.what());
    return static_cast<int>(steptape::cli::Exit::kError);
  }
}
