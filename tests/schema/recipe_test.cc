#include "schema/recipe.h"

#include <functional>

#include "tests/support/scratch.h"

namespace steptape::testing {
namespace {

using recipe::Action;
using recipe::Tag;
using ::testing::HasSubstr;

// neg(x[100:110:2]) of float32.
struct Draft {
  std::string texts{"cpu\0aten::neg.default\0", 22};
  std::vector<recipe::Instruction> instructions = {{1, Action::kCall}};
  std::vector<recipe::Operand> operands = {
      {1, Tag::kList}, {0, Tag::kView}, {1, Tag::kList}, {1, Tag::kView}, {0, Tag::kList}};
  std::vector<recipe::View> views = {{400, 0, 0, 0, 11, 1, 0}, {0, 1, 0, 2, 11, 1, 0}};
  std::vector<int64_t> dimensions = {5, 2, 5, 1};

  Result<Recipe> Decoded() const {
    return DecodeRecipe(EncodeRecipe("torch", {{"threads", "2"}},
                                     {{texts.data(), texts.size()},
                                      {instructions.data(), instructions.size()},
                                      {operands.data(), operands.size()},
                                      {views.data(), views.size()},
                                      {dimensions.data(), dimensions.size()}}));
  }
};

TEST(Recipe, AStorageSpansItsViewsAndKeepsItsAlignment) {
  const Recipe recipe = Must(Draft().Decoded());
  EXPECT_EQ(recipe.texts[recipe.instructions[0].subject], "aten::neg.default");
  EXPECT_EQ(recipe.OperandsOf(0).size(), 5);
  EXPECT_EQ(recipe.storages[0].begin, 384);
  EXPECT_EQ(recipe.storages[0].end, 109 * 4);
}

TEST(Recipe, WhatPointsOutsideItIsRefused) {
  const std::vector<std::function<void(Draft&)>> faults = {
      [](Draft& draft) { draft.instructions[0].subject = 9; },
      [](Draft& draft) { draft.instructions[0].action = Action::kLoad; },
      [](Draft& draft) { draft.operands[0].number = -1; },
      [](Draft& draft) { draft.operands[1].number = 2; },
      [](Draft& draft) {
        draft.operands[1] = {7, Tag::kText};
      },
      [](Draft& draft) { draft.operands.pop_back(); },
      [](Draft& draft) {
        draft.operands.insert(draft.operands.begin(), 2, {1, Tag::kList});
      },
      [](Draft& draft) { draft.views[0].offset = -4; },
      [](Draft& draft) { draft.views[0].offset = 402; },
      [](Draft& draft) { draft.views[0].storage = 1 << 30; },
      [](Draft& draft) { draft.views[1].rank = 2; },
      [](Draft& draft) { draft.dimensions[1] = -2; },
      [](Draft& draft) { draft.dimensions[1] = int64_t{1} << 61; },
  };
  for (const auto& fault : faults) {
    Draft draft;
    fault(draft);
    EXPECT_THAT(MessageOf(draft.Decoded()), HasSubstr("malformed")) << &fault - faults.data();
  }
  Draft newer;
  newer.instructions[0].action = static_cast<Action>(99);
  EXPECT_THAT(MessageOf(newer.Decoded()), HasSubstr("newer Steptape"));
}

}  // namespace
}  // namespace steptape::testing
