#include <algorithm>
#include <array>

#include "steptape/dtype.h"
#include "steptape/kinds.h"
#include "steptape/meaning.h"

namespace steptape {
namespace {

template <auto kLast>
using Names = std::array<std::string_view, static_cast<size_t>(kLast) + 1>;

constexpr Names<kLastDType> kDTypeNames = {"unknown",
                                           "bool",
                                           "int8",
                                           "int16",
                                           "int32",
                                           "int64",
                                           "uint8",
                                           "uint16",
                                           "uint32",
                                           "uint64",
                                           "float16",
                                           "float32",
                                           "float64",
                                           "bfloat16",
                                           "float8_e4m3fn",
                                           "float8_e5m2",
                                           "complex64",
                                           "complex128",
                                           "float8_e4m3fnuz",
                                           "float8_e5m2fnuz",
                                           "float8_e8m0fnu",
                                           "float4_e2m1fn",
                                           "float4_e2m1fn_x2"};
constexpr Names<kLastKind> kKindNames = {"output", "parameter", "gradient", "input", "state",
                                         "logged", "before",    "rerun",    "saved"};
constexpr Names<kLastEffect> kEffectNames = {
    "primitive", "view",        "copy",          "fill",           "random",    "in_place",
    "update",    "module",      "compiled",      "collective",     "select",    "add",
    "multiply",  "divide",      "reciprocal",    "average",        "loss",      "class_loss",
    "lookup",    "ignores_nan", "tests_for_nan", "limited_domain", "rectifier", "tanh",
    "sigmoid",   "detach",      "no_grad",       "reduction",      "dropout",   "running_statistics"};
constexpr Names<kLastRole> kRoleNames = {"",
                                         "batch",
                                         "operand",
                                         "loss",
                                         "buffer",
                                         "weight",
                                         "master_weight",
                                         "gradient",
                                         "applied_gradient",
                                         "optimizer_state",
                                         "later_write",
                                         "snapshot",
                                         "model_output",
                                         "carried_gradient"};
constexpr Names<LoggedAs::kImage> kTags = {"[:Scalar]", "[:Tensor]", "[:Histogram]", "[:Image]"};
constexpr Names<kLastPhase> kPhaseNames = {"forward", "backward", "recompute", "optimizer"};

template <typename Enum, size_t N>
std::string_view NameIn(const std::array<std::string_view, N>& names, Enum value) {
  return static_cast<size_t>(value) < N ? names[static_cast<size_t>(value)] : "unknown";
}

template <typename Enum, size_t N>
std::optional<Enum> FindIn(const std::array<std::string_view, N>& names, std::string_view name) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Enum>(found - names.begin());
}

}  // namespace

std::string_view Name(DType dtype) { return NameIn(kDTypeNames, dtype); }
std::string_view Name(Kind kind) { return NameIn(kKindNames, kind); }
std::string_view Name(Phase phase) { return NameIn(kPhaseNames, phase); }

std::string_view Name(TensorRole role) { return NameIn(kRoleNames, role); }

std::vector<std::string_view> NamesOf(Effects effects) {
  std::vector<std::string_view> names;
  for (size_t bit = 0; bit < kEffectNames.size(); ++bit) {
    if (effects.Has(static_cast<Effect>(bit))) names.push_back(kEffectNames[bit]);
  }
  return names;
}

std::optional<DType> DTypeNamed(std::string_view name) { return FindIn<DType>(kDTypeNames, name); }
std::optional<Phase> PhaseNamed(std::string_view name) { return FindIn<Phase>(kPhaseNames, name); }

std::string_view TagOf(LoggedAs kind) { return NameIn(kTags, kind); }

TaggedName SplitTag(std::string_view text) {
  const size_t start = text.ends_with(']') ? text.rfind("[:") : std::string_view::npos;
  const auto tag = start == std::string_view::npos ? std::nullopt : FindIn<LoggedAs>(kTags, text.substr(start));
  return {tag ? text.substr(0, start) : text, tag};
}

}  // namespace steptape
