#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "steptape/kinds.h"
#include "steptape/result.h"

namespace steptape {

// Picks tensors, for `keep`, `ls` and a rule's `on`. It is a glob over NAME or NAME:SLOT in which `*` also matches `/`
// and `.`; a kind (`parameters`, `gradients`, `inputs`, `outputs`, `state`, `logged`); or both, as `gradients:fc*`.
// A tensor's exact name always selects it, whatever characters it holds. Only that or the kind `before` selects one of
// that kind.
class Selector {
 public:
  static Result<Selector> Parse(std::string_view text);

  bool Matches(const std::string& name, uint32_t slot, Kind kind) const;
  // A node without outputs counts as having slot 0.
  bool MatchesAnySlot(const std::string& name, uint32_t outputs, Kind kind) const;
  const std::string& text() const { return text_; }

 private:
  std::string text_;
  std::optional<Kind> kind_;
  std::string glob_;
};

// Like Suggest, and it also knows the words for kinds.
std::string SuggestPattern(std::string_view pattern, std::span<const std::string> names);

// NAME for slot 0 of a node with one output, otherwise NAME:SLOT.
std::string TensorName(std::string_view node, uint32_t slot, uint32_t outputs);

struct NameAndSlot {
  std::string_view name;
  uint32_t slot = 0;
};
// Reads "NAME:SLOT". Names may hold colons, so look `text` up as a whole first.
std::optional<NameAndSlot> SplitSlot(std::string_view text);

}  // namespace steptape
