#include "replayer/analysis/diff/settings.h"

#include <algorithm>

namespace steptape {

std::string ValueIn(const KeyValues& pairs, std::string_view key) {
  const auto found = std::find_if(pairs.rbegin(), pairs.rend(), [&](const auto& pair) { return pair.first == key; });
  return found == pairs.rend() ? "" : found->second;
}

bool Settings::Differ(std::string_view key) const { return ValueIn(a, key) != ValueIn(b, key); }

std::vector<DiffReport::Setting> Settings::Differences() const {
  std::vector<DiffReport::Setting> differences;
  for (const KeyValues* side : {&a, &b}) {
    for (const auto& [key, value] : *side) {
      const bool withheld = key == "host" && (ValueIn(a, key).empty() || ValueIn(b, key).empty());  // By an extract.
      if (Differ(key) && !withheld && std::ranges::count(differences, key, &DiffReport::Setting::key) == 0) {
        differences.push_back({key, ValueIn(a, key), ValueIn(b, key)});
      }
    }
  }
  return differences;
}

}  // namespace steptape
