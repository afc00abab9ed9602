#include "schema/recipe.h"

#include <algorithm>

#include "core/strided.h"
#include "schema/table_reading.h"
#include "schema/table_writing.h"

namespace steptape {
namespace {

using namespace tables;
using recipe::Action;
using recipe::Operand;
using recipe::Tag;
using recipe::View;

template <typename T>
std::span<const T> SpanOf(const recipe::Items<T>& items) {
  return {items.data, items.size};
}

// Moves past the operands of one instruction after another, if they are what its action takes.
class OperandChecker {
 public:
  explicit OperandChecker(const Recipe& recipe) : recipe_(recipe) {}
  size_t position() const { return next_; }

  bool Instruction(Action action) {
    switch (action) {
      case Action::kState:
        return Take(Tag::kView) && (Take(Tag::kInteger) || Take(Tag::kNone));
      case Action::kLoad:
      case Action::kCheck:
        return Take(Tag::kView) && Take(Tag::kInteger) && Take(Tag::kInteger);
      case Action::kCall:
        return List([&] { return Any(1); }) && List([&] { return Result() || List([&] { return Result(); }); }) &&
               List([&] { return Take(Tag::kView); });
      case Action::kGraph:
        return List([&] { return Any(0); }) && List([&] { return Result(); }) && List([&] { return Result(); }) &&
               List([&] { return TensorOfGraph(); });
      case Action::kSkip:
        return Take(Tag::kText);
      case Action::kSeed:
        return Take(Tag::kInteger) && List([&] { return Take(Tag::kInteger); });
      case Action::kRaise:
        return List([&] { return Any(1); });
      case Action::kChanged:
        return true;
      case Action::kMode:
        return Take(Tag::kBool) && (Take(Tag::kDType) || Take(Tag::kNone)) && (Take(Tag::kDType) || Take(Tag::kNone));
    }
    return false;
  }

 private:
  bool Take(Tag tag) {
    if (next_ == recipe_.operands.size() || recipe_.operands[next_].tag != tag) return false;
    const auto number = static_cast<uint64_t>(recipe_.operands[next_].number);
    const bool is_text = tag == Tag::kText || tag == Tag::kDevice;
    if ((is_text && number >= recipe_.texts.size()) || (tag == Tag::kView && number >= recipe_.views.size()))
      return false;
    ++next_;
    return true;
  }
  template <typename Item>
  bool List(const Item& item) {
    if (!Take(Tag::kList)) return false;
    for (auto left = static_cast<uint64_t>(recipe_.operands[next_ - 1].number); left > 0; --left) {
      if (!item()) return false;
    }
    return true;
  }
  bool Result() { return Take(Tag::kView) || Take(Tag::kNone); }
  bool TensorOfGraph() {
    return Take(Tag::kList) && recipe_.operands[next_ - 1].number == 5 && Take(Tag::kText) && Take(Tag::kInteger) &&
           Take(Tag::kInteger) && Take(Tag::kInteger) && Take(Tag::kInteger);
  }
  bool Any(int lists) {
    if (next_ == recipe_.operands.size()) return false;
    const Tag tag = recipe_.operands[next_].tag;
    if (tag == Tag::kList) return lists > 0 && List([&] { return Any(lists - 1); });
    return Take(tag) && (tag != Tag::kComplex || (Take(Tag::kFloat) && Take(Tag::kFloat)));
  }

  const Recipe& recipe_;
  size_t next_ = 0;
};

// The end of its last element, unless it is malformed.
std::optional<int64_t> EndOf(const Recipe& recipe, const View& view) {
  if (view.dtype == 0 || view.dtype > static_cast<uint8_t>(kLastDType)) return std::nullopt;
  const auto width = static_cast<int64_t>(ElementSize(static_cast<DType>(view.dtype)));
  const std::optional<uint64_t> count = ElementCount(recipe.shape(view));
  if (!count || view.offset < 0 || view.offset % width != 0) return std::nullopt;
  int64_t elements = *count == 0 ? 0 : 1, end = 0;
  for (size_t axis = 0; axis < view.rank; ++axis) {
    int64_t span = 0;
    const int64_t steps = *count == 0 ? 0 : recipe.shape(view)[axis] - 1, stride = recipe.strides(view)[axis];
    if (stride < 0 || __builtin_mul_overflow(steps, stride, &span) || __builtin_add_overflow(elements, span, &elements))
      return std::nullopt;
  }
  if (__builtin_mul_overflow(elements, width, &end) || __builtin_add_overflow(end, view.offset, &end))
    return std::nullopt;
  return end;
}

bool DecodeViews(const fb::Recipe& stored, Recipe& recipe) {
  const uint32_t count = SizeOf(stored.view_storages());
  if (!AllHaveSize(count, stored.view_offsets(), stored.view_devices(), stored.view_dtypes(), stored.view_ranks(),
                   stored.view_signs())) {
    return false;
  }
  recipe.dimensions = Copy(stored.dimensions());
  uint32_t next_dimension = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const View& view = recipe.views.emplace_back(
        View{At(stored.view_offsets(), i), At(stored.view_storages(), i), At(stored.view_devices(), i), next_dimension,
             At(stored.view_dtypes(), i), At(stored.view_ranks(), i), At(stored.view_signs(), i)});
    next_dimension += 2 * view.rank;
    // Storages are numbered as they first appear.
    if (view.rank > kMaxDimensions || next_dimension > recipe.dimensions.size() || view.device >= recipe.texts.size() ||
        view.storage > recipe.storages.size()) {
      return false;
    }
    const std::optional<int64_t> end = EndOf(recipe, view);
    if (!end) return false;
    const int64_t begin = view.offset - view.offset % recipe::kAlignment;
    if (view.storage == recipe.storages.size()) recipe.storages.push_back({begin, *end});
    Recipe::Storage& storage = recipe.storages[view.storage];
    storage = {std::min(storage.begin, begin), std::max(storage.end, *end)};
  }
  return true;
}

}  // namespace

std::span<const Operand> Recipe::OperandsOf(size_t instruction) const {
  const size_t end =
      instruction + 1 < instructions.size() ? instructions[instruction + 1].first_operand : operands.size();
  return std::span(operands).first(end).subspan(instructions[instruction].first_operand);
}

Bytes EncodeRecipe(std::string_view framework, const KeyValues& settings, const recipe::Parts& parts) {
  Builder builder(1024 + parts.texts.size + 5 * parts.instructions.size + 9 * parts.operands.size +
                  20 * parts.views.size + 8 * parts.dimensions.size);
  const auto name = builder.CreateString(framework.data(), framework.size());
  const auto texts = EncodeTexts(builder, {parts.texts.data, parts.texts.size});
  const auto pairs = EncodeKeyValues(builder, settings);
  const auto actions = Column<uint8_t>(builder, SpanOf(parts.instructions), &recipe::Instruction::action);
  const auto subjects = Column<uint32_t>(builder, SpanOf(parts.instructions), &recipe::Instruction::subject);
  const auto tags = Column<uint8_t>(builder, SpanOf(parts.operands), &Operand::tag);
  const auto numbers = Column<int64_t>(builder, SpanOf(parts.operands), &Operand::number);
  const auto column = [&]<typename T>(T View::*field) { return Column<T>(builder, SpanOf(parts.views), field); };
  const auto storages = column(&View::storage), devices = column(&View::device);
  const auto offsets = column(&View::offset);
  const auto dtypes = column(&View::dtype), ranks = column(&View::rank), signs = column(&View::signs);
  const auto dimensions = builder.CreateVector(parts.dimensions.data, parts.dimensions.size);
  return Finish(builder, fb::CreateRecipe(builder, name, texts, pairs, actions, subjects, tags, numbers, storages,
                                          offsets, devices, dtypes, ranks, signs, dimensions));
}

Result<Recipe> DecodeRecipe(ByteSpan bytes) {
  const Error newer = {ErrorCode::kUnsupported, "its recipe needs a newer Steptape. Upgrade Steptape"};
  const auto* stored = VerifiedRoot<fb::Recipe>(bytes);
  if (stored == nullptr) return Malformed("recipe");
  Recipe recipe;
  TextReader text;
  recipe.framework = text(stored->framework());
  recipe.settings = text(stored->settings());
  for (const std::string_view piece : Split(RawTexts(stored->texts()), {"\0", 1}))
    recipe.texts.push_back(ValidUtf8(piece));
  if (!text.ok() || !AllHaveSize(SizeOf(stored->actions()), stored->subjects()) ||
      !AllHaveSize(SizeOf(stored->tags()), stored->numbers()) || !DecodeViews(*stored, recipe)) {
    return Malformed("recipe");
  }
  recipe.operands.reserve(SizeOf(stored->tags()));
  for (uint32_t i = 0; i < SizeOf(stored->tags()); ++i) {
    recipe.operands.push_back({At(stored->numbers(), i), static_cast<Tag>(At(stored->tags(), i))});
    if (recipe.operands.back().tag > Tag::kList) return newer;
  }
  OperandChecker checker(recipe);
  for (uint32_t i = 0; i < SizeOf(stored->actions()); ++i) {
    const recipe::Instruction instruction = {At(stored->subjects(), i), static_cast<Action>(At(stored->actions(), i))};
    if (instruction.action > Action::kGraph) return newer;
    recipe.instructions.push_back({instruction, static_cast<uint32_t>(checker.position())});
    if (instruction.subject >= recipe.texts.size() || !checker.Instruction(instruction.action))
      return Malformed("recipe");
  }
  if (checker.position() != recipe.operands.size()) return Malformed("recipe");
  return recipe;
}

}  // namespace steptape
