#include "replayer/analysis/findings/series.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <utility>

#include "core/step_set.h"
#include "core/text.h"

namespace steptape {
namespace {

constexpr size_t kRecentValues = 64;
constexpr size_t kEarlyValues = 5;
constexpr size_t kFewestLosses = 8;
constexpr size_t kChangesForNoise = 24;
constexpr double kExplodingFactor = 100;
constexpr double kAbsurdNorm = 1e8;
constexpr int64_t kEpisodeGap = 20;
constexpr double kCollapseFactor = 1024;
constexpr size_t kMostSkipsInARow = 8;

template <typename Values>
double MedianOf(const Values& values) {
  std::vector<double> sorted(values.begin(), values.end());
  const auto middle = sorted.begin() + (std::ssize(sorted) - 1) / 2;
  std::ranges::nth_element(sorted, middle);
  return *middle;
}

// Of each parameter, it takes the largest gradient that a backward pass left. A loop may scale float16 unseen.
double NormBeforeClipping(const StepView& view) {
  double norm = 0;
  for (const StepView::Trained& trained : view.trained()) {
    double largest = 0;
    for (const Entry* call : view.step().layout->Calls(trained.gradient->node->name)) {
      const Summary* summary = call->node->Is(TensorRole::kGradient) ? view.SummaryOf(*call) : nullptr;
      if (summary != nullptr && (view.loss_scale() || view.At(*call).row().dtype != DType::kFloat16))
        largest = std::max(largest, summary->l2());
    }
    norm = std::hypot(norm, largest);
  }
  return norm / view.loss_scale().value_or(1);
}

}  // namespace

void History::Add(double value) {
  if (recent_.size() == kRecentValues) recent_.pop_front();
  recent_.push_back(value);
  if (early_.size() < kEarlyValues) early_.push_back(value);
}

double History::Median(size_t count) const {
  return MedianOf(std::vector<double>(recent_.end() - static_cast<ptrdiff_t>(std::min(count, size())), recent_.end()));
}

double History::Max() const { return std::ranges::max(recent_); }
double History::EarlyMedian() const { return MedianOf(early_); }

double History::Noise(size_t count) const {
  std::vector<double> changes;
  for (size_t i = size() - std::min(count, size() - 1); i < size(); ++i) changes.push_back(recent_[i] - recent_[i - 1]);
  const double trend = MedianOf(changes);
  for (double& change : changes) change = std::abs(change - trend);
  return 1.4826 * MedianOf(changes) / std::numbers::sqrt2;
}

void InstabilityFinder::Add(const StepView& view) {
  for (uint32_t optimizer = 0; optimizer < view.loss_count(); ++optimizer) AddLoss(view, optimizer);
  if (!view.update_skipped()) AddGradients(view);
}

void InstabilityFinder::AddLoss(const StepView& view, uint32_t optimizer) {
  std::optional<StepView::Loss> loss = view.loss(SIZE_MAX, optimizer);
  if (!loss || !std::isfinite(loss->value)) return;
  Losses& history = loss->entry->node->kind == Kind::kLogged ? logged_[optimizer] : differentiated_;
  auto& [losses, rises, counts] = history;
  // An optimizer cannot have moved the loss before its first update. So this is another model, as in a sweep.
  if (view.has_new_optimizer() && losses.size() > 1 &&
      std::abs(loss->value - losses.Median(kFewestLosses)) > 3 * losses.Noise(kChangesForNoise)) {
    history = {};
    norms_ = {};
  }
  // A trainer may divide each batch's loss by the number of batches, and an epoch's last step may have fewer.
  counts.Add(loss->count);
  // A step with more losses than usual may have a term of another kind, such as a GAN's penalty in every 16th step.
  if (loss->count > counts.Median()) loss = view.loss(static_cast<size_t>(counts.Median()), optimizer).value_or(*loss);
  const double batches = loss->count / counts.Median();
  const double weight = loss->value * batches < loss->value ? batches : 1;
  // A loss is measured against its latest level and its own noise. How far it has fallen says nothing about either.
  const double median = losses.size() > 0 ? losses.Median(kFewestLosses) : loss->value * weight;
  if (losses.size() >= kFewestLosses) {
    const double noise = losses.Noise(kChangesForNoise), first = std::abs(losses.EarlyMedian());
    // With small batches, or near zero, a healthy loss jumps to many times itself.
    const double unsteadiness = median == 0 ? 0.25 : std::clamp(noise / std::abs(median), 0.1, 0.25);
    const double least_rise =
        std::max({10 * noise, std::abs(median) / 4, 20 * unsteadiness * rises.Max(), unsteadiness * first});
    if (const double limit = (median + least_rise) / weight; loss->value > limit) {
      Note({Symptom::kLossSpike,
            view.At(*loss->entry).place(),
            fmt::format("The loss jumped to {:.4g}, from about {:.4g}{}.", loss->value, median,
                        loss->count > 1 ? fmt::format(", as the mean of the step's {}", loss->count) : ""),
            {{"loss_gt", limit, loss->value}}});
    }
  }
  rises.Add(std::max(loss->value * weight - median, 0.0));
  losses.Add(loss->value * weight);
}

void InstabilityFinder::AddGradients(const StepView& view) {
  const Entry* largest = nullptr;
  double norm = 0, largest_norm = 0;
  for (const StepView::Trained& trained : view.trained()) {
    const Summary* summary = view.SummaryOf(*trained.gradient);
    if (summary == nullptr || summary->count == 0) continue;
    if (!summary->all_finite()) return;
    norm = std::hypot(norm, summary->l2());
    if (summary->l2() > largest_norm) largest = trained.gradient;
    largest_norm = std::max(largest_norm, summary->l2());
  }
  if (largest == nullptr) return;
  // An optimizer with master weights has clipped and unscaled its gradients by the time they are recorded.
  const bool is_applied = largest->node->Is(TensorRole::kAppliedGradient);
  norm = is_applied ? LoggedNumber(view.step(), kGradientNorm).value_or(norm) : norm / view.loss_scale().value_or(1);
  if (is_applied) norm = std::max(norm, NormBeforeClipping(view));
  if (!std::isfinite(norm)) return;
  // Once a run has converged, a return to the size of its first gradients is no explosion.
  const bool first = norms_.size() == 0;
  const double limit = first ? kAbsurdNorm : std::max(kExplodingFactor * norms_.Median(), 50 * norms_.EarlyMedian());
  if (norm > limit) {
    const std::string before =
        first ? "in the first step that has any" : fmt::format("from about {:.4g}", norms_.Median());
    Note({Symptom::kExplodingGradients,
          view.At(*largest).place(),
          fmt::format("The norm of all gradients rose to {:.4g}, {}. This one is the largest.", norm, before),
          {{"norm_gt", limit, norm}}});
  }
  norms_.Add(norm);
}

void InstabilityFinder::Note(Diagnosis diagnosis) {
  if (episodes_.empty() || diagnosis.when > episodes_.back().last_step + kEpisodeGap) {
    episodes_.push_back({std::move(diagnosis)});
    return;
  }
  Episode& episode = episodes_.back();
  episode.last_step = diagnosis.when;
  if (!episode.companion && diagnosis.symptom != episode.diagnosis.symptom) episode.companion = std::move(diagnosis);
}

void InstabilityFinder::Finish(std::vector<Diagnosis>& diagnoses) {
  for (auto& [diagnosis, companion, last_step] : episodes_) {
    if (companion) {
      diagnosis.message +=
          fmt::format(" With it came {} in step {}, which reached {:.4g}.",
                      companion->symptom == Symptom::kLossSpike ? "a loss spike" : "exploding gradients",
                      companion->when, companion->measures.front().actual);
    }
    if (last_step > diagnosis.when) diagnosis.message += fmt::format(" It went on until step {}.", last_step);
    diagnoses.push_back(std::move(diagnosis));
  }
}

void ScaleFinder::Add(const StepView& view, const std::optional<Place>& overflow) {
  const std::optional<double> scale = view.loss_scale();
  if (!scale) return;
  if (!view.update_skipped()) {
    highest_good_scale_ = std::max(highest_good_scale_, *scale);
    skips_in_a_row_ = 0;
    return;
  }
  lowest_scale_ = skips_.empty() ? *scale : std::min(lowest_scale_, *scale);
  skips_.push_back({overflow.value_or(PlaceIn(view.step(), std::string(kLossScale))), *scale});
  ++skips_in_a_row_;
  // Before its first good step a scaler is still looking for its level, however long that takes.
  const bool sinks = highest_good_scale_ > 0 &&
                     (skips_in_a_row_ >= kMostSkipsInARow || *scale * kCollapseFactor <= highest_good_scale_);
  if (!collapse_ && (sinks || (*scale <= 1 && skips_.size() >= 4))) collapse_ = FirstOfDecline();
}

// Goes back over the skips for as long as they came about as often as they do now.
size_t ScaleFinder::FirstOfDecline() const {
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

void ScaleFinder::Finish(std::vector<Diagnosis>& diagnoses, std::vector<std::string>& notes) {
  if (skips_.empty()) return;
  if (!collapse_) {
    std::vector<int64_t> steps;
    for (size_t i = 0; i < std::min<size_t>(skips_.size(), 8); ++i) steps.push_back(skips_[i].place.step);
    notes.push_back(fmt::format("The gradient scaler skipped {} ({}{}), which is routine and harmless.",
                                Counted(skips_.size(), "step"), FormatSteps(steps),
                                steps.size() < skips_.size() ? " and more" : ""));
    return;
  }
  const SkippedUpdate& first = skips_[*collapse_];
  const size_t skipped = skips_.size() - *collapse_;
  diagnoses.push_back(
      {Symptom::kLossScaleCollapse,
       first.place,
       fmt::format("From this step on the loss scale fell from {:g} to {:g}, and {} skipped.{}", first.scale,
                   lowest_scale_, Counted(skipped, "update") + (skipped == 1 ? " was" : " were"),
                   first.place.tensor == kLossScale ? "" : " This is where the gradients were first not finite."),
       {{"scale_lt", first.scale, lowest_scale_}}});
}

}  // namespace steptape
