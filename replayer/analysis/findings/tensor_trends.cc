#include "replayer/analysis/findings/tensor_trends.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/magnitude.h"
#include "core/text.h"

namespace steptape {
namespace {

constexpr size_t kPersistence = 3;
constexpr size_t kPersistenceOfZeros = 20;  // An expert that gets no tokens, or the first steps of an adapter.
constexpr uint64_t kFewestUnits = 16;
constexpr double kDeadShare = 0.9995;
constexpr double kSaturatedSlope = 0.01;
constexpr double kVanishingRatio = 1e-6;
constexpr double kNoiseRatio = 1e-5;  // Some gradients are zero but for rounding, as that of a bias before a norm.

// In the wide dtypes the squares overflow long before the numbers do.
double WarningLevel(DType dtype) { return dtype == DType::kFloat16 ? LimitOf(dtype) / 8 : std::sqrt(LimitOf(dtype)); }

// 0 if there is none, or any is not finite.
double LargestGradient(const StepView& view) {
  double largest = 0;
  for (const StepView::Trained& trained : view.trained()) {
    const Summary* summary = view.SummaryOf(*trained.gradient);
    if (summary != nullptr && !summary->all_finite()) return 0;
    if (summary != nullptr && AbsMax(*summary) > largest) largest = AbsMax(*summary);
  }
  return largest;
}

// ZeRO pads its buffers with memory from `empty`, which may hold any number. This marks, by position, what a copy reads
// from outside the step, and what is only copied, scaled or sent from that. Real growth also shows where it is used.
std::vector<bool> MayHoldPadding(const StepView& view) {
  using enum Effect;
  const Layout& layout = *view.step().layout;
  std::vector<bool> padded(layout.all().size());
  for (const Entry& op : layout.ops()) {
    const auto inputs = view.InputsOf(op);
    const Effects effects = op.node->meaning.effects;
    if (!effects.HasAny({kCopy, kCollective}) && !(effects.HasAny({kMultiply, kDivide}) && inputs.size() == 1))
      continue;
    for (const auto& [input, slot] : inputs) {
      if (effects.Has(kCopy) && input->node->Is(TensorRole::kOperand)) padded[input->position] = true;
      if (padded[input->position]) padded[op.position] = true;
    }
  }
  return padded;
}

std::string AndOthers(size_t count, std::string_view noun) {
  return count <= 1 ? "" : fmt::format(" The same goes for {}.", Counted(count - 1, "other " + std::string(noun)));
}

}  // namespace

void Streaks::Finish(std::vector<Diagnosis>& diagnoses) {
  if (!first_) return;
  first_->message += std::cmp_equal(span_.last - span_.first + 1, longest_)
                         ? fmt::format(" That held for {} steps in a row.", longest_)
                         : fmt::format(" That held from step {} to {}, in all {} steps that were judged.", span_.first,
                                       span_.last, longest_);
  first_->message += AndOthers(counted_.size(), "tensor");
  diagnoses.push_back(*first_);
}

void GrowthFinder::Add(const StepView& view) {
  const Layout& layout = *view.step().layout;
  if (view.new_layout()) {
    by_row_.assign(layout.rows(), nullptr);
    padded_ = MayHoldPadding(view);
  }
  const bool scaled = view.loss_scale().has_value();  // A scaler keeps the gradients near the limit on purpose.
  for (const Entry& entry : layout.entries()) {
    const Node& node = *entry.node;
    if (node.kind == Kind::kLogged || node.kind == Kind::kBefore || padded_[entry.position]) continue;
    if (scaled && node.phase != Phase::kForward && !IsHeld(node.kind)) continue;
    for (uint32_t slot = 0; slot < node.outputs; ++slot) {
      const Tensor tensor = view.At(entry, slot);
      Growth*& growth = by_row_[entry.first_row + slot];
      if (growth == nullptr) growth = &by_name_[fmt::format("{}:{}:{}", node.name, slot, entry.call)];
      if (tensor.summary() != nullptr && LimitOf(tensor.row().dtype) > 0) Observe(tensor, *growth);
    }
  }
}

void GrowthFinder::Observe(const Tensor& tensor, Growth& growth) {
  const double peak = AbsMax(*tensor.summary());
  if (!(peak > growth.record * 1.05)) return;
  if (growth.record == 0) growth = {.first_step = tensor.step().number, .first = peak};
  growth.record = peak;
  const DType dtype = tensor.row().dtype;
  if (found_) {
    if (found_->place.call == tensor.entry().call && found_->place.tensor == tensor.name()) highest_ = peak;
    return;
  }
  // A mask that some batches have is one jump, and no growth.
  const bool masked = tensor.summary()->min <= -LimitOf(dtype) * 0.99;
  if (++growth.rises < 3 || masked || peak < WarningLevel(dtype) || peak < 2 * growth.first) return;
  highest_ = peak;
  found_ = {Symptom::kNearDTypeLimit,
            tensor.place(),
            fmt::format("Its largest value has grown from {:.5g} in step {} to {:.5g}, and {} ends at {:.5g}.",
                        growth.first, growth.first_step, peak, Name(dtype), LimitOf(dtype)),
            {{"abs_max_gt", WarningLevel(dtype), peak}}};
}

void GrowthFinder::Finish(std::vector<Diagnosis>& diagnoses) {
  if (!found_) return;
  if (highest_ > found_->measures.front().actual) found_->message += fmt::format(" It went on to {:.5g}.", highest_);
  diagnoses.push_back(*found_);
}

void StarvationFinder::Add(const StepView& view) {
  if (view.new_layout()) FindActivations(view);
  for (const auto& [entry, shape] : activations_) AddActivation(view.At(*entry), shape);
  if (!view.update_skipped()) AddGradients(view);
}

void StarvationFinder::FindActivations(const StepView& view) {
  activations_.clear();
  std::optional<size_t> hidden;
  for (const Entry& entry : view.step().layout->ops()) {
    const Node& node = *entry.node;
    if (node.kind != Kind::kOutput || node.phase != Phase::kForward || IsSidePass(*entry.graph)) continue;
    const auto inputs = view.InputsOf(entry);
    if (std::ranges::any_of(inputs, [](const auto& input) { return input.entry->node->kind == Kind::kParameter; })) {
      hidden = activations_.size();
    }
    if (node.outputs != 1 || entry.call > 0) continue;
    // A module's output repeats that of its op.
    if (!activations_.empty() && inputs.size() == 1 && inputs[0].entry == activations_.back().first) continue;
    if (node.Has(Effect::kRectifier)) activations_.emplace_back(&entry, Shape::kRectifier);
    if (node.Has(Effect::kTanh)) activations_.emplace_back(&entry, Shape::kTanh);
    if (node.Has(Effect::kSigmoid)) activations_.emplace_back(&entry, Shape::kSigmoid);
  }
  // What follows the last trained layer is a prediction or a hinge loss. Those saturate when all goes well.
  if (hidden) activations_.resize(*hidden);
}

void StarvationFinder::AddActivation(const Tensor& tensor, Shape shape) {
  const Summary* s = tensor.summary();
  if (s == nullptr || !s->all_finite() || s->count < kFewestUnits) return;
  const auto count = static_cast<double>(s->count);
  if (shape == Shape::kRectifier) {
    const double share = static_cast<double>(s->zero) / count;
    return dead_.Observe(tensor, share >= kDeadShare, kPersistence, [&] {
      return Diagnosis{Symptom::kDeadActivation,
                       tensor.place(),
                       fmt::format("{:.4g}% of its outputs are zero, and pass no gradient back.", 100 * share),
                       {{"zero_share_ge", kDeadShare, share}}};
    });
  }
  // The mean slope, over the steepest there is, follows from the first two moments.
  const double mean_square = s->l2() * s->l2() / count;
  if (std::isnan(mean_square) || (shape == Shape::kSigmoid && std::isnan(s->mean))) return;
  const double slope = std::max(0.0, shape == Shape::kTanh ? 1 - mean_square : 4 * (s->mean - mean_square));
  saturated_.Observe(tensor, slope < kSaturatedSlope, kPersistence, [&] {
    return Diagnosis{
        Symptom::kSaturatedActivation,
        tensor.place(),
        fmt::format("Its outputs lie at the ends of its range, where it passes {:.2g}% of a gradient back.",
                    100 * slope),
        {{"mean_slope_lt", kSaturatedSlope, slope}}};
  });
}

void StarvationFinder::AddGradients(const StepView& view) {
  const double largest = LargestGradient(view);
  if (largest == 0) return;
  for (const StepView::Trained& trained : view.trained()) {
    const Tensor gradient = view.At(*trained.gradient);
    const Summary* summary = view.SummaryOf(*trained.gradient);
    if (summary == nullptr || summary->count == 0) continue;
    if (std::ranges::count_if(gradient.shape(), [](int64_t size) { return size > 1; }) < 2)
      continue;  // See kNoiseRatio.
    const double ratio = AbsMax(*summary) / largest;
    vanishing_.Observe(gradient, ratio < kVanishingRatio, ratio == 0 ? kPersistenceOfZeros : kPersistence, [&] {
      return Diagnosis{Symptom::kVanishingGradients,
                       gradient.place(),
                       ratio == 0 ? "It is all zeros, while other gradients are not."
                                  : fmt::format("Its largest value is {:.2g} of the largest in any gradient.", ratio),
                       {{"ratio_lt", kVanishingRatio, ratio}}};
    });
  }
}

void StarvationFinder::Finish(std::vector<Diagnosis>& diagnoses) {
  dead_.Finish(diagnoses);
  saturated_.Finish(diagnoses);
  if (!dead_.found() && !saturated_.found()) return vanishing_.Finish(diagnoses);
  if (vanishing_.found()) diagnoses.back().message += " Vanishing gradients follow from it.";
}

void StuckFinder::Add(const StepView& view) {
  const double least = LargestGradient(view) * kNoiseRatio;
  for (const auto& [entry, gradient] : view.trained()) {
    if (entry == nullptr) continue;
    // A copy in a narrow dtype may stand still for long, while its master weight moves.
    const Entry* master = view.step().layout->LastOwned(entry->node->name, TensorRole::kMasterWeight);
    const Summary* value = view.SummaryOf(master != nullptr ? *master : *entry);
    if (value == nullptr || value->lacks(Summary::kChecksum) || value->count == 0) continue;
    const auto [known, added] = parameters_.try_emplace(entry->node->name);
    Parameter& parameter = known->second;
    if (added) parameter = {.first_push = {}, .order = entry->position, .fingerprint = value->fingerprint};
    const std::optional<Change>& change = view.At(*entry).row().change;
    parameter.moved |= value->fingerprint != parameter.fingerprint || (change && change->abs_max > 0);
    if (parameter.moved || least == 0 || view.update_skipped()) continue;
    // All calls count: where the trace does not say which its optimizer saw, that may be any.
    const auto counts = [&](const Entry* call) {
      const Summary* push = view.SummaryOf(*call);
      return push != nullptr && AbsMax(*push) > least;
    };
    if (!std::ranges::all_of(view.step().layout->Calls(gradient->node->name), counts)) continue;
    if (parameter.pushes++ == 0) parameter.first_push = view.At(*entry).place();
  }
}

void StuckFinder::Finish(std::vector<Diagnosis>& diagnoses) {
  std::vector<const Parameter*> stuck;
  for (const auto& [name, parameter] : parameters_) {
    if (!parameter.moved && parameter.pushes >= kPersistence) stuck.push_back(&parameter);
  }
  if (stuck.empty()) return;
  const Parameter& first = **std::ranges::min_element(
      stuck, {}, [](const Parameter* p) { return std::tie(p->first_push->step, p->order, p->first_push->tensor); });
  diagnoses.push_back({Symptom::kStuckParameter,
                       *first.first_push,
                       fmt::format("It had a gradient in {} steps and never changed. No optimizer has it, its learning "
                                   "rate is 0, or its updates are too small for its dtype.{}",
                                   first.pushes, AndOthers(stuck.size(), "parameter")),
                       {{"steps_ge", kPersistence, static_cast<double>(first.pushes)}}});
}

}  // namespace steptape
