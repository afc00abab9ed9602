#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <set>

#include "replayer/analysis/findings/batch_order.h"
#include "replayer/analysis/findings/parallelism.h"
#include "replayer/analysis/findings/table.h"
#include "schema/run_facts.h"

namespace steptape {
namespace {

// Batches that come again too soon, and ranks that have the same batch.
class RepeatedBatchFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    const bool follows_side_pass = has_side_pass_;
    if (view.new_layout()) StudyLayout(view);
    const uint64_t digest = view.trained().empty() ? 0 : BatchDigest(view.batch(), view);
    const Step& step = view.step();
    const bool follows = std::exchange(last_step_, step.number) + 1 == step.number;
    if (view.has_new_optimizer() && !order_.found() && attempt_ == step.segment.attempt) order_ = {};
    attempt_ = step.segment.attempt;
    if (!follows || (digest == 0 && !view.trained().empty())) order_.Interrupt();
    if (digest == 0) return;
    has_rollouts_ |= view.has_rollout();
    if (set_ != 0) {
      auto series = by_set_.find(set_);
      if (series == by_set_.end())
        series =
            by_set_.emplace(set_, RankSeries{Symptom::kRepeatedBatch, set_, view.At(*view.batch()[0]).place()}).first;
      series->second.Add(view, digest);
    }
    if (order_.found()) return;
    const std::vector<LoaderProgress> loaders = LoaderProgressIn(step.events);
    int64_t fetched = 0;
    for (const LoaderProgress& loader : loaders) fetched += loader.fetched;
    const LoaderProgress* loader = loaders.empty() ? nullptr : &loaders.front();
    // With accumulation each call has a batch of its own. Otherwise the calls may share one, as with a closure.
    if (calls_.size() < 2 || fetched != std::ssize(calls_))
      return order_.Add(
          {digest, view.At(*view.batch()[0]), loader, has_rollouts_, follows_side_pass && loader == nullptr});
    for (const std::span<const Entry* const> call : calls_) {
      if (const uint64_t own = BatchDigest(call, view); own != 0)
        order_.Add({own, view.At(*call[0]), loader, has_rollouts_, false});
    }
  }

  void Skim(const RollUp& rollup, StepChoice& choice) override {
    if (rollup.first_repeat == kNoStep || !order_.minds_repeats()) return;
    choice.steps.insert(choice.steps.end(), {rollup.first_repeat - 1, rollup.first_repeat, rollup.first_repeat + 1});
  }
  bool NeedsNextStep() const override { return order_.is_undecided(); }

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    if (order_.found()) found.diagnoses.push_back(*order_.found());

    for (const auto& [set, series] : by_set_) found.series.push_back(series);
  }

 private:
  void StudyLayout(const StepView& view) {
    calls_.clear();
    has_side_pass_ = std::ranges::any_of(view.step().layout->programs(),
                                         [](const auto& program) { return IsSidePass(program->graph); });
    const std::span<const Entry* const> batch = view.batch();
    for (size_t first = 0, end = 0; first < batch.size(); first = end) {
      for (end = first + 1; end < batch.size() && batch[end]->position == batch[end - 1]->position + 1;) ++end;
      calls_.push_back(batch.subspan(first, end - first));
    }
    const std::string ranks = view.has_peers() ? ParallelismOf(view).data_ranks : "";
    set_ = ranks.empty() ? 0 : Hasher()(ranks);
  }

  std::vector<std::span<const Entry* const>> calls_;  // The arguments of each call of a model.
  uint64_t set_ = 0;                                  // Stands for the ranks that should have other batches.
  BatchOrder order_;
  std::map<uint64_t, RankSeries> by_set_;
  int64_t last_step_ = kNoStep;
  uint32_t attempt_ = 0;
  bool has_rollouts_ = false;
  bool has_side_pass_ = false;  // In the last step.
};

}  // namespace

std::unique_ptr<Finder> MakeRepeatedBatchFinder() { return std::make_unique<RepeatedBatchFinder>(); }

std::optional<Diagnosis> CompareBatches(std::span<const RankSeries> series, const JobEvidence& /*job*/) {
  constexpr size_t kFewestBatches = 6;  // Different ones, since full-batch training has the same on all ranks.
  struct Pair {
    int64_t first_step = 0;
    size_t steps = 0;
    std::set<uint64_t> batches;
  };
  std::map<std::tuple<int64_t, uint64_t, uint64_t>, const RankSeries*> first_with;
  for (const RankSeries& own : series) {
    std::map<const RankSeries*, Pair> pairs;
    for (const auto& [step, launch, digest] : own.samples) {
      const RankSeries* other = first_with.try_emplace({step, launch, digest}, &own).first->second;
      if (other == &own) continue;
      Pair& pair = pairs.try_emplace(other, Pair{step, 0, {}}).first->second;
      ++pair.steps;
      pair.batches.insert(digest);
    }
    for (const auto& [other, pair] : pairs) {
      const auto since = std::ranges::count_if(
          own.samples, [first = pair.first_step](const auto& sample) { return sample.step >= first; });
      if (pair.batches.size() < kFewestBatches || 10 * static_cast<ptrdiff_t>(pair.steps) < 9 * since) continue;
      Place place = own.place;
      place.step = pair.first_step;
      Diagnosis found = {Symptom::kRepeatedBatch,
                         std::move(place),
                         fmt::format("Rank {} has the same batch as rank {}, in {} of the {} steps that were read from "
                                     "here on. They average their gradients, so one of them adds nothing.",
                                     own.place.rank, other->place.rank, pair.steps, since),
                         {{"steps_ge", kFewestBatches, static_cast<double>(pair.steps)}}};
      found.remedy = "Give the DataLoader a DistributedSampler, or split or seed the data by rank.";
      return found;
    }
  }
  return std::nullopt;
}

}  // namespace steptape
