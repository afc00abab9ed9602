#include "core/watch/rule.h"

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::HasSubstr;

TEST(Rule, ReadsConditionParametersAndPattern) {
  const Rule rule = Must(ParseRule("  tensor_too_large ( abs_mean_gt = 1e4,max_gt=-inf )  on  'blocks.* x' "));
  EXPECT_EQ(rule.evaluator.condition(), Condition::kTooLarge);
  ASSERT_EQ(rule.evaluator.parameters().size(), 2);
  EXPECT_EQ(rule.evaluator.parameters()[0].value, 1e4);
  EXPECT_EQ(rule.evaluator.parameters()[1].name, "max_gt");
  EXPECT_EQ(rule.selector.text(), "blocks.* x");
}

TEST(Rule, WatchesParametersByDefaultWhereOnlyTheyMakeSense) {
  EXPECT_EQ(Must(ParseRule("nan")).selector.text(), "*");
  EXPECT_EQ(Must(ParseRule("tensor_not_changed")).selector.text(), "parameters");
  EXPECT_EQ(Must(ParseRule("tensor_initialization(max_gt=1)")).selector.text(), "parameters");
}

TEST(Rule, NamesEachMistake) {
  const std::vector<std::pair<std::string, std::string>> mistakes = {
      {"", "no condition"},
      {"tensor_to_large(max_gt=1)", "Did you mean tensor_too_large"},
      {"nan(param=1)", "takes no parameters"},
      {"max_gt", "needs a threshold"},
      {"max_gt(3)", "not NAME=NUMBER"},
      {"max_gt(param=1", "never closed"},
      {"max_gt(param=1,5)", "not NAME=NUMBER"},
      {"max_gt(param=nan)", "not a number"},
      {"max_gt(param=1, param=2)", "twice"},
      {"max_gt(limit=1)", "It takes param"},
      {"nan in fc", "expected 'on PATTERN'"},
      {"nan on", "pattern is empty"},
      {"tensor_change_too_large(epsilon=1)", "needs a threshold"},
      {"tensor_all_zero(zero_percentage_ge=101)", "from 0 to 100"},
      {"tensor_range(range_percentage_lt=1)", "needs range_start_inclusive"},
      {"tensor_range(range_start_inclusive=2, range_end_inclusive=1, max_min_gt=1)", "ends before it starts"},
      {"tensor_not_changed(rtol=-1)", "negative"}};
  for (const auto& [rule, cause] : mistakes) EXPECT_THAT(MessageOf(ParseRule(rule)), HasSubstr(cause)) << rule;
}

using RulesFile = TraceTest;

TEST_F(RulesFile, SkipsCommentsAndNamesTheLineOfAMistake) {
  const std::string path = directory_ + "/rules.txt";
  WriteFile(path, "\xEF\xBB\xBF# Checks\r\n\r\n  nan on a#1  # why\r\ninf");
  const std::vector<Rule> rules = Must(ReadRulesFile(path));
  ASSERT_EQ(rules.size(), 2);
  EXPECT_EQ(rules[0].text, "nan on a#1");
  WriteFile(path, "nan\n\nnna\n");
  EXPECT_THAT(MessageOf(ReadRulesFile(path)), HasSubstr("rules.txt:3: bad rule 'nna'"));
  WriteFile(path, "# Nothing\n");
  EXPECT_THAT(MessageOf(ReadRulesFile(path)), HasSubstr("holds no rules"));
}

}  // namespace
}  // namespace steptape::testing
