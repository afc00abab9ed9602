#pragma once

#include <span>

#include "tools/cli/command.h"

namespace steptape::cli {

struct Offer {
  struct Word {
    std::string text;  // Not quoted, and without control characters.
    std::string description;
  };
  bool paths = false;  // Those are left to the shell.
  std::vector<Word> words = {};
};

// What the last of `words` may become. They are those after "steptape", without their quotes.
Offer Complete(std::span<const Command> commands, std::span<const std::string> words);

}  // namespace steptape::cli
