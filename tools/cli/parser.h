#pragma once

#include <span>

#include "tools/cli/command.h"

namespace steptape::cli {

// Fills in the arguments of the command that `words` name, and returns it. If they ask for help or the version, it
// prints that and returns null.
Result<const Command*> Parse(std::span<const Command> commands, std::vector<std::string> words);

// What `steptape --help` prints.
std::string Help(std::span<const Command> commands);

}  // namespace steptape::cli
