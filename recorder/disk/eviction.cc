#include "recorder/disk/eviction.h"

#include <algorithm>
#include <array>

namespace steptape {
namespace {

// The order in which kinds go. Each is spared a share of the limit for as long as another is above its own, or a long
// run's roll-ups would leave no room for its latest steps, nor its steps for their values.
struct Tier {
  FileKind kind;
  uint64_t spared_one_in;
};
constexpr std::array<Tier, 4> kTiers = {
    {{FileKind::kValues, 8}, {FileKind::kSteps, 4}, {FileKind::kFineRollUps, 64}, {FileKind::kCoarseRollUps, 16}}};

// Those that exist, the most telling first: the trigger's own, then the other steps and the other values, each by
// their distance.
std::vector<FileName> FilesOf(const Pin& pin, uint32_t rank, const RingFiles& files) {
  std::vector<FileName> names;
  const auto end = files.upper_bound({{rank, pin.attempt, pin.last_segment}, kLastSegmentFileKind});
  for (auto file = files.lower_bound({{rank, pin.attempt, std::min(pin.first_segment, pin.last_segment)}}); file != end;
       ++file) {
    if (file->first.kind == FileKind::kSteps || file->first.kind == FileKind::kValues) names.push_back(file->first);
  }
  std::ranges::stable_sort(names, {}, [&](const FileName& name) {
    const int64_t distance = std::abs(int64_t{name.id.segment} - pin.segment);
    return std::tuple(distance > 0, name.kind, distance);
  });
  return names;
}

std::optional<FileName> NextVictim(const RingFiles& files, const std::set<FileName>& pinned, uint64_t limit) {
  for (const bool sparing : {true, false}) {
    for (const auto& [kind, spared_one_in] : kTiers) {
      std::optional<FileName> oldest;
      uint64_t bytes = 0;
      for (const auto& [name, file] : files) {
        if (name.kind != kind || pinned.contains(name)) continue;
        bytes += file.cost;
        if (!oldest && !file.open) oldest = name;
      }
      if (oldest && (!sparing || bytes > limit / spared_one_in)) return oldest;
    }
  }
  return std::nullopt;
}

bool HasSteps(const RingFiles& files, uint32_t attempt) {
  return std::ranges::any_of(
      files, [&](const auto& file) { return file.first.kind == FileKind::kSteps && file.first.id.attempt == attempt; });
}

}  // namespace

std::set<FileName> PinnedFiles(const RingFiles& files, const std::vector<Pin>& pins, uint32_t rank,
                               uint64_t most_bytes) {
  std::set<FileName> pinned;
  for (size_t i = 0; i < pins.size(); ++i) {
    for (const FileName& name : FilesOf(pins[i == 0 ? 0 : pins.size() - i], rank, files)) {
      const uint64_t cost = files.at(name).cost;
      const bool readable = name.kind == FileKind::kSteps || pinned.contains({name.id, FileKind::kSteps});
      if (cost <= most_bytes && readable && pinned.insert(name).second) most_bytes -= cost;
    }
  }
  return pinned;
}

std::vector<FileName> ChooseVictims(RingFiles files, const std::set<FileName>& pinned, uint64_t limit, uint64_t bytes) {
  std::vector<FileName> victims;
  uint64_t freed = 0;
  const auto take = [&](const FileName& name) {
    const auto file = files.find(name);
    if (file == files.end() || file->second.open) return;
    freed += file->second.cost;
    victims.push_back(name);
    files.erase(file);
  };
  while (freed < bytes) {
    const std::optional<FileName> victim = NextVictim(files, pinned, limit);
    if (!victim) return {};
    if (victim->kind == FileKind::kSteps) take({victim->id, FileKind::kValues});
    take(*victim);
    if (victim->kind == FileKind::kSteps && !HasSteps(files, victim->id.attempt)) {
      take({{victim->id.rank, victim->id.attempt, 0}, FileKind::kJournal});
    }
  }
  return victims;
}

}  // namespace steptape
