#include "core/text.h"

#include "core/selector.h"
#include "core/step_set.h"
#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using namespace std::string_view_literals;

std::vector<int64_t> Chosen(std::string_view text) {
  const StepSet set = Must(StepSet::Parse(text));
  std::vector<int64_t> steps;
  for (int64_t step = kInitialStep; step < 10; ++step) {
    if (set.Contains(step)) steps.push_back(step);
  }
  return steps;
}

TEST(StepSet, ReadsEveryForm) {
  EXPECT_THAT(Chosen("0|5-8"), ElementsAre(0, 5, 6, 7, 8));
  EXPECT_THAT(Chosen(" 1 , 8- "), ElementsAre(1, 8, 9));
  EXPECT_THAT(Chosen("Every 4|initial"), ElementsAre(kInitialStep, 0, 4, 8));
  EXPECT_THAT(Chosen("every 1"), ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
  EXPECT_EQ(Chosen("all").size(), 11);
}

TEST(StepSet, RefusesWhatIsMalformed) {
  for (const char* text :
       {"", "|", "-1", "5-3", "1--2", "a", "1.5", "every", "every 0", "1|", "99999999999999999999"}) {
    EXPECT_THAT(MessageOf(StepSet::Parse(text)), HasSubstr("bad steps")) << text;
  }
}

TEST(StepSet, ListsNamedStepsThatAreAbsent) {
  const std::vector<int64_t> present = {2, 3, 6, 12};
  const auto missing = [&](std::string_view text) { return Must(StepSet::Parse(text)).MissingFrom(present); };
  EXPECT_EQ(missing("all"), "");
  EXPECT_EQ(missing("2-3|12"), "");
  EXPECT_EQ(missing("0-7"), "0-1, 4-5, 7");
  EXPECT_EQ(missing("6-"), "7-11");
  EXPECT_EQ(missing("13-"), "13-");
  EXPECT_EQ(missing("every 3"), "9");
  EXPECT_EQ(missing("initial"), "initial");
}

TEST(Selector, MatchesGlobsKindsAndSlots) {
  const auto matches = [](const char* pattern, const char* name, uint32_t slot = 0, Kind kind = Kind::kOutput) {
    return Must(Selector::Parse(pattern)).Matches(name, slot, kind);
  };
  EXPECT_TRUE(matches("*.weight", "blocks/0.fc.weight"));
  EXPECT_FALSE(matches("*.weight", "fc.weight.grad"));
  EXPECT_TRUE(matches("blocks.[01].fc", "blocks.1.fc"));
  EXPECT_TRUE(matches("Add[5]_0", "Add[5]_0"));
  EXPECT_TRUE(matches("gradients", "w.grad", 0, Kind::kGradient));
  EXPECT_FALSE(matches("gradients:fc*", "fc", 0, Kind::kOutput));
  EXPECT_TRUE(matches("lstm", "lstm", 2));
  EXPECT_TRUE(matches("ls*:2", "lstm", 2));
  EXPECT_FALSE(matches("lstm:1", "lstm", 2));
  EXPECT_FALSE(matches("*0", "lstm", 0));
}

TEST(Text, ReadsSizes) {
  EXPECT_EQ(Must(ParseByteSize("2GiB")), uint64_t{2} << 30);
  EXPECT_EQ(Must(ParseByteSize(" 1.5 mb")), 1'500'000);
  for (const char* text : {"", "-1", "1G", "MiB", "1e30", "9999999999TB"})
    EXPECT_FALSE(ParseByteSize(text).ok()) << text;
}

TEST(Text, ReadsUtf8LinesWithAnyEnding) {
  for (const std::string_view contents : {"a\né"sv, "\uFEFFa\r\né"sv, "a\ré"sv}) {
    const Result<std::vector<std::string>> lines = DecodeLines(contents);
    ASSERT_TRUE(lines.ok());
    EXPECT_THAT(*lines, ElementsAre("a", "é"));
  }
}

TEST(Text, SaysWhereAFileIsNotUtf8) {
  for (const auto& [contents, line] : {std::pair("\xFF\xFEz\0"sv, "1"), {"a\r\n\xE9\n"sv, "2"}, {"a\n\n\xC3"sv, "3"}}) {
    const Result<std::vector<std::string>> lines = DecodeLines(contents);
    ASSERT_FALSE(lines.ok());
    EXPECT_EQ(lines.error().message, std::string("it is not UTF-8 text, from line ") + line + " on. Save it as UTF-8");
  }
}

TEST(Text, KeepsControlCharactersFromTheTerminal) {
  EXPECT_EQ(Printable("é\x1b[2J\xC2\x9B\xFF"), "é\\x1b[2J\\x9b\uFFFD");
  EXPECT_EQ(ValidUtf8("\xC0\x80\xED\xA0\x80"), "\uFFFD\uFFFD\uFFFD\uFFFD\uFFFD");  // Overlong, and a surrogate.
}

TEST(Text, SuggestsTheNearestNamesFirst) {
  const std::vector<std::string> names = {"loss", "blocks.0.fc.weight.grad", "blocks.0.fc.weight", "blocks.0.fc.bias"};
  EXPECT_THAT(Suggest("fc.wieght", names),
              ::testing::StartsWith(" Did you mean blocks.0.fc.weight, blocks.0.fc.weight.grad or"));
}

}  // namespace
}  // namespace steptape::testing
