#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "core/selector.h"
#include "core/watch/evaluator.h"

namespace steptape {

// A watchpoint as users write it: `CONDITION[(parameter=number, ...)] [on PATTERN]`. Without `on` it watches every
// tensor, or the parameters if the condition is about their initial values or their change.
struct Rule {
  std::string text;
  Evaluator evaluator;
  Selector selector;
};

Result<Rule> ParseRule(std::string_view text);

// One rule a line. Blank lines are skipped, and `#` starts a comment at the start of a line or after a space.
Result<std::vector<Rule>> ReadRulesFile(const std::string& path);

}  // namespace steptape
