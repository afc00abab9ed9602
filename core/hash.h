#pragma once

#include <string>
#include <string_view>
#include <unordered_map>

#include "core/bytes.h"

namespace steptape {

// XXH3-128. Equal ids are taken to mean equal bytes.
struct ContentId {
  uint64_t low = 0;
  uint64_t high = 0;
  bool operator==(const ContentId&) const = default;
};

ContentId ContentIdOf(ByteSpan bytes);
// XXH3-64.
uint64_t Checksum(ByteSpan bytes, uint64_t seed = 0);

struct Hasher {
  using is_transparent = void;
  size_t operator()(std::string_view text) const;
  size_t operator()(const ContentId& id) const noexcept { return id.low; }
};

// `find` takes a string_view without copying it.
template <typename T>
using StringMap = std::unordered_map<std::string, T, Hasher, std::equal_to<>>;

}  // namespace steptape
