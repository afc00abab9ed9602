#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "replayer/analysis/findings/episodes.h"
#include "replayer/analysis/findings/loss_curve.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

class LossSpikeFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    if (view.is_other_model()) losses_.clear();
    may_wander_ |= view.has_rollout() || view.loss_count() > 1;
    const double share_of_rows = ShareOfUsualRows(view);
    const bool is_other_task = BeginsOtherTask(view);
    if (is_other_task && steps_ > 1) wanders_until_ = steps_ + kStepsToSettle;
    for (uint32_t optimizer = 0; optimizer < view.loss_count(); ++optimizer)
      AddLoss(view, optimizer, share_of_rows, is_other_task);
  }

  void Skim(const RollUp& rollup, StepChoice& choice) override {
    for (const RollUpRow& row : rollup.rows) {
      choice.all |= row.kind == Kind::kLogged && row.name == kNewOptimizer;
      for (auto& [number, losses] : losses_) {
        if (row.slot == 0 && row.name == losses.name && !losses.curve.PassOver(row.max.value)) choice.all = true;
      }
    }
  }

  void Conclude(bool /*run_has_ended*/, Conclusions& found) const override {
    std::ranges::copy(episodes_, std::back_inserter(found.diagnoses));
  }

 private:
  static constexpr size_t kRecentCounts = 64;
  static constexpr uint64_t kStepsToSettle = 64;
  static constexpr int64_t kDifferentiated = -1;

  struct Losses {
    std::string name;
    LossCurve curve;
    History counts;  // Of the batches in a step.
  };

  // The last batch of an epoch may have few rows, and then one hard sample lifts the mean.
  double ShareOfUsualRows(const StepView& view) {
    constexpr size_t kRecentBatches = 5;
    const Span<int64_t> shape = view.batch().empty() ? Span<int64_t>() : view.At(*view.batch().back()).shape();
    if (shape.empty() || shape[0] == 0) return 1;
    rows_.Add(static_cast<double>(shape[0]));
    return std::min(1.0, static_cast<double>(shape[0]) / MedianOf(rows_.Last(kRecentBatches)));
  }

  // Whether training switches to another head, or a layer gets its first gradient. The loss then has another scale.
  bool BeginsOtherTask(const StepView& view) {
    constexpr uint64_t kStepsOfRest = 8;
    const uint64_t now = ++steps_;
    last_trained_.resize(view.parameters().size());
    bool joins = false, returns = false, leaves = false;
    for (size_t i = 0; i < last_trained_.size(); ++i) {
      const StepView::Parameter& parameter = view.parameters()[i];
      const bool is_trained = parameter.gradient != nullptr;
      joins |= is_trained && last_trained_[i] == 0;
      returns |= is_trained && last_trained_[i] + kStepsOfRest < now;
      leaves |= !is_trained && last_trained_[i] + 1 == now;
      if (is_trained) last_trained_[i] = now;
    }
    return joins || (returns && leaves);
  }

  void AddLoss(const StepView& view, uint32_t optimizer, double share_of_rows, bool is_other_task) {
    std::optional<StepView::Loss> loss = view.LossOf(optimizer);
    if (!loss || !std::isfinite(loss->value)) return;
    Losses& losses = losses_[loss->entry->node->kind == Kind::kLogged ? optimizer : kDifferentiated];

    losses.name = loss->entry->node->name;
    // A trainer may divide each batch's loss by the number of batches, and an epoch's last step may have fewer.
    losses.counts.Add(loss->count);
    const std::span<const double> counts = losses.counts.Last(kRecentCounts);
    const double usual =
        std::ranges::count(counts, loss->count) > std::ssize(counts) / 2 ? loss->count : MedianOf(counts);
    // A step with more losses than usual may have a term of another kind, such as a GAN's penalty in every 16th step.
    if (loss->count > usual) loss = view.LossOf(optimizer, static_cast<size_t>(usual)).value_or(*loss);
    // The loss of a step with fewer batches is scaled to the usual number, where that lowers it.
    const double batches = loss->count / usual, weight = loss->value * batches < loss->value ? batches : 1;
    const int64_t step = view.step().number;

    const double value = losses.curve.Damped(loss->value * weight, share_of_rows);
    const auto spike = losses.curve.Judge(value, step, may_wander_ || steps_ < wanders_until_);
    if (spike && !is_other_task) Report(*spike, *loss, weight, view);
    losses.curve.Add(value, step);
  }

  void Report(const LossCurve::Spike& spike, const StepView::Loss& loss, double weight, const StepView& view) {
    Place place = view.At(*loss.entry).place();
    const int64_t step = std::exchange(place.step, spike.first_step);
    const std::string rise = step == spike.first_step ? fmt::format("jumped to {:.4g}", loss.value)
                                                      : fmt::format("climbed to {:.4g} by step {}", loss.value, step);
    Diagnosis found = {Symptom::kLossSpike,
                       std::move(place),
                       fmt::format("The loss {}, from about {:.4g}{}.", rise, spike.level,
                                   loss.count > 1 ? fmt::format(", as the mean of the step's {}", loss.count) : ""),
                       {{"loss_gt", spike.limit / weight, loss.value}}};
    found.out_of_bounds_in = found.until = step;
    AddToEpisodes(std::move(found), episodes_);
  }

  std::map<int64_t, Losses> losses_;  // By optimizer. They need not be of one scale.
  bool may_wander_ = false;
  uint64_t steps_ = 0;                  // Those that were read. The next two count in these.
  std::vector<uint64_t> last_trained_;  // By parameter.
  uint64_t wanders_until_ = 0;
  History rows_;  // Of each step's last batch.
  std::vector<Diagnosis> episodes_;
};

}  // namespace

std::unique_ptr<Finder> MakeLossSpikeFinder() { return std::make_unique<LossSpikeFinder>(); }

}  // namespace steptape
