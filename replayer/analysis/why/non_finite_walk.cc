#include <fmt/format.h>

#include <algorithm>

#include "core/magnitude.h"
#include "core/text.h"
#include "judge/lineage.h"
#include "replayer/analysis/check/rollups.h"
#include "replayer/analysis/findings/non_finite.h"
#include "replayer/analysis/roles.h"
#include "replayer/analysis/why/walk.h"

namespace steptape {
namespace {

using Grade = Birth::Grade;
using Outside = Explanation::Outside;

// The step before shows which NaNs and Infs the run has as a matter of course.
StringMap<bool> HarmlessIn(const std::shared_ptr<const Step>& step) {
  if (step == nullptr) return {};
  StepView view;
  view.Show(step);
  NonFiniteJudge judge;
  judge.Judge(view.judged());
  return judge.history().harmless;
}

bool Matters(const Birth& birth) { return birth.grade != Grade::kLiteral || birth.harmful; }

// A buffer that is a mask, or starts at Inf, is not yet what it will be when it holds NaN.
bool IsAsBadAs(const Tensor& earlier, const Tensor& later) {
  return IsBad(earlier) && (IsTrained(later.node()) || earlier.summary()->nan > 0 || later.summary()->nan == 0);
}

// Each move goes to an earlier entry of the step, or to an earlier step, so the walk ends.
class NonFiniteWalk {
 public:
  explicit NonFiniteWalk(Trace& trace) : trace_(trace) {}

  Explanation From(std::shared_ptr<const Step> step, const Tensor& start) && {
    Enter(std::move(step));
    const Birth* birth = IsHeld(start.node().kind) ? nullptr : lineage_->Of(start.entry(), start.slot());
    if (birth != nullptr && !Matters(*birth)) {
      return {.message = fmt::format("Its {} is deliberate, as a mask's is. It comes from {}.",
                                     DescribeNonFinite(*start.summary()), birth->place.tensor)};
    }
    std::optional<Tensor> last;
    for (std::optional<Tensor> next = start; next;) {
      if (IsHeld(next->node().kind)) {
        next = Onset(*next);
      } else if (&next->step() == before_.get()) {  // A write between the two steps.
        Enter(before_);
      }
      const Summary& summary = *next->summary();
      AddLink(
          *next, last ? &*last : nullptr,
          {.place = next->place(),
           .evidence = DescribeNonFinite(summary) + (summary.count > 1 ? fmt::format(" among {}", summary.count) : ""),
           .inferred = std::exchange(inferred_, false)},
          result_);
      last = next;
      next = IsHeld(last->node().kind) ? WriterOf(*last) : SourceOf(*last);
      if (next && IsHeld(last->node().kind) && next->node().kind == Kind::kGradient) AddUpdate(*last);
      if (!next) result_.message = IsHeld(last->node().kind) ? DescribeHeld(*last) : DescribeOp(*last);
    }
    result_.symptom = last->summary()->nan > 0 ? "nan" : "inf";
    return std::move(result_);
  }

 private:
  // The latest recorded state before the step.
  std::shared_ptr<const Step> Before(const Step& step) {
    if (std::shared_ptr<const Step> previous = trace_.LoadPrevious(step);
        previous && !previous->layout->held().empty()) {
      return previous;
    }
    const std::vector<int64_t>& steps = trace_.FindAttempt(step.segment.attempt)->steps;
    for (auto earlier = std::ranges::lower_bound(steps, step.number); earlier != steps.begin();) {
      std::shared_ptr<const Step> loaded = trace_.LoadOfAttempt(step.segment.attempt, *--earlier);
      if (loaded != nullptr && !loaded->layout->held().empty()) return loaded;
    }
    return step.number == kInitialStep ? nullptr : trace_.LoadInitialOf(step);
  }

  void Enter(std::shared_ptr<const Step> step) {
    lineage_.reset();
    horizon_ = step->layout->ops().size();
    before_ = Before(*step);
    follows_ = before_ != nullptr && (before_->number == step->facts.previous || trace_.LoadPrevious(*step) != nullptr);
    entered_.push_back(step);
    view_.Show(std::move(step));
    history_ = {.held = {}, .harmless = HarmlessIn(before_)};
    for (const Entry& entry : before_ != nullptr ? before_->layout->held() : std::span<const Entry>()) {
      const Tensor tensor(*before_, before_->layout->EndOf(entry), 0);
      if (!IsBad(tensor) || entry.node->kind == Kind::kBefore) continue;
      const bool is_mask =
          OnlyNegativeInf(*tensor.summary()) &&
          (before_->number == kInitialStep || LooksLikeMask(*tensor.summary()) || entry.node->kind == Kind::kState);
      Birth birth = {tensor.place(), *tensor.summary(), is_mask ? Grade::kLiteral : Grade::kBad};
      birth.harmful = !is_mask && entry.node->kind == Kind::kParameter;
      history_.held.emplace(entry.node->name, std::move(birth));
    }
    lineage_.emplace(view_.judged(), history_);
  }

  // The same tensor, in the step since which it has been bad. It belongs to the current step or the one before.
  Tensor Onset(Tensor held) {
    std::shared_ptr<const Step> step = &held.step() == before_.get() ? before_ : entered_.back();
    while (std::shared_ptr<const Step> earlier = Before(*step)) {
      const std::optional<Tensor> then = SameTensorIn(*earlier, held);
      if (!then || !IsAsBadAs(*then, held)) break;
      held = *then;
      step = std::move(earlier);
    }
    if (step != entered_.back()) Enter(step);
    return held;
  }

  template <typename Wanted>
  std::optional<Tensor> LastBad(uint32_t before_position, const Wanted& wanted) const {
    for (uint32_t position = std::min<size_t>(before_position, view_.step().layout->ops().size()); position-- > 0;) {
      const Entry& entry = view_.step().layout->ops()[position];
      for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
        const Birth* birth = lineage_->Of(entry, slot);
        if (birth != nullptr && Matters(*birth) && wanted(view_.At(entry, slot))) return view_.At(entry, slot);
      }
    }
    return std::nullopt;
  }

  std::optional<Tensor> SourceOf(const Tensor& tensor) {
    const Entry& entry = tensor.entry();
    const Birth* birth = lineage_->Of(entry, tensor.slot());
    bool reads_ops = false;
    for (const StepView::Input& input : view_.InputsOf(entry)) {
      if (input.slot >= input.entry->node->outputs) continue;
      const Tensor read = view_.At(*input.entry, input.slot);
      const bool held = IsHeld(read.node().kind), inherited = lineage_->Of(*input.entry, input.slot) == birth;
      reads_ops |= !held;
      if (held && inherited) {
        const std::optional<Tensor> updated = before_ != nullptr ? SameTensorIn(*before_, read) : std::nullopt;
        if (updated && IsBad(*updated)) return updated;
        if (updated && IsBad(Tensor(*before_, before_->layout->EndOf(updated->entry()), 0)))
          return Tensor(*before_, before_->layout->EndOf(updated->entry()), 0);
      }
      if (held && IsBad(read) &&
          (UpdateOf(read, entry.position) != nullptr || view_.graph().ReadsUpdated(entry, read.entry()))) {
        horizon_ = entry.position;
        return read;
      }
      if (!held && inherited && input.entry->position < entry.position && IsBad(read)) return read;
    }
    const CollectiveOp* collective = CollectiveOf(view_.step(), entry);
    if (reads_ops || (collective != nullptr && collective->completed) || entry.node->kind == Kind::kInput ||
        IsPrimitive(*entry.node))
      return std::nullopt;
    if (entry.node->kind == Kind::kOutput && !entry.node->inputs.empty()) return std::nullopt;
    if (entry.node->Is(TensorRole::kLaterWrite)) return std::nullopt;
    // What it was computed from is not recorded.
    const Birth* culprit = lineage_->Culprit();
    std::optional<Tensor> likely = entry.node->kind == Kind::kLogged ? NumberBehind(entry, culprit) : std::nullopt;
    for (const bool forward_only : {true, false}) {
      if (likely || culprit == birth) break;
      likely = LastBad(entry.position, [&](const Tensor& op) {
        return lineage_->Of(op.entry(), op.slot()) == culprit && (!forward_only || IsForward(op.node()));
      });
    }
    inferred_ = likely.has_value();
    return likely;
  }

  // Logged numbers stand at the end of their step. Of several bad ones, the first goes with the step's first birth.
  std::optional<Tensor> NumberBehind(const Entry& logged, const Birth* culprit) {
    const auto is_number = [](const Tensor& op) {
      return op.node().kind == Kind::kOutput && IsForward(op.node()) && op.summary()->count == 1;
    };
    // A loss is logged after its backward pass, and whatever has run since did not feed it.
    for (const Entry* root :
         logged.node->Is(TensorRole::kLoss) ? view_.graph().differentiated() : std::span<const Entry* const>()) {
      const Entry& loss = WholeLoss(view_.graph(), *root);
      if (loss.node->outputs > 0 && IsBad(view_.At(loss)) && is_number(view_.At(loss))) return view_.At(loss);
    }
    const auto is_bad = [&](const Entry* call) { return IsBad(view_.At(*call)); };
    const std::span<const Entry* const> calls = view_.step().layout->Calls(logged.node->name);
    if (calls.size() > 1 && std::ranges::none_of(calls.first(logged.call), is_bad)) {
      const auto from_culprit = [&](const Tensor& op) {
        return is_number(op) && lineage_->Of(op.entry(), op.slot()) == culprit;
      };
      if (std::optional<Tensor> found = LastBad(logged.position, from_culprit)) return found;
    }
    return LastBad(logged.position, is_number);
  }

  std::optional<Tensor> WriterOf(const Tensor& held) {
    // What runs after the update only hands a master weight on.
    const Entry* update = held.node().Is(TensorRole::kMasterWeight) ? UpdateOf(held, horizon_) : nullptr;
    const uint32_t end = update != nullptr ? update->position : horizon_;
    const Entry* master = view_.step().layout->LastOwned(held.node().name, TensorRole::kMasterWeight);
    if (master != nullptr && IsBad(view_.At(*master))) return view_.At(*master);
    const auto reads_it = [&](const Tensor& op) {
      return std::ranges::count(view_.InputsOf(op.entry()), &held.entry(), &StepView::Input::entry) > 0;
    };
    if (!IsTrained(held.node())) return LastBad(end, reads_it);
    const auto updates = [](const Tensor& op) {
      return op.node().phase == Phase::kOptimizer && op.node().kind == Kind::kOutput &&
             !op.node().Is(TensorRole::kLaterWrite);
    };
    if (const auto in_place = LastBad(end, [&](const Tensor& op) { return updates(op) && reads_it(op); }))
      return in_place;
    if (const std::optional<Tensor> gradient = GradientFor(held, end); gradient && IsBad(*gradient)) return gradient;
    // Clipping takes one gradient's NaN to all, whether or not its ops are recorded.
    std::optional<Tensor> likely = LastBad(end, updates);
    if (!likely) likely = LastBad(end, [](const Tensor& op) { return op.node().kind == Kind::kGradient; });
    if (!likely) likely = LastBad(end, IsReceived);  // The loop may reduce the gradients itself.
    inferred_ = likely.has_value();
    return likely || held.node().kind != Kind::kParameter ? likely : BadOptimizerState(held);
  }

  // State that was bad before the update. What turned bad with the parameter says no more than it does.
  std::optional<Tensor> BadOptimizerState(const Tensor& parameter) const {
    for (const Entry& entry : before_ != nullptr ? before_->layout->held() : std::span<const Entry>()) {
      const Tensor state(*before_, entry, 0);
      const bool its_own = entry.node->kind == Kind::kState && entry.node->owner == parameter.node().name;
      if (its_own && IsBad(state)) return state;
    }
    return std::nullopt;
  }

  const Entry* UpdateFor(const Tensor& held) const {
    if (!held.node().type.empty()) return nullptr;  // It names the op that wrote it.
    const Entry* update = UpdateOf(held, horizon_);
    return update != nullptr ? update : UpdateOf(view_.step());
  }

  void AddUpdate(const Tensor& held) {
    if (const Entry* update = UpdateFor(held)) {
      result_.chain.push_back({.place = view_.At(*update).place(), .evidence = "the update"});
    }
  }

  std::string DescribeHeld(const Tensor& held) {
    if (held.step().number == kInitialStep) {
      result_.outside = Outside::kInitial;
      return "It was like that before the first step, so the cause lies outside the trace: in how it was made or "
             "loaded.";
    }
    if (!follows_) return Unrecorded(held);
    const Entry* update = UpdateFor(held);
    if (!IsTrained(held.node())) {
      return "It was finite when the step began, and no recorded op that read it went bad. Other code wrote to it.";
    }
    if (!held.node().type.empty()) return "It was finite when the step began, and this op wrote to it.";
    std::string message =
        "It was finite when the step began, and so were the gradients that were recorded. So the update made it, or "
        "code between this line and the next step.";
    if (update != nullptr) {
      result_.chain.back().place.op_type = update->node->type;
      result_.chain.back().place.source = update->node->source;
      result_.chain.back().place.lines = update->node->lines;
      const std::string settings = ArgumentsOf(view_.step(), *update);
      if (!settings.empty()) message += fmt::format(" {} had {}.", update->node->type, settings);
    }
    if (const std::optional<Tensor> gradient = GradientFor(held, horizon_);
        gradient && gradient->summary() != nullptr) {
      message += fmt::format(" {} held {}, and reached {:.6g}.", gradient->name(),
                             Counted(gradient->summary()->zero, "zero"), AbsMax(*gradient->summary()));
    }
    return message;
  }

  std::optional<Tensor> LastUnreadBefore(const Tensor& origin) const {
    for (uint32_t position = origin.entry().position; position-- > 0;) {
      const Entry& op = view_.step().layout->entries()[position];
      if (op.node->outputs > 0 && view_.SummaryOf(op) == nullptr && !view_.At(op).WasSkippedAs(Skip::kUndefined))
        return view_.At(op);
    }
    return std::nullopt;
  }

  std::string DescribeOp(const Tensor& origin) {
    if (origin.node().kind == Kind::kInput) return BlameTheInput(result_);
    if (origin.node().Is(TensorRole::kLaterWrite))
      return fmt::format("{} was finite after its update, and was then overwritten.", origin.node().owner);
    for (const StepView::Input& input : view_.InputsOf(origin.entry())) {
      const bool may_have_been_bad = !follows_ && IsHeld(input.entry->node->kind) && IsBad(view_.At(*input.entry));
      if (may_have_been_bad && IsForward(origin.node())) return Unrecorded(view_.At(*input.entry));
      if (input.slot >= input.entry->node->outputs || view_.SummaryOf(*input.entry, input.slot) != nullptr) continue;
      const Tensor unread = view_.At(*input.entry, input.slot);
      if (unread.WasSkippedAs(Skip::kUndefined)) continue;
      result_.outside = Outside::kNotRecorded;
      return fmt::format("It may come from its input {}, which is not recorded: {}.", unread.name(),
                         unread.WhyNotRecorded());
    }
    std::string message = DescribeOperands(origin, view_, before_.get(), result_);
    const Birth* birth = lineage_->Of(origin.entry(), origin.slot());
    if (origin.summary()->nan == 0 && birth != nullptr && birth->entry != nullptr) message += LeadUp(*birth, view_);
    if (origin.node().inputs.empty() && !IsPrimitive(origin.node())) {
      const std::optional<Tensor> unread = LastUnreadBefore(origin);
      if (unread) result_.outside = Outside::kNotRecorded;
      message += " What it was computed from is not recorded, and " +
                 (unread ? fmt::format("neither is {} before it: {}.", unread->name(), unread->WhyNotRecorded())
                         : "nothing before it in the step went bad.");
    }
    return std::string(Trim(message));
  }

  std::string Unrecorded(const Tensor& held) {
    result_.outside = Outside::kNotRecorded;
    std::string message = fmt::format(
        "{} is bad, and the step before is not recorded, so the cause may lie outside the trace.", held.name());
    for (const auto& [steps, row] : EvictedHistory(trace_, held.name(), StepSet::Between(0, held.step().number))) {
      if (row.nan + row.inf > 0)
        return message + fmt::format(" A roll-up shows it bad from step {} on.", row.first_non_finite_step);
    }
    return message;
  }

  Trace& trace_;
  std::vector<std::shared_ptr<const Step>> entered_;  // The last is the current one.
  std::shared_ptr<const Step> before_;
  bool follows_ = false;  // No step is missing between `before_` and the current one.
  StepView view_;
  uint32_t horizon_ = 0;  // A held tensor is followed to what wrote it before this position.
  NonFiniteHistory history_;
  std::optional<Lineage> lineage_;
  bool inferred_ = false;
  Explanation result_;
};

}  // namespace

Explanation WalkNonFinite(Trace& trace, std::shared_ptr<const Step> step, const Tensor& start) {
  return NonFiniteWalk(trace).From(std::move(step), start);
}

}  // namespace steptape
