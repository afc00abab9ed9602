#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "replayer/analysis/findings/drift_cause.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Gives a digest of each step's weights, for each set of ranks that may hold copies of them.
class ReplicaDriftFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (!view.has_peers()) return;
    if (view.new_layout()) {
      copies_.clear();
      const std::vector<uint64_t> sets = ReplicaSetsOf(view);
      for (size_t i = 0; i < sets.size(); ++i) {
        if (sets[i] != 0)
          copies_[sets[i]].emplace_back(view.parameters()[i].end, Hasher()(view.parameters()[i].node().name) | 1);
      }
    }
    if (view.step().facts.interrupted || !view.step().incomplete.empty() || view.trained().empty()) return;
    for (const auto& [set, weights] : copies_) {
      uint64_t digest = 0;
      bool is_known = true;
      for (const auto& [entry, factor] : weights) {
        const Summary* value = view.SummaryOf(*entry);
        is_known &= value != nullptr && value->all_finite();  // A NaN is a finding of its own.
        if (is_known) digest += factor * value->fingerprint;
      }
      if (!is_known) continue;
      if (!by_set_.contains(set))
        by_set_.emplace(set, RankSeries{Symptom::kReplicaDrift, set, view.At(*weights[0].first).place()});
      by_set_.at(set).Add(view, digest);
    }
  }

  // Drift lasts, and the step in which it began is looked for afterwards.
  void Skim(const RollUp& /*rollup*/, StepChoice& /*choice*/) override {}

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    for (const auto& [set, series] : by_set_) found.series.push_back(series);
  }

 private:
  std::map<uint64_t, std::vector<std::pair<const Entry*, uint64_t>>> copies_;  // By set, each with a hash of its name.
  std::map<uint64_t, RankSeries> by_set_;
};

// The steps that two ranks both have, and from which on they have disagreed.
struct Disagreement {
  int64_t first_shared = kNoStep;
  std::optional<int64_t> last_agreed = {};
  int64_t first = kNoStep, last = kNoStep;
  size_t steps = 0;
};

// Nothing if they agree, or if they have come together again after as long a time before, as in local SGD.
std::optional<Disagreement> FindDisagreement(const RankSeries& a, const RankSeries& b, size_t fewest) {
  std::set<std::pair<int64_t, uint64_t>> steps;
  std::set<uint64_t> digests;  // Of any step, since DDP's join() lets the ranks count their steps differently.
  for (const auto& [step, launch, digest] : a.samples) {
    steps.emplace(step, launch);
    digests.insert(digest);
  }
  Disagreement found;
  int64_t longest_mended = 0;
  // Where steps were left unread, the ranks may have agreed in those. So only a stretch without such a gap counts.
  int64_t stride = INT64_MAX, before = kNoStep, stretch = 0, longest_stretch = 0;
  for (const auto& [step, launch, digest] : b.samples) {
    if (!steps.contains({step, launch})) continue;
    if (found.first_shared == kNoStep) found.first_shared = step;
    const int64_t gap = before == kNoStep ? INT64_MAX : step - before;
    before = step;
    stride = std::min(stride, gap);
    if (digests.contains(digest)) {
      stretch = longest_stretch = 0;
      if (found.steps > 0) longest_mended = std::max(longest_mended, step - found.first);
      found = {found.first_shared, step};
      continue;
    }
    stretch = found.steps > 0 && gap == stride ? stretch + gap : 0;
    longest_stretch = std::max(longest_stretch, stretch);
    if (found.steps++ == 0) found.first = step;
    found.last = step;
  }
  return found.steps >= fewest && longest_stretch >= 2 * longest_mended ? std::optional(found) : std::nullopt;
}

}  // namespace

std::unique_ptr<Finder> MakeReplicaDriftFinder() { return std::make_unique<ReplicaDriftFinder>(); }

std::optional<Diagnosis> CompareReplicas(std::span<const RankSeries> series, const JobEvidence& job) {
  const RankSeries& lowest = series.front();
  const size_t fewest = job.has_ended || !IsPresumed(lowest.set) ? 2 : Finder::kPatience;
  std::optional<Disagreement> earliest;
  RankList differing;
  uint32_t other = 0;
  for (const RankSeries& own : series.subspan(1)) {
    const std::optional<Disagreement> found = FindDisagreement(lowest, own, fewest);
    if (!found) continue;
    differing.Append(own.place.rank);
    if (earliest && earliest->first <= found->first) continue;
    earliest = found;
    other = own.place.rank;
  }
  if (!earliest) return std::nullopt;
  // If all others agree among themselves, the lowest rank is the odd one.
  const bool lowest_is_odd =
      series.size() > 2 && differing.size() + 1 == series.size() && !FindDisagreement(series[1], series[2], fewest);
  RankPair pair = {lowest.place.rank, other, lowest.set, job.weights_of};
  if (lowest_is_odd) std::swap(pair.usual, pair.odd);
  std::optional<Diagnosis> found = ExplainDrift(pair, {earliest->first_shared, earliest->last_agreed, earliest->last});
  if (found && !lowest_is_odd && differing.size() > 1)
    found->message += fmt::format(" In all, {} differ from rank {}.", differing.Describe(), pair.usual);
  return found;
}

}  // namespace steptape
