#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/bytes.h"
#include "schema/model.h"
#include "schema/recipe_parts.h"
#include "steptape/result.h"

namespace steptape {

// The tensor of Kind::kRerun whose values are a step's encoded recipe.
inline constexpr std::string_view kRecipeName = "rerun/recipe";

// Every index in it is in range, and every instruction has the operands that its action takes.
struct Recipe {
  struct Instruction : recipe::Instruction {
    uint32_t first_operand;
  };
  // The bytes of a storage that its views reach. `begin` is a multiple of kAlignment.
  struct Storage {
    int64_t begin = 0;
    int64_t end = 0;
  };

  std::string framework;
  KeyValues settings;  // What else its results depend on, such as the thread count.
  std::vector<std::string> texts;
  std::vector<Instruction> instructions;
  std::vector<recipe::Operand> operands;
  std::vector<recipe::View> views;
  std::vector<int64_t> dimensions;
  std::vector<Storage> storages;

  Span<int64_t> shape(const recipe::View& view) const { return {dimensions.data() + view.first_dimension, view.rank}; }
  Span<int64_t> strides(const recipe::View& view) const {
    return {dimensions.data() + view.first_dimension + view.rank, view.rank};
  }
  // With those that lie within its lists.
  std::span<const recipe::Operand> OperandsOf(size_t instruction) const;
};

Bytes EncodeRecipe(std::string_view framework, const KeyValues& settings, const recipe::Parts& parts);
// Fails with kDamaged, or with kUnsupported for an action or a tag of a newer Steptape.
Result<Recipe> DecodeRecipe(ByteSpan bytes);

}  // namespace steptape
