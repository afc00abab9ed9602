#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "replayer/analysis/findings/table.h"

namespace steptape {
namespace {

// In the wide dtypes the squares overflow long before the numbers do.
double WarningLevel(DType dtype) { return dtype == DType::kFloat16 ? LimitOf(dtype) / 8 : std::sqrt(LimitOf(dtype)); }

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

// Values that grow, step by step, towards the end of their dtype.
class NearDTypeLimitFinder : public Finder {
 public:
  void Add(const StepView& view) override;
  // A roll-up has no dtypes, so this takes the step of each new record that would be too high for float16.
  void Skim(const RollUp& rollup, StepChoice& choice) override {
    for (const RollUpRow& row : rollup.rows) {
      const Extreme& peak = -row.min.value > row.max.value ? row.min : row.max;
      if (!(std::abs(peak.value) >= WarningLevel(DType::kFloat16)) || peak.step == kNoStep) continue;
      const auto known = by_name_.find(KeyOf(row.name, row.slot, 0));
      if (known == by_name_.end() || std::abs(peak.value) < known->second.warning_level) continue;
      if (std::abs(peak.value) > known->second.record * kLeastRise) choice.steps.push_back(peak.step);
    }
  }
  void Conclude(bool run_has_ended, Conclusions& found) const override;

 private:
  static constexpr double kLeastRise = 1.05;

  struct Growth {
    int64_t first_step = 0;
    double first = 0;
    double record = 0;
    double warning_level = HUGE_VAL;
    int rises = 0;
  };
  static std::string KeyOf(std::string_view name, uint32_t slot, uint32_t call) {
    return fmt::format("{}:{}:{}", name, slot, call);
  }
  void Observe(const Tensor& tensor, Growth& growth);

  StringMap<Growth> by_name_;
  std::vector<Growth*> by_row_;
  std::vector<bool> padded_;
  std::optional<Diagnosis> found_;
  double highest_ = 0;  // Of the tensor that was found.
};

void NearDTypeLimitFinder::Add(const StepView& view) {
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
      if (growth == nullptr) growth = &by_name_[KeyOf(node.name, slot, entry.call)];
      if (tensor.summary() != nullptr && LimitOf(tensor.row().dtype) > 0) Observe(tensor, *growth);
    }
  }
}

void NearDTypeLimitFinder::Observe(const Tensor& tensor, Growth& growth) {
  const double peak = AbsMax(*tensor.summary());
  if (!(peak > growth.record * kLeastRise)) return;
  if (growth.record == 0) growth = {.first_step = tensor.step().number, .first = peak};
  growth.record = peak;
  const DType dtype = tensor.row().dtype;
  growth.warning_level = WarningLevel(dtype);
  if (found_) {
    if (found_->place.call == tensor.entry().call && found_->place.tensor == tensor.name()) highest_ = peak;
    return;
  }
  // A mask that some batches have is one jump, and no growth.
  const bool masked = HoldsMask(*tensor.summary(), dtype);
  if (++growth.rises < 3 || masked || peak < WarningLevel(dtype) || peak < 2 * growth.first) return;
  highest_ = peak;
  found_ = {Symptom::kNearDTypeLimit,
            tensor.place(),
            fmt::format("Its largest value has grown from {:.5g} in step {} to {:.5g}, and {} ends at {:.5g}.",
                        growth.first, growth.first_step, peak, Name(dtype), LimitOf(dtype)),
            {{"abs_max_gt", WarningLevel(dtype), peak}}};
}

void NearDTypeLimitFinder::Conclude(bool /*run_has_ended*/, Conclusions& found) const {
  if (!found_) return;
  Diagnosis& growth = found.diagnoses.emplace_back(*found_);
  if (highest_ > growth.measures.front().actual) growth.message += fmt::format(" It went on to {:.5g}.", highest_);
}

}  // namespace

std::unique_ptr<Finder> MakeNearDTypeLimitFinder() { return std::make_unique<NearDTypeLimitFinder>(); }

}  // namespace steptape
