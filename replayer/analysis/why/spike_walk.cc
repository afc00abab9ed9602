// Says what is behind a loss spike: a write to a weight, an update, a layer, or else the batch.
#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/text.h"
#include "replayer/analysis/findings/finder.h"
#include "replayer/analysis/roles.h"
#include "replayer/analysis/why/samples.h"
#include "replayer/analysis/why/spike_scene.h"
#include "replayer/analysis/why/walk.h"
#include "replayer/trace/source_phrase.h"

namespace steptape {
namespace {

// A batch of other data may move a layer this far, with nothing wrong in the layer.
constexpr double kMostMoveByData = 4;

std::string Against(const Baseline::Move& move) {
  return fmt::format("{:.3g}, {:.3g} times its usual {:.3g}", move.now, move.factor(), move.usual);
}

std::string LayerOf(const Node& op) { return op.scope.empty() ? op.name : op.scope; }

class SpikeWalk {
 public:
  SpikeWalk(Trace& trace, int64_t first, int64_t last) : scene_(trace, first, last) {}

  Explanation Run() && {
    const std::optional<StepView::Loss> loss = scene_.is_known() ? scene_.spike().loss() : std::nullopt;
    if (!loss) return {};
    result_.symptom = "loss_spike";
    result_.layers = scene_.MovedLayers();
    Link(scene_.spike().At(*loss->entry), fmt::format("is {:.4g}", loss->value));
    const std::optional<SpikeScene::Moved> op = scene_.FirstMovedOp(), input = scene_.MovedInput();
    std::optional<SpikeScene::Changed> change = scene_.FirstChange();
    if (const auto own = op && change ? scene_.FirstChangeBehind(op->tensor.entry()) : std::nullopt;
        own && own->view == change->view)
      change = own;
    const bool is_sudden = &scene_.rise() == &scene_.spike() && !scene_.is_part_of_climb();
    // What changed only after the loss had risen follows from the spike.
    const bool came_first = change && change->view->step().number < scene_.rise().step().number;
    if (input && !(came_first && change->is_later_write)) {
      BlameInput(*input, op);
    } else if (change && (came_first || !is_sudden) &&
               (op || change->is_later_write || change->move.factor() > kMostMoveByData || !is_sudden)) {
      BlameChange(*change, op);
    } else if (op && (op->move.size() > kMostMoveByData || !is_sudden || HasSameBatch())) {
      BlameOp(*op, is_sudden);
    } else if (!is_sudden || HasSameBatch()) {
      BlameTraining();
    } else {
      BlameBatch(op);
    }
    return std::move(result_);
  }

 private:
  void Link(const Tensor& tensor, std::string evidence) {
    AddLink(tensor, nullptr,
            {.place = tensor.place(), .evidence = std::move(evidence), .inferred = !result_.chain.empty()}, result_);
  }
  void LinkSize(const Tensor& tensor, const Baseline::Move& move) {
    Link(tensor, "has a root mean square of " + Against(move));
  }
  void Say(const std::string& sentence) {
    result_.message += (result_.message.empty() || sentence.empty() ? "" : " ") + sentence;
  }

  // That includes the targets, where the trace has them.
  bool HasSameBatch() const {
    const StepView *before = scene_.before_rise(), &rise = scene_.rise();
    return before != nullptr && !rise.batch().empty() &&
           std::ranges::all_of(rise.step().layout->ops(), [&](const Entry& entry) {
             if (entry.node->kind != Kind::kInput || entry.node->outputs == 0 || IsSidePass(*entry.graph)) return true;
             const std::optional<Tensor> then = SameTensorIn(before->step(), rise.At(entry));
             return then && then->Equals(rise.At(entry));
           });
  }

  void LinkOp(const SpikeScene::Moved& op) {
    LinkSize(op.tensor, op.move);
    Say(fmt::format("The first layer to move was {}, in step {}: its output's root mean square was {}.",
                    LayerOf(op.tensor.node()), op.view->step().number, Against(op.move)));
  }

  void BlameInput(const SpikeScene::Moved& input, const std::optional<SpikeScene::Moved>& op) {
    if (op && op->view == input.view) LinkSize(op->tensor, op->move);
    LinkSize(input.tensor, input.move);
    result_.outside = Explanation::Outside::kInput;
    Say(fmt::format("It came with the batch of step {}. The root mean square of {} was {}.", input.view->step().number,
                    input.tensor.name(), Against(input.move)));
    NameSamples(*input.view, &input.tensor);
  }

  void BlameBatch(const std::optional<SpikeScene::Moved>& op) {
    const StepView& view = scene_.spike();
    if (op && op->view == &view) LinkSize(op->tensor, op->move);
    const Entry* input = BatchOfWorstLoss(view);
    if (input != nullptr) Link(view.At(*input), "the batch");
    result_.outside = Explanation::Outside::kInput;
    Say(fmt::format(
        "It came with the batch of step {}, or with its targets: the updates before it were ordinary, and {}.",
        view.step().number,
        op ? "no layer moved further than other data may move it" : "no layer's output left its usual range"));
    if (const auto& next = scene_.next_loss())
      Say(fmt::format("In step {} the loss was {:.4g}.", next->first, next->second));
    NameSamples(view, nullptr);
  }

  void NameSamples(const StepView& view, const Tensor* moved_input) {
    const StepView* before = scene_.before_rise();
    const std::optional<StepView::Loss> usual = before != nullptr ? before->loss() : std::nullopt, now = view.loss();
    FindSamplesOfSpike(view, usual && now ? usual->value / now->value : 0, moved_input, result_);
  }

  void BlameChange(const SpikeScene::Changed& change, const std::optional<SpikeScene::Moved>& op) {
    if (op && op->view->step().number > change.view->step().number) LinkOp(*op);
    const std::string& name = change.parameter->node().name;
    const int64_t step = change.view->step().number;
    if (change.is_later_write) {
      LinkSize(change.tensor, change.move);
      const Node& write = change.tensor.node();
      return Say(fmt::format("After the update of step {}, {}{} wrote to {}. That left its root mean square at {}.",
                             step, write.type.empty() ? "the script" : write.type, ShortSource(" at ", write.source),
                             name, Against(change.move)));
    }
    Link(change.tensor, "changed by " + Against(change.move));
    if (change.parameter->update != nullptr) result_.chain.back().place.op_type = change.parameter->update->node->type;
    Say(fmt::format("In step {}, {} changed on average by {}.", step, name, Against(change.move)));
    ExplainUpdate(change);
  }

  void ExplainUpdate(const SpikeScene::Changed& change) {
    const StepView& view = *change.view;
    const StepView::Parameter& parameter = *change.parameter;
    const std::optional<double> rate = RateOf(view.step(), parameter.node()),
                                usual = RateOf(*scene_.last_calm_step(), parameter.node());
    if (rate && usual && *rate > std::sqrt(change.move.factor()) * *usual)
      return Say(fmt::format("Its learning rate (lr) had risen from {:.4g} in step {} to {:.4g}.", *usual,
                             scene_.last_calm_step()->number, *rate));
    const auto gradient =
        parameter.gradient != nullptr ? scene_.baseline().OfSize(view.At(*parameter.gradient)) : std::nullopt;
    if (gradient && gradient->is_unusual && gradient->factor() > 1) {
      Say(fmt::format("Its gradient's root mean square was {}.", Against(*gradient)));
      return Say(DescribeRate(view, parameter.node()));
    }
    if (HasLostItsState(parameter, view))
      return Say("Its optimizer had lost its state, as when it is made anew or not restored.");
    const StepView* before = scene_.Before(view);
    const Entry* earlier = before != nullptr ? UpdateOf(before->step()) : nullptr;
    const std::string now = parameter.update != nullptr ? ArgumentsOf(view.step(), *parameter.update) : "";
    if (earlier != nullptr && !now.empty() && ArgumentsOf(before->step(), *earlier) != now && rate == usual)
      return Say(
          fmt::format("Its optimizer had {}, and in the step before {}.", now, ArgumentsOf(before->step(), *earlier)));
    Say("Neither its gradient nor its learning rate had grown like that. So the optimizer's state did it, or a write "
        "that no op shows.");
  }

  // A counter of steps in its optimizer's state has gone back.
  bool HasLostItsState(const StepView::Parameter& parameter, const StepView& view) const {
    if (view.has_new_optimizer()) return true;
    return std::ranges::any_of(view.step().layout->OwnedBy(parameter.node().name), [&](const Entry* state) {
      const Summary* now = state->node->Is(TensorRole::kOptimizerState) ? view.SummaryOf(*state) : nullptr;
      const std::optional<Tensor> then =
          now != nullptr && now->count == 1 ? SameTensorIn(*scene_.last_calm_step(), view.At(*state)) : std::nullopt;
      return then && then->summary() != nullptr && now->max == 1 && then->summary()->max > 1;
    });
  }

  std::string DescribeRate(const StepView& view, const Node& parameter) const {
    const std::optional<double> rate = RateOf(view.step(), parameter),
                                usual = RateOf(*scene_.first_calm_step(), parameter);
    if (!rate) return "";
    return usual && *rate > 1.05 * *usual
               ? fmt::format("The learning rate (lr) was rising, from {:.4g} in step {} to {:.4g}.", *usual,
                             scene_.first_calm_step()->number, *rate)
               : fmt::format("The learning rate (lr) was {:.4g}.", *rate);
  }

  void BlameOp(const SpikeScene::Moved& op, bool is_sudden) {
    LinkOp(op);
    const StepView& view = *op.view;
    const StepView* before = scene_.Before(view);
    for (const auto& [input, slot] :
         before != nullptr ? view.InputsOf(op.tensor.entry()) : std::span<const StepView::Input>()) {
      // A step has each held tensor as it ended, so this op read that of the step before.
      const auto held = IsHeld(input->node->kind) && slot < input->node->outputs
                            ? SameTensorIn(before->step(), view.At(*input, slot))
                            : std::nullopt;
      const std::optional<Baseline::Move> move = held ? scene_.baseline().OfSize(*held) : std::nullopt;
      if (!move || !move->is_unusual) continue;
      LinkSize(*held, *move);
      Say(fmt::format("By then the root mean square of {} was {}, with no single update to blame.", held->name(),
                      Against(*move)));
      return Say(DescribeRate(*before, held->node()));
    }
    if (!is_sudden) {
      Say("The loss climbed over many ordinary updates, and no single one is to blame.");
      const auto own = std::ranges::find_if(view.parameters(), [&](const auto& one) {
        return one.entry != nullptr && IsWithin(one.node().scope, op.tensor.node().scope);
      });
      return Say(DescribeRate(view, own != view.parameters().end() ? own->node() : op.tensor.node()));
    }
    Say("No update before it was unusual, and nothing that it reads had moved like it.");
    Say(DescribeOperands(op.tensor, view, before != nullptr ? &before->step() : nullptr, result_));
    if (!view.has_ops()) Say("A weight may have been changed for this step alone.");
  }

  // The loss built up, or had the same batch as before, while all stayed near its usual size.
  void BlameTraining() {
    const StepView& view = scene_.rise();
    std::optional<std::pair<const StepView::Parameter*, Baseline::Move>> largest;
    for (const StepView::Parameter& parameter : view.parameters()) {
      const auto move =
          parameter.gradient != nullptr ? scene_.baseline().OfSize(view.At(*parameter.gradient)) : std::nullopt;
      if (move && (!largest || move->factor() > largest->second.factor())) largest = {&parameter, *move};
    }
    if (!largest) return BlameBatch(std::nullopt);
    const auto& [parameter, move] = *largest;
    LinkSize(view.At(*parameter->gradient), move);
    Say(
        fmt::format("No layer's output and no update left its usual range. The gradient of {} grew most: in step {} "
                    "its root mean square was {}.",
                    parameter->node().name, view.step().number, Against(move)));
    Say(DescribeRate(view, parameter->node()));
    if (!HasSameBatch()) Say("Either that rate is too high, or the data has changed.");
  }

  SpikeScene scene_;
  Explanation result_;
};

}  // namespace

Explanation WalkSpike(Trace& trace, int64_t first, int64_t last) { return SpikeWalk(trace, first, last).Run(); }

}  // namespace steptape
