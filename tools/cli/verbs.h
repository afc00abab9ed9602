#pragma once

#include <span>

#include "tools/cli/command.h"

// Each verb is the file of its name: what it takes, its help, and what it prints.
namespace steptape::cli {

Command RecordCommand();
Command InfoCommand();
Command LsCommand();
Command ShowCommand();
Command CheckCommand();
Command WhyCommand();
Command ViewCommand();
Command ReportCommand();
Command DebugCommand();
Command DiffCommand();
Command CompareCommand();
Command RerunCommand();
Command ExtractCommand();
Command SnapshotCommand();
Command VerifyCommand();
Command RecoverCommand();
Command ImportCommand();
Command ExportCommand();
Command ReplayCommand();
Command SynthCommand();
Command CompletionCommand();

// For the scripts that `completion` prints. `question` is the shell's name, and then what has been typed.
void AnswerShell(std::span<const Command> commands, std::span<const std::string> question);

}  // namespace steptape::cli
