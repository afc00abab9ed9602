#include "replayer/analysis/why/spike_scene.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "replayer/analysis/findings/history.h"

namespace steptape {
namespace {

constexpr ptrdiff_t kCalmSteps = 24;
constexpr ptrdiff_t kStepsBeforeRise = 3;  // A layer may move a little before the loss does.
constexpr ptrdiff_t kLongestRise = 64;

}  // namespace

std::vector<bool> UpToLastLayer(const StepView& view) {
  const std::span<const Entry> ops = view.step().layout->ops();
  std::vector<bool> marks(view.step().layout->all().size());
  bool has_layer_after = false;
  for (size_t i = ops.size(); i-- > 0;) {
    has_layer_after = ops[i].node->phase == Phase::kForward &&
                      (has_layer_after || (view.ReadsParameter(ops[i]) && !IsSidePass(*ops[i].graph)));
    marks[i] = has_layer_after;
  }
  return marks;
}

SpikeScene::SpikeScene(Trace& trace, int64_t first, int64_t last) {
  const std::vector<int64_t>& steps = trace.steps();
  const ptrdiff_t rise = std::ranges::lower_bound(steps, first) - steps.begin();
  const ptrdiff_t end = std::ranges::upper_bound(steps, last) - steps.begin();
  // A slow rise has a slow start.
  const ptrdiff_t lead = std::min(std::clamp((end - rise) / 2, kStepsBeforeRise, kLongestRise / 2), rise / 3);
  for (ptrdiff_t i = std::max<ptrdiff_t>(rise - lead - kCalmSteps, 0); i < end; ++i) {
    if (i == rise + kLongestRise) i = end - 1;  // Of a longer rise, the start and the last step are enough.
    const Result<std::shared_ptr<const Step>> step = trace.Load(steps[i]);
    if (!step.ok()) continue;
    if (i < rise - lead) {
      if (first_calm_ == nullptr) first_calm_ = *step;
      baseline_.Add(*(last_calm_ = *step));
      continue;
    }
    if (i <= rise) rise_ = views_.size();
    views_.emplace_back(std::make_unique<StepView>())->Show(*step);
    moved_.push_back(MovedIn(*views_.back()));
  }
  StudyLosses(trace, end - 1);
}

void SpikeScene::StudyLosses(Trace& trace, ptrdiff_t spike) {
  constexpr size_t kWindow = 7;
  std::vector<double> before, after;
  StepView view;
  const ptrdiff_t end = std::min(spike + 1 + ptrdiff_t{kWindow}, std::ssize(trace.steps()));
  for (ptrdiff_t i = std::max<ptrdiff_t>(spike - kCalmSteps, 0); i < end; ++i) {
    const Result<std::shared_ptr<const Step>> step = trace.Load(trace.steps()[i]);
    if (!step.ok() || i == spike) continue;
    view.Show(*step);
    const std::optional<StepView::Loss> loss = view.loss();
    if (loss && i > spike && !next_loss_) next_loss_ = {(*step)->number, loss->value};
    if (loss) (i < spike ? before : after).push_back(std::isfinite(loss->value) ? loss->value : HUGE_VAL);
  }
  if (before.size() < 2 * kWindow || after.empty()) return;
  const double latest = MedianOf(std::span(before).last(kWindow));
  double lowest = latest;
  for (size_t i = 0; i + kWindow <= before.size(); ++i)
    lowest = std::min(lowest, MedianOf(std::span(before).subspan(i, kWindow)));
  is_part_of_climb_ = lowest > 0 && latest > 1.25 * lowest && MedianOf(after) > std::max(1.5 * latest, 2.5 * lowest);
}

const StepView* SpikeScene::Before(const StepView& view) const {
  const auto own = std::ranges::find(views_, &view, &std::unique_ptr<StepView>::get);
  return own == views_.begin() ? nullptr : (own - 1)->get();
}

template <typename Wanted>
std::optional<SpikeScene::Changed> SpikeScene::FindChange(const Wanted& wanted) const {
  for (const std::unique_ptr<StepView>& view : std::span(views_).first(views_.size() - 1)) {
    std::optional<Changed> largest;
    double largest_share = 0;
    for (const StepView::Parameter& parameter : view->parameters()) {
      if (parameter.entry == nullptr || !wanted(parameter.node())) continue;
      const Tensor updated = view->At(*parameter.entry), written = view->At(*parameter.end);
      std::optional<Baseline::Move> move = baseline_.OfUpdate(updated);
      const std::optional<Baseline::Move> size = baseline_.OfSize(updated);
      bool is_write = false;
      if (parameter.end != parameter.entry && size && written.summary() != nullptr) {
        // A write that comes in every step, such as a clamp, has a history of its own.
        const Baseline::Move own = {size->now * written.summary()->l2() / updated.summary()->l2(), size->now,
                                    !written.Equals(updated)};
        const Baseline::Move write = baseline_.OfSize(written).value_or(own);
        is_write = write.is_unusual;
        if (is_write) move = write;
      }
      if (!move || !move->is_unusual) continue;
      const double share =
          is_write ? move->size() : move->factor() * std::min(1.0, move->now / updated.row().summary.abs_mean);
      if (!largest || share > largest_share) {
        largest = {{view.get(), is_write ? written : updated, *move}, &parameter, is_write};
        largest_share = share;
      }
    }
    if (largest) return largest;
  }
  return std::nullopt;
}

std::optional<SpikeScene::Changed> SpikeScene::FirstChange() const {
  return FindChange([](const Node&) { return true; });
}

std::optional<SpikeScene::Changed> SpikeScene::FirstChangeBehind(const Entry& op) const {
  return FindChange([&](const Node& parameter) {
    return parameter.scope == op.node->scope || std::ranges::count(op.node->inputs, parameter.name, &Edge::tensor) > 0;
  });
}

std::optional<SpikeScene::Moved> SpikeScene::MovedInput() const {
  constexpr double kLeastFactor = 2;
  std::optional<Moved> largest;
  for (const Entry& entry : rise().step().layout->ops()) {
    if (entry.node->kind != Kind::kInput || !IsInForwardPass(entry) || entry.node->outputs == 0) continue;
    const std::optional<Baseline::Move> move = baseline_.OfSize(rise().At(entry));
    if (move && move->is_unusual && move->size() > (largest ? largest->move.size() * kLeastFactor : kLeastFactor))
      largest = {&rise(), rise().At(entry), *move};
  }
  return largest;
}

std::vector<SpikeScene::Moved> SpikeScene::MovedIn(const StepView& view) const {
  std::vector<Moved> moved;
  const std::vector<bool> is_in_model = UpToLastLayer(view);
  for (const Entry& op : view.step().layout->ops()) {
    const Node& node = *op.node;
    if (node.kind != Kind::kOutput || !IsInForwardPass(op) || node.outputs == 0) continue;
    if (view.At(op).row().summary.count < 2 || !is_in_model[op.position]) continue;
    const std::optional<Baseline::Move> move = baseline_.OfSize(view.At(op));
    if (move && move->is_unusual) moved.push_back({&view, view.At(op), *move});
  }
  return moved;
}

std::optional<SpikeScene::Moved> SpikeScene::FirstMovedOp() const {
  std::set<std::string_view> lasting;
  for (const Moved& moved : moved_.back()) lasting.insert(moved.tensor.node().name);
  for (std::vector<Moved> moved : moved_) {
    std::erase_if(moved, [&](const Moved& one) { return !lasting.contains(one.tensor.node().name); });
    if (moved.empty()) continue;
    // What has moved far less than the rest does not explain it.
    const double least =
        std::cbrt(std::ranges::max(moved, {}, [](const Moved& one) { return one.move.size(); }).move.size());
    return *std::ranges::find_if(moved, [&](const Moved& one) { return one.move.size() >= least; });
  }
  return std::nullopt;
}

std::vector<MovedLayer> SpikeScene::MovedLayers() const {
  std::vector<MovedLayer> layers;
  std::set<std::string_view> listed;
  for (const std::vector<Moved>& moved : moved_) {
    for (const auto& [view, tensor, move] : moved) {
      const Node& node = tensor.node();
      // The last layer returns after its last op, so it is known by that op.

      if (!node.scope.empty() && (node.Has(Effect::kModule) || view->ReadsParameter(tensor.entry())) &&
          listed.insert(node.scope).second)
        layers.push_back({node.scope, view->step().number, move.factor()});
    }
  }
  return layers;
}

}  // namespace steptape
