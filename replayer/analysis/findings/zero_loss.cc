#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "replayer/analysis/findings/history.h"
#include "replayer/analysis/findings/labels.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// Steps that learn nothing, because the loss and all gradients are exactly 0.
class ZeroLossFinder : public Finder {
 public:
  void Add(const StepView& view) override {
    const std::optional<StepView::Loss> loss =
        view.trained().empty() || view.update_skipped() ? std::nullopt : view.loss();
    if (!loss) return;
    loss_name_ = loss->entry->node->name;
    ++judged_;
    if (loss->value != 0 || !std::ranges::all_of(view.trained(), [&](const StepView::Trained& trained) {
          const Summary* gradient = view.SummaryOf(*trained.gradient);
          return gradient != nullptr && IsAllZero(*gradient);
        })) {
      streak_ = {};
      return losses_.Add(std::abs(loss->value));
    }
    const std::optional<Tensor> labels = IgnoredLabelsIn(view);
    if (streak_.steps++ == 0) {
      streak_.first = Describe(view, *loss, labels);
      // A hinge loss reaches 0 when it has learnt all, and fades before that.
      streak_.is_sudden = losses_.size() >= kStepsBefore &&
                          std::ranges::min(losses_.Last(kStepsBefore)) > losses_.EarlyMedian() / 10 &&
                          losses_.Last(1)[0] > MedianOf(losses_.Last(kStepsBefore)) / 2;
    }
    if (labels && ignored_.steps++ == 0) ignored_.first = Describe(view, *loss, labels);
    if (streak_.steps >= kLongStreak && (labels || streak_.is_sudden) && streak_.steps > longest_.steps)
      longest_ = streak_;
    losses_.Add(0);
  }

  void Skim(const RollUp& rollup, StepChoice& choice) override {
    for (const RollUpRow& row : rollup.rows) {
      if (row.lowest_abs_mean.value == 0 && row.highest_abs_mean.value > 0 && row.name == loss_name_) choice.all = true;
    }
  }

  void Conclude(bool run_has_ended, Conclusions& found) const override {
    const auto add = [&](const Zeros& zeros, const std::string& when) {
      Diagnosis& diagnosis = found.diagnoses.emplace_back(*zeros.first);
      diagnosis.message = fmt::format("The loss and all gradients are exactly 0 in {}, so those steps learn nothing.{}",
                                      when, diagnosis.message);
      diagnosis.measures = {{"steps_ge", kFewestSteps, static_cast<double>(zeros.steps)}};
    };
    // The first rewards of a policy may all be equal.
    const size_t fewest = run_has_ended || ignored_.steps > 0 ? kFewestSteps : kPatience;
    if (streak_.steps == judged_ && judged_ >= fewest)
      return add(streak_, fmt::format("all {} steps that were read", judged_));
    if (ignored_.steps >= kLongStreak && 3 * ignored_.steps >= judged_)
      return add(ignored_, fmt::format("{} of the {} steps that were read", ignored_.steps, judged_));
    if (longest_.first) add(longest_, fmt::format("{} steps in a row", longest_.steps));
  }

 private:
  static constexpr size_t kFewestSteps = 3;
  static constexpr size_t kLongStreak = 8;
  static constexpr size_t kStepsBefore = 8;

  struct Zeros {
    std::optional<Diagnosis> first;
    size_t steps = 0;
    bool is_sudden = false;
  };

  static Diagnosis Describe(const StepView& view, const StepView::Loss& loss, const std::optional<Tensor>& labels) {
    if (labels) {
      Diagnosis found = {Symptom::kZeroLoss, labels->place(), " " + DescribeIgnored(*labels)};
      found.remedy = kRemedyForIgnoredLabels;
      return found;
    }
    std::optional<Tensor> zeros;
    const std::span<const Entry* const> roots = view.graph().differentiated();
    for (const Entry* op = roots.empty() ? nullptr : roots.front(); op != nullptr;) {
      const std::span<const StepView::Input> inputs = view.InputsOf(*op);
      const auto next = std::ranges::find_if(inputs, [&](const StepView::Input& input) {
        const Summary* summary =
            input.entry->position < op->position ? view.SummaryOf(*input.entry, input.slot) : nullptr;
        return summary != nullptr && IsAllZero(*summary);
      });
      op = next == inputs.end() ? nullptr : next->entry;
      if (op != nullptr) zeros = view.At(*op, next->slot);
    }
    if (!zeros) return {Symptom::kZeroLoss, view.At(*loss.entry).place(), ""};
    return {Symptom::kZeroLoss, zeros->place(),
            fmt::format(" On the way to the loss, this is the first tensor that is {}.",
                        zeros->summary()->count == 0 ? "empty" : "all zeros")};
  }

  std::string loss_name_;
  History losses_;
  size_t judged_ = 0;
  Zeros streak_, longest_;
  Zeros ignored_;  // The steps in which no label counted.
};

}  // namespace

std::unique_ptr<Finder> MakeZeroLossFinder() { return std::make_unique<ZeroLossFinder>(); }

}  // namespace steptape
