#include "judge/lineage.h"

#include <algorithm>

#include "core/magnitude.h"
#include "core/numbers.h"
#include "judge/op_kinds.h"

namespace steptape {
namespace {

using Grade = Birth::Grade;

// Whether the trace has an edge for everything that the entry was computed from.
bool HasAllEdges(const Node& node) { return IsPrimitive(node) || node.Has(Effect::kCompiled); }

// Whether the op is the first to reduce a mask's Inf to one number.
bool SumsUpMask(const Entry& entry, const Summary& summary, const Birth& mask) {
  return summary.count == 1 && mask.summary.count > 1 && IsPrimitive(*entry.node) && !OnlyPassesOn(*entry.node);
}

}  // namespace

Lineage::Lineage(const JudgedStep& step, const NonFiniteHistory& history)
    : step_(step), history_(history), birth_of_row_(step.layout().rows()), from_model_(step.layout().rows()) {
  for (const Entry& entry : step.cut_short ? step.layout().ops() : std::span<const Entry>()) {
    if (entry.node->Has(Effect::kModule)) last_module_position_ = entry.position;
  }
  any_ruined_by_update_ =
      std::ranges::any_of(step.layout().held(), [&](const Entry& held) { return WasRuinedByUpdate(held); });
  for (const Entry& entry : step.layout().ops()) Visit(entry);
  for (const Entry* term : step.graph.differentiated()) {
    const Entry* loss = &WholeLoss(step.graph, *term);
    const Summary* summary = step.SummaryOf(*loss);
    if (summary == nullptr || summary->count != 1 || summary->all_finite()) continue;
    Birth& birth = *birth_of_row_[loss->first_row];
    // A scaler's product may overflow, and is judged with the gradients that follow from it.
    if (summary->nan > 0 || birth.entry != loss || !loss->node->Has(Effect::kMultiply)) NoteHarm(birth);
  }
}

const Birth* Lineage::Culprit(const std::function<bool(const Birth&)>& excused) const {
  const auto counts = [&](const Birth& birth) { return !excused || !excused(birth); };
  const auto harmful =
      std::ranges::find_if(births_, [&](const Birth& birth) { return birth.harmful && counts(birth); });
  if (harmful != births_.end()) return &*harmful;
  const bool trained_well = step_.graph.has_gradients() && std::ranges::none_of(births_, &Birth::harmful);
  const Birth* first = nullptr;
  for (const Birth& birth : births_) {
    // A check of arguments, as a distribution has, raises before the model can return its NaN.
    if (WasCaught(birth) && counts(birth)) return &birth;
    if (!birth.is_loose() || !counts(birth)) continue;
    // The step may have been cut short just before the op that discards it.
    if (step_.cut_short && (birth.familiar || birth.grade == Grade::kTolerable)) continue;
    // Code that was not recorded follows a module, and a logged metric has no readers. Finite gradients vouch for both.
    const Node& node = *birth.entry->node;
    if (trained_well && (node.kind == Kind::kLogged || (OnlyNegativeInf(birth.summary) && !IsPrimitive(node))))
      continue;
    if (IsInMetric(birth, trained_well)) continue;
    if (first == nullptr || (first->familiar && !birth.familiar)) first = &birth;
  }
  return first;
}

bool Lineage::WasCaught(const Birth& birth) const {
  return step_.cut_short && birth.grade != Grade::kLiteral && birth.entry != nullptr && birth.summary.nan > 0 &&
         birth.in_module && birth.fails_test && !birth.familiar;
}

// A metric has 0/0 for a class without samples, which the script may leave out in code that is not recorded.
bool Lineage::IsInMetric(const Birth& birth, bool trained_well) const {
  const Node& node = *birth.entry->node;
  if (!IsPrimitive(node) || !node.scope.empty() || !IsForward(node) || birth.fills_batch) return false;
  const auto is_empty = [](const Node&, const TensorRow& row) { return row.summary.count == 0; };
  if (TakesARatio(node) && (!birth.meets_model || AnyInput(*birth.entry, is_empty))) return true;
  if (birth.in_number || birth.tested) return false;  // It may be a loss that the script then skips.
  return (TakesARatio(node) || birth.summary.nan == 0) && (trained_well || birth.looked_at);
}

void Lineage::Visit(const Entry& entry) {
  const bool flagged = std::ranges::binary_search(step_.overflowed, entry.position);
  if (flagged) {
    const Summary* summary = step_.SummaryOf(entry);
    Birth& birth = births_.emplace_back(
        Birth{step_.PlaceOf(entry), summary != nullptr ? *summary : Summary(), Grade::kBad, &entry});
    birth.reported_by_device = birth.harmful = true;
  }
  Birth* parent = flagged ? &births_.back() : WorstInput(entry);
  bool any_output = false, any_float = false, all_finite = true;
  const bool from_model = ComesFromModel(entry);
  for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
    const bool is_float = IsFloating(NumberType(step_.RowOf(entry, slot).dtype));
    from_model_[entry.first_row + slot] = from_model && (is_float || step_.RowOf(entry, slot).skipped());
    const Summary* summary = step_.SummaryOf(entry, slot);
    if (summary == nullptr) continue;
    any_output = true;
    any_float |= is_float;
    if (summary->all_finite()) continue;
    all_finite = false;
    birth_of_row_[entry.first_row + slot] = Explain(entry, slot, *summary, parent);
  }
  if (parent == nullptr || !(all_finite || entry.node->Has(Effect::kIgnoresNan))) return;
  for (const StepGraph::Input& input : step_.graph.InputsOf(entry)) {
    Birth* birth = BirthOf(input, entry);
    if (birth == nullptr) continue;
    // An op such as isnan or argmax looks at a NaN, and leaves it where it is. An Inf is often meant for such an op.
    birth->looked_at |= any_output;
    birth->fails_test |=
        entry.node->Has(Effect::kTestsForNan) && !birth->discarded && entry.position > last_module_position_;
    birth->tested |= entry.node->Has(Effect::kTestsForNan);
    birth->discarded |=
        any_float || (any_output && birth->summary.nan == 0 && !birth->in_number && !birth->fills_batch);
  }
}

bool Lineage::ComesFromModel(const Entry& entry) const {
  if (entry.node->kind == Kind::kInput) return false;
  if (!IsPrimitive(*entry.node) || !entry.node->scope.empty() || entry.node->Has(Effect::kLoss)) return true;
  return std::ranges::any_of(step_.graph.InputsOf(entry), [&](const StepGraph::Input& input) {
    return IsHeld(input.entry->node->kind) ||
           (input.slot < input.entry->node->outputs && from_model_[input.entry->first_row + input.slot]);
  });
}

Birth* Lineage::Explain(const Entry& entry, uint32_t slot, const Summary& summary, Birth* parent) {
  Birth* birth = parent;
  if (parent == nullptr || !Inherits(entry, summary, *parent)) {
    birth = &births_.emplace_back(Birth{step_.PlaceOf(entry, slot), summary, GradeOf(entry, summary), &entry, slot});
    // The maximum of a mask is no fault in itself. It is where to look if the loss turns out to be that number.
    if (parent != nullptr && summary.nan == 0 && SumsUpMask(entry, summary, *parent) && !entry.node->Has(Effect::kLoss))
      birth->grade = step_.graph.IsResult(entry) ? Grade::kBad : Grade::kLiteral;
    birth->familiar = history_.harmless.contains(birth->place.tensor);
  } else {
    birth->computed |= !OnlyPassesOn(*entry.node);
  }
  birth->in_module |= entry.node->Has(Effect::kModule);
  birth->in_number |= summary.count == 1;
  birth->fills_batch |=
      IsSidePass(*entry.graph) && summary.count > 1 && summary.finite() == 0 && step_.RowOf(entry, slot).rank > 1;
  birth->meets_model |= from_model_[entry.first_row + slot];
  // A model may return -Inf for the classes that it rules out, and a literal NaN for what it has no answer to.
  const bool spoils_output = step_.graph.IsModelOutput(entry) && !OnlyNegativeInf(summary) &&
                             (birth->grade != Grade::kLiteral || birth->computed);
  const bool spoils_weight = entry.node->Is(TensorRole::kLaterWrite) && !OnlyNegativeInf(summary);
  if (step_.graph.IsResult(entry) || spoils_output || spoils_weight) NoteHarm(*birth);
  return birth;
}

bool Lineage::Inherits(const Entry& entry, const Summary& summary, const Birth& parent) const {
  if (parent.grade != Grade::kLiteral) return true;
  // A mask is meant to be added and compared. The op that makes a NaN or a gradient of it is at fault.
  if (parent.summary.nan == 0)
    return summary.nan == 0 && !step_.graph.IsResult(entry) && !SumsUpMask(entry, summary, parent);
  if (!entry.node->Has(Effect::kLimitedDomain)) return true;
  // The op may add NaNs of its own to the literal ones.
  uint64_t in_inputs = 0;
  for (const StepGraph::Input& input : step_.graph.InputsOf(entry)) {
    const Summary* read = step_.SummaryOf(*input.entry, input.slot);
    if (read == nullptr || (read->count != summary.count && read->nan > 0)) return true;
    in_inputs += read->nan;
  }
  return summary.nan <= in_inputs;
}

void Lineage::NoteHarm(Birth& birth) {
  if (std::exchange(birth.harmful, true) || birth.entry == nullptr || HasAllEdges(*birth.entry->node)) return;
  // Edges are missing between modules and before what is logged, so an earlier NaN or Inf may well have led here.
  const auto is_likely_source = [&](const Birth& earlier) {
    return &earlier == &birth || (earlier.is_loose() && !earlier.familiar);
  };
  std::ranges::find_if(births_, is_likely_source)->harmful = true;
}

Grade Lineage::GradeOf(const Entry& entry, const Summary& summary) const {
  const Node& node = *entry.node;
  if (step_.graph.IsResult(entry)) return Grade::kBad;
  if (node.kind == Kind::kLogged)
    return summary.nan == 0 || step_.update_skipped().value_or(false) ? Grade::kLiteral : Grade::kBad;
  // A number that an op reads from nowhere is mostly written in the code. A model's argument is data.
  // A fused kernel that fills in a mask also computes, so only its -Inf is taken to be meant.
  const bool fills = node.Has(Effect::kFill) && (!node.Has(Effect::kCompiled) || OnlyNegativeInf(summary));
  const bool constant = fills || (node.Is(TensorRole::kOperand) && summary.count == 1);
  if (constant || LooksLikeMask(summary)) return Grade::kLiteral;
  // A mask of a dtype's lowest number becomes -Inf when it is cast or added to.
  const auto has_lowest_number = [](const Node&, const TensorRow& row) {
    return row.summary.min < 0 && row.summary.min == -LimitOf(row.dtype);
  };
  if (OnlyNegativeInf(summary) && AnyInput(entry, has_lowest_number)) return Grade::kLiteral;
  // nanmean is a nansum and a division, which gives NaN if there was no number to average.
  if (node.Has(Effect::kDivide) &&
      AnyInput(entry, [](const Node& input, const TensorRow&) { return input.Has(Effect::kIgnoresNan); }))
    return Grade::kLiteral;
  // Torch's own derivatives divide by zero and mask the result, and a batch may mark what is missing with NaN.
  const bool often_discarded = OnlyNegativeInf(summary) || !IsForward(node) || node.kind == Kind::kInput;
  return often_discarded ? Grade::kTolerable : Grade::kBad;
}

bool Lineage::AnyInput(const Entry& entry, const std::function<bool(const Node&, const TensorRow&)>& has) const {
  return std::ranges::any_of(step_.graph.InputsOf(entry), [&](const StepGraph::Input& input) {
    return step_.SummaryOf(*input.entry, input.slot) != nullptr &&
           has(*input.entry->node, step_.RowOf(*input.entry, input.slot));
  });
}

Birth* Lineage::WorstInput(const Entry& entry) {
  const auto suspicion = [](const Birth& birth) {
    return std::tuple(birth.grade != Grade::kLiteral, birth.grade == Grade::kLiteral && birth.summary.nan > 0,
                      !birth.familiar, birth.grade);
  };
  Birth* worst = nullptr;
  if (births_.empty() && history_.held.empty() && !any_ruined_by_update_) return worst;
  for (const StepGraph::Input& input : step_.graph.InputsOf(entry)) {
    Birth* birth = BirthOf(input, entry);
    if (birth != nullptr && (worst == nullptr || suspicion(*birth) > suspicion(*worst))) worst = birth;
  }
  return worst;
}

bool Lineage::WasRuinedByUpdate(const Entry& held) const {
  const Summary* summary =
      held.node->kind == Kind::kParameter || held.node->Is(TensorRole::kMasterWeight) ? step_.SummaryOf(held) : nullptr;
  return summary != nullptr && !summary->all_finite() && !history_.held.contains(held.node->name);
}

Birth* Lineage::BirthOf(const StepGraph::Input& input, const Entry& reader) {
  if (input.slot >= input.entry->node->outputs) return nullptr;
  if (any_ruined_by_update_ && WasRuinedByUpdate(*input.entry) && step_.graph.ReadsUpdated(reader, *input.entry)) {
    Birth*& updated = births_of_updates_[input.entry];
    if (updated == nullptr)
      updated =
          &births_.emplace_back(Birth{step_.PlaceOfWriter(*input.entry), *step_.SummaryOf(*input.entry), Grade::kBad});
    updated->updated = input.entry;
    return updated;
  }
  Birth*& birth = birth_of_row_[input.entry->first_row + input.slot];
  if (birth != nullptr || !IsHeld(input.entry->node->kind)) return birth;
  const auto before = history_.held.find(input.entry->node->name);  // An op reads the value that the step began with.
  return birth = before == history_.held.end() ? nullptr : &births_.emplace_back(before->second);
}

}  // namespace steptape
