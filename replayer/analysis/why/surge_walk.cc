#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "core/text.h"
#include "replayer/analysis/roles.h"
#include "replayer/analysis/why/walk.h"

namespace steptape {
namespace {

constexpr double kLeastGrowthToFollow = 2;

// A tensor, and how many times larger its largest number is than in the step before.
struct Grown {
  Tensor tensor;
  double growth;
};

class SurgeWalk {
 public:
  explicit SurgeWalk(Trace& trace) : trace_(trace) {}

  Explanation From(std::shared_ptr<const Step> step, const Tensor& start, double least_growth) && {
    Enter(std::move(step));
    std::optional<Grown> next = Measure(start, before_.get());
    if (!next || next->growth < least_growth) return {};
    std::optional<Tensor> last;
    while (next) {
      const auto [tensor, growth] = *next;
      if (&tensor.step() != &view_.step()) Enter(before_);
      AddLink(
          tensor, last ? &*last : nullptr,
          {.place = tensor.place(),
           .evidence = fmt::format("reaches {:.4g}, {:.3g} times the step before", AbsMax(*tensor.summary()), growth),
           .inferred = last && last->node().kind == Kind::kLogged},
          result_);
      last = tensor;
      next = LargestCause(tensor);
      // A part that has grown far less than the whole does not explain it.
      if (next && next->growth < std::max(kLeastGrowthToFollow, std::cbrt(growth))) next.reset();
    }
    result_.symptom = "surge";
    result_.message = Describe(*last);
    return std::move(result_);
  }

 private:
  void Enter(std::shared_ptr<const Step> step) {
    entered_.push_back(step);
    before_ = trace_.LoadPrevious(*step);
    view_.Show(std::move(step));
  }

  static std::optional<Grown> Measure(const Tensor& tensor, const Step* before) {
    const std::optional<Tensor> then = before != nullptr ? SameTensorIn(*before, tensor) : std::nullopt;
    if (!then || then->summary() == nullptr || tensor.summary() == nullptr) return std::nullopt;
    const double growth = AbsMax(*tensor.summary()) / AbsMax(*then->summary());
    return std::isfinite(growth) ? std::optional(Grown{tensor, growth}) : std::nullopt;
  }

  std::optional<Grown> LargestCause(const Tensor& tensor) {
    if (IsHeld(tensor.node().kind)) {
      const std::optional<Tensor> gradient = GradientFor(tensor, tensor.entry().position);
      return gradient ? Measure(*gradient, before_.get()) : std::nullopt;
    }
    if (tensor.node().kind == Kind::kLogged) return OpThatGave(tensor);
    std::optional<Grown> largest;
    for (const StepView::Input& input : view_.InputsOf(tensor.entry())) {
      if (input.slot >= input.entry->node->outputs) continue;
      const Tensor read = view_.At(*input.entry, input.slot);
      std::optional<Grown> grown;
      if (!IsHeld(read.node().kind)) {
        if (input.entry->position < tensor.entry().position) grown = Measure(read, before_.get());
      } else if (const std::optional<Tensor> began_as = SameTensorIn(*before_, read)) {
        grown = Measure(*began_as, trace_.LoadPrevious(*before_).get());
      }
      if (grown && (!largest || grown->growth > largest->growth)) largest = grown;
    }
    return largest;
  }

  std::optional<Grown> OpThatGave(const Tensor& logged) const {
    for (const Entry& entry : view_.step().layout->ops()) {
      const Summary* summary = entry.node->kind == Kind::kOutput ? view_.SummaryOf(entry) : nullptr;
      if (summary != nullptr && summary->count == 1 && summary->max == logged.summary()->max &&
          entry.position < logged.entry().position) {
        return Measure(view_.At(entry), before_.get());
      }
    }
    return std::nullopt;
  }

  std::string Describe(const Tensor& origin) {
    if (origin.node().kind == Kind::kInput) return BlameTheInput(result_);
    if (!IsHeld(origin.node().kind)) {
      return std::string(Trim("Nothing that it is known to read has grown like it. " +
                              DescribeOperands(origin, view_, before_.get(), result_)));
    }
    std::string message =
        "Its gradient has not grown as much. So the update moved it this far, or a write that no op shows.";
    const Entry *update = UpdateOf(view_.step()), *earlier = UpdateOf(*before_);
    if (update == nullptr) return message;
    result_.chain.back().place.op_type = update->node->type;
    const std::string now = ArgumentsOf(view_.step(), *update),
                      then = earlier != nullptr ? ArgumentsOf(*before_, *earlier) : now;
    if (!now.empty())
      message +=
          fmt::format(" {} had {}{}.", update->node->type, now, then == now ? "" : ", and in the step before " + then);
    return message;
  }

  Trace& trace_;
  std::vector<std::shared_ptr<const Step>> entered_;
  std::shared_ptr<const Step> before_;
  StepView view_;
  Explanation result_;
};

}  // namespace

Explanation WalkSurge(Trace& trace, std::shared_ptr<const Step> step, const Tensor& start, double least_growth) {
  return SurgeWalk(trace).From(std::move(step), start, least_growth);
}

}  // namespace steptape
