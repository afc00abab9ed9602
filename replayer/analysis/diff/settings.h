#pragma once

#include "replayer/analysis/diff/diff.h"

namespace steptape {

// The last value under a key, or "".
std::string ValueIn(const KeyValues& pairs, std::string_view key);

// The environments of two attempts.
struct Settings {
  const KeyValues& a;
  const KeyValues& b;

  std::vector<DiffReport::Setting> Differences() const;
  bool Differ(std::string_view key) const;
};

}  // namespace steptape
