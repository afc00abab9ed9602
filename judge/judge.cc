#include "judge/judge.h"

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "judge/op_kinds.h"

namespace steptape {
namespace {

// Names that never come again would pile up.
constexpr size_t kMaxHarmlessNames = 1 << 14;

// Whether the op's NaN or Inf may have come from the size of the scaled gradients. Otherwise it is a singularity, such
// as the slope of sqrt at zero, and no scale cures it.
bool MayBeDueToScale(const Birth& birth, const JudgedStep& step) {
  const Entry& entry = *birth.entry;
  const std::span<const StepGraph::Input> inputs = step.graph.InputsOf(entry);
  if (birth.reported_by_device || !IsPrimitive(*entry.node) || inputs.empty()) return true;
  const Summary* divisor =
      entry.node->Has(Effect::kDivide) ? step.SummaryOf(*inputs.back().entry, inputs.back().slot) : nullptr;
  const bool has_divisor = divisor != nullptr && (inputs.size() > 1 || entry.node->Has(Effect::kReciprocal));
  if (has_divisor && divisor->zero > 0) return false;
  const auto is_narrow = [](DType dtype) { return LimitOf(dtype) <= LimitOf(DType::kFloat16); };
  const DType dtype = step.RowOf(entry, birth.slot).dtype;
  return is_narrow(dtype) || std::ranges::any_of(inputs, [&](const StepGraph::Input& input) {
           const Summary* read = step.SummaryOf(*input.entry, input.slot);
           return read == nullptr || step.RowOf(*input.entry, input.slot).dtype == DType::kFloat16 ||
                  AbsMax(*read) > std::cbrt(LimitOf(dtype));
         });
}

// Whether it was born in what a scaler's factor goes into: the scaled loss, or the backward pass.
bool IsScaled(const Birth& birth) {
  if (birth.entry == nullptr) return false;
  const Node& node = *birth.entry->node;
  const bool scaled_loss = node.Has(Effect::kMultiply) && node.scope.empty() && birth.summary.count == 1;
  return !IsForward(node) || (scaled_loss && birth.summary.nan == 0);
}

// The entry that stands for what the next step begins with. If the update has ruined a tensor, that is the update's.
const Entry* AsItIsHandedOn(const Entry& held, const JudgedStep& step) {
  const Summary* updated = step.SummaryOf(held);
  const bool may_be_rewritten = held.node->kind == Kind::kParameter && step.graph.has_later_writes();
  return may_be_rewritten && updated != nullptr && updated->all_finite() ? &step.layout().EndOf(held) : &held;
}

}  // namespace

std::string_view ConditionOf(const Birth& finding) {
  return finding.reported_by_device ? "overflow" : finding.summary.nan > 0 ? "nan" : "inf";
}

NonFiniteJudge::Ruling NonFiniteJudge::Judge(const JudgedStep& step) {
  if (step.number == kInitialStep) {
    history_.held.clear();
    ruined_ = false;
  }
  Ruling ruling;
  const bool was_ruined = ruined_;
  std::optional<Birth> of_op = ruined_ ? std::nullopt : JudgeOps(step, ruling);
  const std::optional<Birth> of_held = FollowHeldTensors(step, was_ruined || of_op.has_value());
  if (of_held && !was_ruined) {
    // Gradients that came out finite show that a loose NaN of the forward or backward pass did not reach the weights.
    const bool apart = of_op && !of_op->harmful && IsTrained(*of_held->entry->node) && step.graph.has_gradients() &&
                       of_op->place.phase != Phase::kOptimizer;
    if (!of_op || apart || (of_op->familiar && !of_op->harmful)) of_op = of_held;
    of_op->harmful = true;
  }
  if (of_op && (!of_op->explained || of_op->entry != nullptr)) ruling.finding = std::move(of_op);
  ruling.ruins_model = ruined_ && !was_ruined;
  PassOver(step.graph.has_gradients() && !step.cut_short, step.update_skipped().has_value());
  return ruling;
}

void NonFiniteJudge::PassOver(bool has_gradients, bool has_scaler) {
  has_seen_a_step_ = true;
  if (has_gradients || has_scaler) uses_scaler_ = has_scaler;
}

std::optional<Birth> NonFiniteJudge::JudgeOps(const JudgedStep& step, Ruling& ruling) {
  const Lineage lineage(step, history_);
  const bool skipped = MayBeSkipped(step);
  ruling.had_births = !lineage.births().empty();
  const auto is_routine = [&](const Birth& birth) {
    return skipped && IsScaled(birth) && MayBeDueToScale(birth, step);
  };
  if (const Birth* first = skipped ? lineage.Culprit() : nullptr; first != nullptr && IsScaled(*first))
    ruling.scaler_overflow = first->place;
  std::optional<Birth> found;
  if (const Birth* culprit = lineage.Culprit(is_routine)) {
    found = *culprit;
    if (culprit->updated != nullptr) found->entry = culprit->updated;
    found->was_caught = lineage.WasCaught(*culprit);
  } else if (!step.unmatched_overflows.empty() && !skipped) {
    const Place place = {step.number,
                         step.segment.attempt,
                         step.segment.rank,
                         UnrecordedOpName(step.unmatched_overflows[0]),
                         0,
                         "",
                         "",
                         Phase::kForward,
                         ""};
    found = {.place = place, .summary = {}, .grade = Birth::Grade::kBad, .reported_by_device = true, .harmful = true};
  }
  RememberHarmless(lineage, step);
  return found;
}

// A step that is cut short may not have got as far as the scaler's decision.
bool NonFiniteJudge::MayBeSkipped(const JudgedStep& step) const {
  if (const std::optional<bool> skipped = step.update_skipped()) return *skipped;
  return step.cut_short && uses_scaler_.value_or(std::ranges::count(step.rows, DType::kFloat16, &TensorRow::dtype) > 0);
}

void NonFiniteJudge::RememberHarmless(const Lineage& lineage, const JudgedStep& step) {
  if (step.cut_short) return;
  if (history_.harmless.size() > kMaxHarmlessNames) history_.harmless.clear();
  for (const Birth& birth : lineage.births()) {
    // A loose one is harmless only if the step shows that it did not reach the gradients.
    const bool vouched = !birth.is_loose() || (step.graph.has_gradients() && !birth.harmful);
    if (birth.harmful) {
      history_.harmless.erase(birth.place.tensor);
    } else if (vouched) {
      history_.harmless.try_emplace(birth.place.tensor);
    }
  }
}

std::optional<Birth> NonFiniteJudge::FollowHeldTensors(const JudgedStep& step, bool explained) {
  using Grade = Birth::Grade;
  const bool initial = step.number == kInitialStep;
  StringMap<Birth>& held = history_.held;
  std::optional<Birth> first;
  for (const Entry& at_update : step.layout().held()) {
    const Entry& entry = *AsItIsHandedOn(at_update, step);
    const Summary* summary = step.SummaryOf(entry);
    const std::string& name = at_update.node->name;
    if (summary == nullptr || at_update.node->kind == Kind::kBefore) continue;
    if (summary->all_finite()) {
      if (!held.empty()) held.erase(name);
      continue;
    }
    const auto known = held.find(name);
    if (known != held.end() && (known->second.summary.nan > 0 || summary->nan == 0)) continue;
    // A buffer may be a mask, a running minimum that starts at Inf, or room that is written before it is read.
    const bool trained = IsTrained(*at_update.node);
    const bool overflowed = has_seen_a_step_ && summary->positive_inf > 0 && summary->count > 1;
    const bool bad = trained ? !(initial && OnlyNegativeInf(*summary)) : !initial && (summary->nan > 0 || overflowed);
    const Grade harmless = LooksLikeMask(*summary) ? Grade::kLiteral : Grade::kTolerable;
    Birth birth = {step.PlaceOfWriter(entry), *summary, bad ? Grade::kBad : harmless};
    birth.explained = bad || (explained && !initial);
    birth.harmful = bad && trained;
    held.insert_or_assign(name, birth);
    birth.entry = &entry;
    if (bad && !first) first = birth;
  }
  ruined_ = std::ranges::any_of(held, [](const auto& tensor) { return tensor.second.harmful; });
  return first;
}

}  // namespace steptape
