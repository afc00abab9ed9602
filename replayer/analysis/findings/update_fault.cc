#include "replayer/analysis/findings/update_fault.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {
namespace {

constexpr std::string_view kUseFloat32 =
    "Keep the weights in float32 and use autocast, or use an optimizer with master weights or stochastic rounding.";
constexpr std::string_view kOrderTheCalls = "Call backward(), then step(), and only then zero_grad().";

// An optimizer with an epsilon or betas divides by the size of the gradient, as Adam does.
double TypicalUpdate(const StepView::Parameter& parameter, const StepView& view, double rate) {
  constexpr double kUsualEpsilon = 1e-8;
  const std::string settings = parameter.update != nullptr ? ArgumentsOf(view.step(), *parameter.update) : "";
  const Summary* gradient = view.SummaryOf(*parameter.applied);
  const double size = gradient != nullptr ? gradient->abs_mean : 0;
  const bool adapts = settings.find("eps=") != std::string::npos || settings.find("betas=") != std::string::npos;
  return rate * (adapts ? size / (size + kUsualEpsilon) : size);
}

std::optional<UpdateFault> FindLostWrite(const StepView::Parameter& parameter, const StepView& view) {
  const auto fault = [](std::string sentence, std::string_view remedy) {
    return UpdateFault{UpdateFault::kNotWritten, std::move(sentence), remedy};
  };
  if (IsClearedBeforeUpdate(parameter, view))
    return fault("Its gradient was set to zero before the update, so at most weight decay has moved it.",
                 kOrderTheCalls);
  if (parameter.master != nullptr && !FollowsItsMaster(parameter, view))
    return fault("Its master weight moves, and is not copied into it.",
                 "Copy the master weights into the model after each update.");
  if (parameter.end != parameter.entry && !view.At(*parameter.end).Equals(view.At(*parameter.entry))) {
    return fault(fmt::format("The update changed it, and a later write{} put the old value back.",
                             ShortSource(" at ", parameter.end->node->source)),
                 "Remove that write, or give it the updated weights.");
  }
  if (parameter.update != nullptr && parameter.gradient->position > parameter.update->position)
    return fault("Its gradient came only after the update.", kOrderTheCalls);
  return std::nullopt;
}

}  // namespace

bool FollowsItsMaster(const StepView::Parameter& parameter, const StepView& view) {
  const Summary *own = view.SummaryOf(*parameter.entry), *master = view.SummaryOf(*parameter.master);
  if (own == nullptr || master == nullptr || own->count != master->count) return true;
  const double gap = EpsilonOf(view.At(*parameter.entry).row().dtype) * AbsMax(*master);
  return !(std::abs(own->min - master->min) > gap || std::abs(own->max - master->max) > gap);
}

bool IsClearedBeforeUpdate(const StepView::Parameter& parameter, const StepView& view) {
  if (parameter.calls.size() < 2) return false;
  const Summary *total = view.SummaryOf(*parameter.gradient), *applied = view.SummaryOf(*parameter.applied);
  return total != nullptr && applied != nullptr && IsAllZero(*applied) && !IsAllZero(*total);
}

UpdateFault WhyUnchanged(const StepView::Parameter& parameter, const StepView& view, double highest_rate) {
  const Node& node = parameter.node();
  const bool has_optimizers = std::ranges::any_of(
      view.step().layout->updates(), [](const Entry* update) { return update->node->meaning.optimizer >= 0; });
  const bool is_by_hand = parameter.update != nullptr && node.meaning.optimizer < 0;
  if (node.meaning.trainable == Flag::kYes && node.meaning.optimizer < 0 && has_optimizers && !is_by_hand) {
    return {UpdateFault::kNoOptimizer, "It is in no optimizer.",
            "Give it to the optimizer, and make that only after the model is complete and on its device."};
  }
  if (std::optional<UpdateFault> lost = FindLostWrite(parameter, view)) return *std::move(lost);
  if (node.meaning.optimizer >= 0 && parameter.update == nullptr)
    return {UpdateFault::kNotWritten, "Its optimizer did not step.", "Call step() on that optimizer too.", false};

  const std::optional<double> rate = RateOf(view.step(), node);
  if (rate && *rate <= highest_rate * 1e-6) {
    return {UpdateFault::kZeroRate,
            *rate == 0 ? "Its learning rate is 0."
                       : fmt::format("Its learning rate is {:.3g}, which is as good as 0.", *rate),
            "Check the rate of its parameter group, the length of the schedule, and how often the scheduler steps.",
            false};
  }
  const Tensor weight = view.At(parameter.master != nullptr ? *parameter.master : *parameter.entry);
  const DType dtype = weight.row().dtype;
  const double size = weight.row().summary.abs_mean, gap = EpsilonOf(dtype) * size;
  const std::string_view remedy =
      EpsilonOf(dtype) > FLT_EPSILON ? kUseFloat32 : "Raise its learning rate, or scale the loss up.";
  if (const double update = rate ? TypicalUpdate(parameter, view, *rate) : HUGE_VAL; update < 2 * gap) {
    return {UpdateFault::kRoundedAway,
            fmt::format("Its updates of about {:.2g} are rounded away, because {} has gaps of up to {:.2g} near its "
                        "values of {:.3g}.",
                        update, Name(dtype), gap, size),
            remedy};
  }
  if (!rate && !node.type.empty())
    return {UpdateFault::kRoundedAway,
            fmt::format("{} wrote to it, and the change was rounded away in {}.", node.type, Name(dtype)), remedy};
  return {
      UpdateFault::kNotWritten,
      rate ? fmt::format("Its learning rate of {:.3g} would have changed it, so the update did not write to it.", *rate)
           : "No update wrote to it.",
      "Check that nothing clears its gradient before step(), and that the update writes to this tensor and not to a "
      "copy."};
}

}  // namespace steptape
