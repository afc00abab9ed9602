#include "replayer/analysis/findings/lineage.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "core/text.h"
#include "replayer/analysis/magnitude.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

using Grade = Birth::Grade;

// These do no arithmetic, so an Inf in their result is a constant that the code asked for.
bool OnlyFills(std::string_view type) {
  constexpr std::array<std::string_view, 14> kFillers = {
      "constant_pad_nd", "fill",     "full",    "full_like",     "index_fill", "index_put", "_index_put_impl",
      "masked_fill",     "new_full", "scatter", "scalar_tensor", "threshold",  "where",     "fill_diagonal"};
  if (!type.starts_with("aten::")) return false;
  type.remove_prefix(std::string_view("aten::").size());
  if (type.ends_with('_')) type.remove_suffix(1);
  return std::ranges::count(kFillers, type) > 0;
}

// Nothing that is not finite belongs in these.
bool IsResult(const Node& node) {
  return node.kind == Kind::kGradient || (node.kind == Kind::kLogged && NamesALoss(node.name));
}

}  // namespace

Lineage::Lineage(const StepView& view, const StringMap<Birth>& held)
    : view_(view), held_(held), birth_of_row_(view.step().layout->rows()) {
  for (const Entry& entry : view.step().layout->ops()) Visit(entry);
}

const Birth* Lineage::Culprit() const {
  const auto proven = [](const Birth& birth) {
    return birth.harmful || (birth.grade == Grade::kBad && birth.entry != nullptr);
  };
  // Between modules lies code that was not recorded. If the gradients came out finite, it has dealt with the Inf.
  const bool ended_well = !view_.trained().empty() && std::ranges::none_of(births_, proven);
  const auto matters = [&](const Birth& birth) {
    if (birth.grade == Grade::kDeliberate) return false;
    if (proven(birth)) return true;
    const bool unseen_use = ended_well && OnlyNegativeInf(birth.summary) && !birth.place.op_type.starts_with("aten::");
    return birth.entry != nullptr && !birth.absorbed && !unseen_use;
  };
  const auto found = std::ranges::find_if(births_, matters);
  return found == births_.end() ? nullptr : &*found;
}

void Lineage::Visit(const Entry& entry) {
  const bool flagged = std::ranges::binary_search(view_.step().overflowed, entry.position);
  if (flagged) {
    const Summary* summary = view_.SummaryOf(entry);
    births_.push_back({view_.At(entry).place(), summary != nullptr ? *summary : Summary(), Grade::kBad, &entry, 0,
                       /*reported_by_device=*/true});
  }
  Birth* parent = flagged ? &births_.back() : WorstInput(entry);
  bool any_read = false, all_finite = true;
  for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
    const Summary* summary = view_.SummaryOf(entry, slot);
    any_read |= summary != nullptr;
    if (summary == nullptr || summary->all_finite()) continue;
    all_finite = false;
    birth_of_row_[entry.first_row + slot] = Explain(entry, slot, *summary, parent);
  }
  if (parent == nullptr || !any_read || !all_finite) return;
  for (const StepView::Input& input : view_.InputsOf(entry)) {
    if (Birth* birth = BirthOf(input)) birth->absorbed = true;
  }
}

Birth* Lineage::Explain(const Entry& entry, uint32_t slot, const Summary& summary, Birth* parent) {
  const Node& node = *entry.node;
  if (parent != nullptr && parent->grade != Grade::kDeliberate) {
    parent->harmful |= IsResult(node) || (IsForward(node) && !OnlyNegativeInf(summary));
    return parent;
  }
  if (parent != nullptr && summary.nan == 0 && !IsResult(node)) return parent;
  return &births_.emplace_back(Birth{view_.At(entry, slot).place(), summary, GradeOf(entry, summary), &entry, slot});
}

Grade Lineage::GradeOf(const Entry& entry, const Summary& summary) const {
  const Node& node = *entry.node;
  if (IsResult(node)) return Grade::kBad;
  if (node.kind == Kind::kLogged) return summary.nan == 0 || view_.update_skipped() ? Grade::kDeliberate : Grade::kBad;
  const bool constant =
      OnlyFills(node.type) || (node.kind == Kind::kInput && summary.finite() == 0 && summary.count == 1);
  if ((summary.nan == 0 && constant) || LooksLikeMask(summary)) return Grade::kDeliberate;
  if (OnlyNegativeInf(summary) && ReadsLowestNumber(entry)) return Grade::kDeliberate;
  // Torch's own derivatives divide by zero and mask the result, and a batch may mark what is missing with NaN.
  const bool often_discarded = OnlyNegativeInf(summary) || !IsForward(node) || node.kind == Kind::kInput;
  return often_discarded ? Grade::kTolerable : Grade::kBad;
}

// A mask of a dtype's lowest number becomes -Inf when it is cast or added to.
bool Lineage::ReadsLowestNumber(const Entry& entry) const {
  return std::ranges::any_of(view_.InputsOf(entry), [&](const StepView::Input& input) {
    const Summary* summary = view_.SummaryOf(*input.entry, input.slot);
    return summary != nullptr && summary->min < 0 &&
           summary->min == -LimitOf(view_.At(*input.entry, input.slot).row().dtype);
  });
}

Birth* Lineage::WorstInput(const Entry& entry) {
  Birth* worst = nullptr;
  if (births_.empty() && held_.empty()) return worst;
  for (const StepView::Input& input : view_.InputsOf(entry)) {
    Birth* birth = BirthOf(input);
    if (birth != nullptr && (worst == nullptr || birth->grade > worst->grade)) worst = birth;
  }
  return worst;
}

Birth* Lineage::BirthOf(const StepView::Input& input) {
  if (input.slot >= input.entry->node->outputs) return nullptr;
  Birth*& birth = birth_of_row_[input.entry->first_row + input.slot];
  if (birth != nullptr || !IsHeld(input.entry->node->kind)) return birth;
  const auto before = held_.find(input.entry->node->name);  // An op reads the value that the step began with.
  return birth = before == held_.end() ? nullptr : &births_.emplace_back(before->second);
}

std::string LeadUp(const Birth& birth, const StepView& view) {
  const DType dtype = view.At(*birth.entry, birth.slot).row().dtype;
  std::vector<std::string> links;
  double next_peak = LimitOf(dtype);
  for (const Entry* entry = birth.entry; entry != nullptr && links.size() < 4;) {
    std::optional<Tensor> largest;
    for (const StepView::Input& input : view.InputsOf(*entry)) {
      const Summary* summary = IsHeld(input.entry->node->kind) ? nullptr : view.SummaryOf(*input.entry, input.slot);
      if (summary != nullptr && AbsMax(*summary) > (largest ? AbsMax(*largest->summary()) : 0)) {
        largest = view.At(*input.entry, input.slot);
      }
    }
    const double peak = largest ? AbsMax(*largest->summary()) : 0;
    if (peak < std::sqrt(LimitOf(dtype)) / 4 || LimitOf(dtype) == 0) break;
    if (peak != next_peak) links.insert(links.begin(), fmt::format("{:.5g} in {}", peak, largest->name()));
    next_peak = peak;
    entry = largest->entry().position < entry->position ? &largest->entry() : nullptr;
  }
  if (links.empty()) return "";
  return fmt::format(" {} ends at {:.5g}, and the values before it reached {}.", Name(dtype), LimitOf(dtype),
                     Join(links, ", then "));
}

}  // namespace steptape
