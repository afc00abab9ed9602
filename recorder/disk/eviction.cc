#include "recorder/disk/eviction.h"

#include <algorithm>
#include <array>
#include <deque>
#include "schema/jobs.h"
#include "schema/journal.h"

namespace steptape {
namespace {

// The order in which kinds go. Each is spared a share of the limit for as long as another is above its own, or a long
// run's roll-ups would leave no room for its latest steps, nor its steps for their values.
struct Tier {
  FileKind kind;
  uint64_t spared_one_in;
};
constexpr std::array<Tier, 4> kTiers = {
    {{FileKind::kValues, 8}, {FileKind::kSteps, 4}, {FileKind::kFineRollUps, 16}, {FileKind::kCoarseRollUps, 16}}};

constexpr uint64_t kJournalsOneIn = 8;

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

// The files of one kind that are not pinned.
struct Candidates {
  uint64_t bytes = 0;
  std::deque<FileName> closed;  // Oldest first.
};
using CandidatesByTier = std::array<Candidates, kTiers.size()>;

size_t TierOf(FileKind kind) { return std::ranges::find(kTiers, kind, &Tier::kind) - kTiers.begin(); }

Candidates* NextToGo(CandidatesByTier& tiers, uint64_t limit, uint64_t snapshot_bytes) {
  for (const bool sparing : {true, false}) {
    for (size_t i = 0; i < tiers.size(); ++i) {
      const uint64_t for_snapshots = kTiers[i].kind == FileKind::kValues ? 2 * snapshot_bytes : 0;
      const uint64_t spared = limit / kTiers[i].spared_one_in + for_snapshots;
      if (!tiers[i].closed.empty() && (!sparing || tiers[i].bytes > spared)) return &tiers[i];
    }
  }
  return nullptr;
}

}  // namespace

std::vector<const Pin*> FindingsByImportance(const Ledger& ledger) {
  if (ledger.findings.empty()) return {};
  std::map<uint32_t, uint32_t> jobs = JobsOf(ledger.attempts);
  std::map<uint32_t, int64_t> latest_attempts;
  for (const auto& [attempt, job] : jobs) latest_attempts[job] = attempt;
  std::set<std::pair<uint32_t, bool>> seen;
  std::vector<std::pair<std::tuple<bool, int64_t, bool>, const Pin*>> ranked;
  for (const Pin& pin : ledger.findings) {
    const uint32_t job = jobs.try_emplace(pin.attempt, pin.attempt).first->second;
    const bool is_first = seen.emplace(job, pin.harmful).second;
    ranked.emplace_back(std::tuple(!is_first, -latest_attempts[job], !pin.harmful), &pin);
  }
  std::ranges::stable_sort(ranked, {}, [](const auto& entry) { return entry.first; });
  std::vector<const Pin*> findings(ranked.size());
  std::ranges::transform(ranked, findings.begin(), [](const auto& entry) { return entry.second; });
  return findings;
}

std::set<FileName> PinnedFiles(const RingFiles& files, const Ledger& ledger, uint32_t rank, uint64_t most_bytes) {
  std::set<FileName> pinned;
  const auto serve = [&](const Pin& pin, const auto& wanted) {
    for (const FileName& name : FilesOf(pin, rank, files)) {
      const uint64_t cost = files.at(name).cost;
      const bool readable = name.kind == FileKind::kSteps || pinned.contains({name.id, FileKind::kSteps});
      if (wanted(name, name.id.segment == pin.segment) && cost <= most_bytes && readable && pinned.insert(name).second)
        most_bytes -= cost;
    }
  };
  const auto steps = [](const FileName& name, bool) { return name.kind == FileKind::kSteps; };
  const auto all = [](const FileName&, bool) { return true; };

  const std::vector<const Pin*> findings = FindingsByImportance(ledger);
  if (!findings.empty()) {
    const auto own = files.find({{rank, findings[0]->attempt, findings[0]->segment}, FileKind::kSteps});
    if (own != files.end() && own->second.cost <= most_bytes / 2 * 3)
      most_bytes = std::max(most_bytes, own->second.cost);
    serve(*findings[0], steps);
  }
  if (const std::vector<Pin>& pins = ledger.pins; !pins.empty()) {
    serve(pins.front(), [](const FileName& name, bool own) { return own || name.kind == FileKind::kSteps; });
    serve(pins.back(), [](const FileName&, bool own) { return own; });
    for (size_t i = 0; i < pins.size(); ++i) serve(pins[i == 0 ? 0 : pins.size() - i], all);
  }
  for (const Pin* finding : findings) serve(*finding, steps);
  for (const Pin* finding : findings) serve(*finding, all);
  return pinned;
}

std::vector<FileName> ChooseVictims(const RingFiles& files, const std::set<FileName>& pinned, uint64_t limit,
                                    uint64_t snapshot_bytes, uint64_t bytes) {
  CandidatesByTier tiers;
  std::map<uint32_t, size_t> steps_files;  // By attempt.
  std::deque<FileName> journals;           // Those of earlier attempts, oldest first.
  for (const auto& [name, file] : files) {
    if (name.kind == FileKind::kJournal && !file.open) journals.push_back(name);
    if (name.kind == FileKind::kSteps) ++steps_files[name.id.attempt];
    if (name.kind == FileKind::kJournal || pinned.contains(name)) continue;
    tiers.at(TierOf(name.kind)).bytes += file.cost;
    if (!file.open) tiers.at(TierOf(name.kind)).closed.push_back(name);
  }
  std::vector<FileName> victims;
  std::set<FileName> taken;
  uint64_t freed = 0;
  const auto take = [&](const FileName& name) {
    const auto file = files.find(name);
    if (file == files.end() || file->second.open || !taken.insert(name).second) return;
    if (name.kind != FileKind::kJournal) tiers.at(TierOf(name.kind)).bytes -= file->second.cost;
    freed += file->second.cost;
    victims.push_back(name);
  };
  // A journal goes with its attempt's last steps. In a crash loop, pins or a full disk would leave many behind.
  const size_t most_journals = std::max<size_t>(limit / kJournalsOneIn / kJournalBytes, 1);
  for (; freed < bytes && journals.size() > most_journals; journals.pop_front()) take(journals.front());
  while (freed < bytes) {
    Candidates* tier = NextToGo(tiers, limit, snapshot_bytes);
    if (tier == nullptr && journals.empty()) return {};
    if (tier == nullptr) {
      take(journals.front());
      journals.pop_front();
      continue;
    }
    const FileName victim = tier->closed.front();
    tier->closed.pop_front();
    if (victim.kind == FileKind::kSteps) take({victim.id, FileKind::kValues});
    take(victim);
    if (victim.kind == FileKind::kSteps && --steps_files[victim.id.attempt] == 0) {
      take({{victim.id.rank, victim.id.attempt, 0}, FileKind::kJournal});
    }
  }
  return victims;
}

}  // namespace steptape
