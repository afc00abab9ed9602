#include "schema/implied.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "core/text.h"

namespace steptape {
namespace {

constexpr std::string_view kTorchPrefix = "aten::";

// By name, without the underscore of an op that works in place.
const std::unordered_map<std::string_view, Effects>& EffectsOfTorchOps() {
  static const auto* const table = [] {
    using enum Effect;
    const std::initializer_list<std::pair<Effect, std::string_view>> groups = {
        {kFill,
         "constant_pad_nd fill full full_like index_fill index_put _index_put_impl masked_fill new_full scatter "
         "scalar_tensor threshold where fill_diagonal zero zeros zeros_like new_zeros ones ones_like new_ones"},
        {kCopy, "clone copy _to_copy cat stack repeat"},
        {kSelect, "index index_select gather tril triu masked_select masked_scatter"},
        {kAdd, "add sub"},
        {kMultiply, "mul"},
        {kDivide, "div reciprocal"},
        {kReciprocal, "reciprocal"},
        {kAverage, "mean std var median"},
        {kIgnoresNan, "nansum nanmean nanmedian nanquantile"},
        {kTestsForNan, "isnan isinf isfinite eq ne"},  // isfinite runs eq and ne.
        {kLimitedDomain, "log log2 log10 log1p sqrt rsqrt pow acos asin acosh atanh logit erfinv div"},
        {kDetach, "detach"}};
    auto* effects = new std::unordered_map<std::string_view, Effects>;  // Threads may outlive static destructors.
    for (const auto& [effect, names] : groups) {
      for (const std::string_view name : Split(names, " ")) (*effects)[name].Add(effect);
    }
    return effects;
  }();
  return *table;
}

bool Contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// Frameworks agree on these words, whether the node is an op or a module.
void AddEffectsOfWords(std::string_view type, Effects& effects) {
  constexpr std::array<std::string_view, 10> kRandomWords = {"dropout",  "rand",          "bernoulli", "multinomial",
                                                             "uniform",  "normal_",       "poisson",   "shuffle",
                                                             "gaussian", "standardnormal"};
  constexpr std::array<std::string_view, 3> kDropoutWords = {"dropout", "droppath", "stochasticdepth"};
  const std::string lower = Lowercase(type.substr(type.rfind(':') + 1));
  const std::string_view word = std::string_view(lower).substr(0, lower.size() - (lower.ends_with('_') ? 1 : 0));
  const auto mentions = [&](std::string_view part) { return Contains(lower, part); };
  if (word == "relu" || word == "relu6") effects.Add(Effect::kRectifier);
  if (word == "tanh") effects.Add(Effect::kTanh);
  if (word == "sigmoid") effects.Add(Effect::kSigmoid);
  if (type == "Cast" || type == "Identity") effects.Add(Effect::kCopy);
  if (mentions("embedding")) effects.Add(Effect::kLookup);
  if (mentions("nll_loss")) effects.Add(Effect::kClassLoss);
  if (mentions("backward") || mentions("grad")) return;
  if (std::ranges::any_of(kRandomWords, mentions)) effects.Add(Effect::kRandom);
  if (std::ranges::any_of(kDropoutWords, mentions)) effects.Add(Effect::kDropout);
  if ((mentions("batchnorm") || mentions("batch_norm")) && !mentions("frozen")) effects.Add(Effect::kRunningStatistics);
}

void AddEffectsOfShape(Node& node) {
  Effects& effects = node.meaning.effects;
  // A module is recorded under its path, or without one under its class.
  if (!node.type.empty() && node.name == (node.scope.empty() ? node.type : node.scope)) effects.Add(Effect::kModule);
  if (node.outputs > 0) return;
  if (node.Has(Effect::kPrimitive)) {
    if (!node.inputs.empty() && node.type != "aten::_local_scalar_dense") effects.Add(Effect::kView);
  } else if (node.phase == Phase::kOptimizer && node.inputs.empty() && !node.Has(Effect::kCollective)) {
    effects.Add(Effect::kUpdate);
  }
}

// The name up to the last `mark`, or "".
std::string Before(std::string_view mark, const std::string& name) {
  const size_t end = name.rfind(mark);
  return end == std::string::npos ? "" : name.substr(0, end);
}

std::pair<TensorRole, std::string> RoleAndOwnerOf(const Node& node) {
  using enum TensorRole;
  switch (node.kind) {
    case Kind::kOutput:  // The ops that add up a gradient are named after it.
      return {kNone, node.phase == Phase::kBackward ? Before(".grad/", node.name) : ""};
    case Kind::kParameter:
      return {kWeight, ""};
    case Kind::kGradient:
      return {kGradient, Before(".grad", node.name)};
    case Kind::kInput:
      return {Contains(node.name, "/input-") ? kOperand : kBatch, ""};
    case Kind::kState:
      return {node.phase == Phase::kOptimizer || Contains(node.name, ".opt.") ? kOptimizerState : kBuffer,
              Before(".opt.", node.name)};
    case Kind::kLogged:
      return {NamesALoss(node.name) ? kLoss : kNone, ""};
    case Kind::kBefore:
    case Kind::kRerun:
      if (node.name.ends_with(kBeforeSuffix)) return {kSnapshot, Before(kBeforeSuffix, node.name)};
      break;
    case Kind::kSaved:
      break;
  }
  return {kNone, ""};
}

}  // namespace

Effects EffectsOfType(std::string_view type) {
  Effects effects;
  if (type.starts_with(kTorchPrefix)) {
    const bool in_place = type.ends_with('_') && !type.ends_with("__");
    const std::string_view name = type.substr(0, type.size() - (in_place ? 1 : 0)).substr(kTorchPrefix.size());
    if (const auto known = EffectsOfTorchOps().find(name); known != EffectsOfTorchOps().end()) effects = known->second;
    effects.Add(Effect::kPrimitive);
    if (in_place) effects.Add(Effect::kInPlace);
    if (Contains(name, "loss")) effects.Add(Effect::kLoss);
  }
  if (type.starts_with("c10d::")) effects.Add(Effect::kCollective);
  if (type.starts_with("c10d::") && Contains(type, "reduce")) effects.Add(Effect::kReduction);
  if (type == "compiled") effects.Add(Effect::kCompiled);
  AddEffectsOfWords(type, effects);
  return effects;
}

void AddImpliedMeaning(Node& node) {
  if (node.kind == Kind::kOutput) {
    const bool is_stated = node.meaning.effects.bits != 0;
    Effects implied = EffectsOfType(node.type);
    // A front end that states effects has seen the generator, and the schema.
    if (is_stated) implied.bits &= ~Effects{Effect::kRandom, Effect::kInPlace}.bits;
    node.meaning.effects.bits |= implied.bits;
    if (!is_stated) AddEffectsOfShape(node);
  }
  auto [role, owner] = RoleAndOwnerOf(node);
  if (node.owner.empty()) node.owner = std::move(owner);
  if (node.Is(TensorRole::kNone)) node.meaning.role = role;
}

void MigrateProgram(Program& program) { std::ranges::for_each(program.nodes, AddImpliedMeaning); }

bool NamesALoss(std::string_view name) {
  std::string words = "_" + Lowercase(name) + "_";
  std::ranges::replace_if(
      words, [](char c) { return c < 'a' || c > 'z'; }, '_');
  // A running minimum starts at Inf.
  return Contains(words, "loss") && !Contains(words, "best") && !Contains(words, "_min_") && !Contains(words, "lowest");
}

}  // namespace steptape
