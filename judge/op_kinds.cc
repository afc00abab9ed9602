#include "judge/op_kinds.h"

#include <algorithm>
#include <initializer_list>

#include "core/text.h"

namespace steptape {
namespace {

// It takes "aten::fill_" for "fill".
bool IsOneOf(const Node& node, std::initializer_list<std::string_view> names) {
  if (!IsPrimitive(node)) return false;
  std::string_view name = std::string_view(node.type).substr(std::string_view("aten::").size());
  if (name.ends_with('_')) name.remove_suffix(1);
  return std::ranges::count(names, name) > 0;
}

}  // namespace

bool NamesALoss(std::string_view name) {
  std::string words = "_" + Lowercase(name) + "_";
  std::ranges::replace_if(
      words, [](char c) { return c < 'a' || c > 'z'; }, '_');
  const auto has = [&](std::string_view part) { return words.find(part) != std::string::npos; };
  // A running minimum starts at Inf.
  return has("loss") && !has("best") && !has("_min_") && !has("lowest");
}

bool ComputesALoss(const Node& node) { return IsPrimitive(node) && node.type.find("loss") != std::string::npos; }

bool IsModuleOutput(const Node& node) {
  return node.kind == Kind::kOutput && !node.type.empty() && node.name == (node.scope.empty() ? node.type : node.scope);
}

bool OnlyFills(const Node& node) {
  return IsOneOf(node, {"constant_pad_nd", "fill", "full", "full_like", "index_fill", "index_put", "_index_put_impl",
                        "masked_fill", "new_full", "scatter", "scalar_tensor", "threshold", "where", "fill_diagonal"});
}

bool OnlyPassesOn(const Node& node) {
  return OnlyFills(node) || IsModuleOutput(node) ||
         IsOneOf(node, {"clone", "copy", "_to_copy", "cat", "stack", "repeat", "index", "index_select", "gather",
                        "tril", "triu", "masked_select", "masked_scatter"});
}

bool IgnoresNan(const Node& node) { return node.type.starts_with("aten::nan") && !IsOneOf(node, {"nan_to_num"}); }

bool TestsForNan(const Node& node) { return IsOneOf(node, {"isnan", "isinf", "isfinite", "eq", "ne"}); }

bool Divides(const Node& node) { return IsOneOf(node, {"div", "reciprocal"}); }

bool TakesARatio(const Node& node) { return Divides(node) || IsOneOf(node, {"mean", "std", "var", "median"}); }

bool HasLimitedDomain(const Node& node) {
  return IsOneOf(node, {"log", "log2", "log10", "log1p", "sqrt", "rsqrt", "pow", "acos", "asin", "acosh", "atanh",
                        "logit", "erfinv", "div"});
}

}  // namespace steptape
