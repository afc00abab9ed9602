#include "core/selector.h"

#include <fnmatch.h>

#include <algorithm>
#include <array>
#include <limits>

#include "core/errors.h"
#include "core/text.h"

namespace steptape {
namespace {

constexpr std::array<std::string_view, static_cast<size_t>(Kind::kBefore) + 1> kKindWords = {
    "outputs", "parameters", "gradients", "inputs", "state", "logged", "before"};

bool GlobMatches(const std::string& glob, const std::string& text) {
  return glob == "*" || fnmatch(glob.c_str(), text.c_str(), FNM_NOESCAPE) == 0;
}

}  // namespace

Result<Selector> Selector::Parse(std::string_view text) {
  if (Trim(text).empty()) return Invalid("a tensor pattern is empty. Write * for all tensors");
  Selector selector;
  selector.text_ = selector.glob_ = text;
  const size_t colon = text.find(':');
  for (size_t kind = 0; kind < kKindWords.size(); ++kind) {
    if (text.substr(0, colon) != kKindWords[kind]) continue;
    selector.kind_ = static_cast<Kind>(kind);
    selector.glob_ = colon == std::string_view::npos ? "*" : text.substr(colon + 1);
  }
  return selector;
}

bool Selector::Matches(const std::string& name, uint32_t slot, Kind kind) const {
  if (!IsListed(kind)) return false;
  const bool right_kind = kind_ ? *kind_ == kind : kind != Kind::kBefore;
  if (name == text_ || (right_kind && GlobMatches(glob_, name))) return true;
  // Only a pattern with a colon sees the slot. Otherwise `*0` would match every first output.
  if (text_.find(':') == std::string::npos) return false;
  const std::string with_slot = fmt::format("{}:{}", name, slot);
  return with_slot == text_ || (right_kind && glob_.find(':') != std::string::npos && GlobMatches(glob_, with_slot));
}

bool Selector::MatchesAnySlot(const std::string& name, uint32_t outputs, Kind kind) const {
  for (uint32_t slot = 0; slot < std::max(outputs, 1U); ++slot) {
    if (Matches(name, slot, kind)) return true;
  }
  return false;
}

std::string SuggestPattern(std::string_view pattern, std::span<const std::string> names) {
  const std::string plural = Lowercase(pattern) + "s";
  return std::ranges::count(kKindWords, plural) > 0 ? fmt::format(" Did you mean {}?", plural)
                                                    : Suggest(pattern, names);
}

std::string TensorName(std::string_view node, uint32_t slot, uint32_t outputs) {
  return outputs <= 1 ? std::string(node) : fmt::format("{}:{}", node, slot);
}

std::optional<NameAndSlot> SplitSlot(std::string_view text) {
  const size_t colon = text.rfind(':');
  if (colon == std::string_view::npos) return std::nullopt;
  const std::optional<int64_t> slot = ParseInteger(text.substr(colon + 1));
  if (!slot || *slot < 0 || *slot > std::numeric_limits<uint32_t>::max()) return std::nullopt;
  return NameAndSlot{text.substr(0, colon), static_cast<uint32_t>(*slot)};
}

}  // namespace steptape
