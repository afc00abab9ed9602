#include <fmt/format.h>

#include <algorithm>

#include "core/step_set.h"
#include "core/text.h"
#include "replayer/analysis/findings/history.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Tells a loss scale that collapses from one that finds its level, and now and then tries a higher one.
class LossScaleCollapseFinder : public Finder {
 public:
  void Add(const StepView& view) override;
  void Skim(const RollUp& rollup, StepChoice& choice) override {
    for (const RollUpRow& row : rollup.rows)
      choice.all |= row.kind == Kind::kLogged && row.name == kUpdateSkipped && row.max.value > 0;
  }
  // Adds a finding, or else a note if any step was skipped.
  void Conclude(bool run_has_ended, Conclusions& found) const override;

 private:
  static constexpr double kCollapseFactor = 1024;
  static constexpr size_t kMostSkipsInARow = 8;

  struct SkippedUpdate {
    Place place;
    double scale;
  };
  size_t FirstOfDecline() const;

  std::vector<SkippedUpdate> skips_;
  double highest_good_scale_ = 0;
  size_t skips_in_a_row_ = 0;
  std::optional<size_t> collapse_;  // The skip with which it began.
  double lowest_scale_ = 0;
  bool is_routine_ = true;  // A higher scale was all that made the gradients overflow.
};

void LossScaleCollapseFinder::Add(const StepView& view) {
  const std::optional<double> scale = view.loss_scale();
  if (!scale) return;
  if (!view.update_skipped()) {
    highest_good_scale_ = std::max(highest_good_scale_, *scale);
    skips_in_a_row_ = 0;
    return;
  }
  lowest_scale_ = skips_.empty() ? *scale : std::min(lowest_scale_, *scale);
  skips_.push_back({view.ruling().scaler_overflow.value_or(PlaceIn(view.step(), std::string(kLossScale))), *scale});
  ++skips_in_a_row_;
  is_routine_ &= !view.ruling().finding || view.ruling().finding->place.phase != Phase::kBackward;
  // Before its first good step a scaler is still looking for its level, however long that takes.
  const bool sinks = highest_good_scale_ > 0 &&
                     (skips_in_a_row_ >= kMostSkipsInARow || *scale * kCollapseFactor <= highest_good_scale_);
  if (!collapse_ && (sinks || (*scale <= 1 && skips_.size() >= 4))) collapse_ = FirstOfDecline();
}

// Goes back over the skips for as long as they came about as often as they do now.
size_t LossScaleCollapseFinder::FirstOfDecline() const {
  const auto gap_before = [this](size_t skip) {
    return static_cast<double>(skips_[skip].place.step - skips_[skip - 1].place.step);
  };
  std::vector<double> gaps;
  for (size_t skip = skips_.size() - 1; skip > 0 && gaps.size() < kMostSkipsInARow - 1; --skip) {
    gaps.push_back(gap_before(skip));
  }
  const double usual = gaps.empty() ? 0 : MedianOf(gaps);
  size_t first = skips_.size() - 1;
  while (first > 0 && gap_before(first) <= 3 * usual && skips_[first - 1].scale >= skips_[first].scale) --first;
  return first;
}

void LossScaleCollapseFinder::Conclude(bool /*run_has_ended*/, Conclusions& found) const {
  if (skips_.empty() || (!collapse_ && !is_routine_)) return;
  if (!collapse_) {
    std::vector<int64_t> steps;
    for (size_t i = 0; i < std::min<size_t>(skips_.size(), 8); ++i) steps.push_back(skips_[i].place.step);
    found.notes.push_back(fmt::format("The gradient scaler skipped {} ({}{}), which is routine and harmless.",
                                      Counted(skips_.size(), "step"), FormatSteps(steps),
                                      steps.size() < skips_.size() ? " and more" : ""));
    return;
  }
  const SkippedUpdate& first = skips_[*collapse_];
  const size_t skipped = skips_.size() - *collapse_;
  found.diagnoses.push_back(
      {Symptom::kLossScaleCollapse,
       first.place,
       fmt::format("From this step on the loss scale fell from {:g} to {:g}, and {} skipped.{}", first.scale,
                   lowest_scale_, Counted(skipped, "update") + (skipped == 1 ? " was" : " were"),
                   first.place.tensor == kLossScale ? "" : " This is where the gradients were first not finite."),
       {{"scale_lt", first.scale, lowest_scale_}}});
}

}  // namespace

std::unique_ptr<Finder> MakeLossScaleCollapseFinder() { return std::make_unique<LossScaleCollapseFinder>(); }

}  // namespace steptape
