// Any text, as a rule, a file of rules, a fault or event, a choice of steps or a size.
#include <array>
#include <cstdlib>

#include "core/clause.h"
#include "core/step_set.h"
#include "core/text.h"
#include "core/watch/rule.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  using namespace steptape;
  const std::string text(reinterpret_cast<const char*>(data), size);
  const Result<std::vector<std::string>> lines = DecodeLines(text);
  for (const std::string& line : lines.ok() ? *lines : std::vector<std::string>()) {
    static const std::array forms = {ClauseForm{"slow", {{"seconds", 1, 0, 60}, {"chance", 1, 0, 1}}}};
    const Result<Clause> clause = ParseClause(WithoutComment(line), forms, "fault");
    if (clause.ok() && !(clause->settings.at(1) >= 0 && clause->settings.at(1) <= 1)) std::abort();
    const Result<Rule> rule = ParseRule(line);
    if (!rule.ok()) continue;
    rule->selector.Matches("blocks.0.fc/mm-0", 1, Kind::kOutput);
    rule->evaluator.MayReport({false, false, -1, 1, 0, 1});
    if (!ParseRule(rule->text).ok()) std::abort();
  }
  if (const Result<StepSet> steps = StepSet::Parse(text); steps.ok()) {
    steps->ContainsAnyOf(3, 4000);
    steps->MissingFrom(std::array<int64_t, 3>{kInitialStep, 0, 4001}, std::array{StepRange{3, 4000}});
  }
  std::ignore = ParseByteSize(text);
  return 0;
}
