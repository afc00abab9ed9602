#include "replayer/analysis/findings/non_finite.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <deque>

#include "core/text.h"

namespace steptape {
namespace {

using Birth = NonFiniteFinder::Birth;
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

bool OnlyNegativeInf(const Summary& summary) { return summary.nan == 0 && summary.positive_inf == 0; }
bool LooksLikeMask(const Summary& s) { return OnlyNegativeInf(s) && s.zero == s.finite() && s.zero > 0; }

bool IsForward(const Node& node) { return node.phase == Phase::kForward || node.phase == Phase::kRecompute; }

// Nothing that is not finite belongs in these.
bool IsResult(const Node& node) {
  return node.kind == Kind::kGradient ||
         (node.kind == Kind::kLogged && Lowercase(node.name).find("loss") != std::string::npos);
}

// Traces each NaN and Inf of one step to its birth.
class Lineage {
 public:
  Lineage(const StepView& view, const StringMap<Birth>& held)
      : view_(view), held_(held), birth_of_row_(view.step().layout->rows()) {
    for (const Entry& entry : view.step().layout->ops()) Visit(entry);
  }

  const std::deque<Birth>& births() const { return births_; }

  // The first that matters, or null.
  const Birth* Culprit() const {
    const auto proven = [](const Birth& birth) {
      return birth.harmful || (birth.grade == Grade::kBad && birth.entry != nullptr);
    };
    // Between modules lies code that was not recorded. If the gradients came out finite, it has dealt with the Inf.
    const bool ended_well = !view_.trained().empty() && std::ranges::none_of(births_, proven);
    const auto matters = [&](const Birth& birth) {
      if (birth.grade == Grade::kDeliberate) return false;
      if (proven(birth)) return true;
      const bool unseen_use =
          ended_well && OnlyNegativeInf(birth.summary) && !birth.place.op_type.starts_with("aten::");
      return birth.entry != nullptr && !birth.absorbed && !unseen_use;
    };
    const auto found = std::ranges::find_if(births_, matters);
    return found == births_.end() ? nullptr : &*found;
  }

 private:
  void Visit(const Entry& entry) {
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

  Birth* Explain(const Entry& entry, uint32_t slot, const Summary& summary, Birth* parent) {
    const Node& node = *entry.node;
    if (parent != nullptr && parent->grade != Grade::kDeliberate) {
      parent->harmful |= IsResult(node) || (IsForward(node) && !OnlyNegativeInf(summary));
      return parent;
    }
    if (parent != nullptr && summary.nan == 0 && !IsResult(node)) return parent;
    return &births_.emplace_back(Birth{view_.At(entry, slot).place(), summary, GradeOf(entry, summary), &entry, slot});
  }

  Grade GradeOf(const Entry& entry, const Summary& summary) const {
    const Node& node = *entry.node;
    if (IsResult(node)) return Grade::kBad;
    if (node.kind == Kind::kLogged)
      return summary.nan == 0 || view_.update_skipped() ? Grade::kDeliberate : Grade::kBad;
    const bool constant =
        OnlyFills(node.type) || (node.kind == Kind::kInput && summary.finite() == 0 && summary.count == 1);
    if ((summary.nan == 0 && constant) || LooksLikeMask(summary)) return Grade::kDeliberate;
    if (OnlyNegativeInf(summary) && ReadsLowestNumber(entry)) return Grade::kDeliberate;
    // Torch's own derivatives divide by zero and mask the result, and a batch may mark what is missing with NaN.
    const bool often_discarded = OnlyNegativeInf(summary) || !IsForward(node) || node.kind == Kind::kInput;
    return often_discarded ? Grade::kTolerable : Grade::kBad;
  }

  // A mask of a dtype's lowest number becomes -Inf when it is cast or added to.
  bool ReadsLowestNumber(const Entry& entry) const {
    return std::ranges::any_of(view_.InputsOf(entry), [&](const StepView::Input& input) {
      const Summary* summary = view_.SummaryOf(*input.entry, input.slot);
      return summary != nullptr && summary->min < 0 &&
             summary->min == -LimitOf(view_.At(*input.entry, input.slot).row().dtype);
    });
  }

  Birth* WorstInput(const Entry& entry) {
    Birth* worst = nullptr;
    if (births_.empty() && held_.empty()) return worst;
    for (const StepView::Input& input : view_.InputsOf(entry)) {
      Birth* birth = BirthOf(input);
      if (birth != nullptr && (worst == nullptr || birth->grade > worst->grade)) worst = birth;
    }
    return worst;
  }

  Birth* BirthOf(const StepView::Input& input) {
    if (input.slot >= input.entry->node->outputs) return nullptr;
    Birth*& birth = birth_of_row_[input.entry->first_row + input.slot];
    if (birth != nullptr || !IsHeld(input.entry->node->kind)) return birth;
    const auto before = held_.find(input.entry->node->name);  // An op reads the value that the step began with.
    return birth = before == held_.end() ? nullptr : &births_.emplace_back(before->second);
  }

  const StepView& view_;
  const StringMap<Birth>& held_;
  std::deque<Birth> births_;
  std::vector<Birth*> birth_of_row_;
};

// A scaler raises its scale until the gradients overflow, and then skips that update.
bool IsRoutine(const Birth& birth, const StepView& view) {
  if (!view.update_skipped() || birth.entry == nullptr) return false;
  const Node& node = *birth.entry->node;
  const bool scaled_loss = node.type == "aten::mul" && node.scope.empty() && birth.summary.count == 1;
  return !IsForward(node) || (scaled_loss && birth.summary.nan == 0);
}

// The largest inputs that led up to an overflow, first to last, as far back as they were large.
std::string LeadUp(const Birth& birth, const StepView& view) {
  const DType dtype = view.At(*birth.entry, birth.slot).row().dtype;
  std::vector<std::string> links;
  double next_peak = LimitOf(dtype);
  for (const Entry* entry = birth.entry; entry != nullptr && links.size() < 4;) {
    std::optional<Tensor> largest;
    for (const StepView::Input& input : view.InputsOf(*entry)) {
      const Summary* summary = IsHeld(input.entry->node->kind) ? nullptr : view.SummaryOf(*input.entry, input.slot);
      if (summary != nullptr && Peak(*summary) > (largest ? Peak(*largest->summary()) : 0)) {
        largest = view.At(*input.entry, input.slot);
      }
    }
    const double peak = largest ? Peak(*largest->summary()) : 0;
    if (peak < std::sqrt(LimitOf(dtype)) / 4 || LimitOf(dtype) == 0) break;
    if (peak != next_peak) links.insert(links.begin(), fmt::format("{:.5g} in {}", peak, largest->name()));
    next_peak = peak;
    entry = largest->entry().position < entry->position ? &largest->entry() : nullptr;
  }
  if (links.empty()) return "";
  return fmt::format(" {} ends at {:.5g}, and the values before it reached {}.", Name(dtype), LimitOf(dtype),
                     Join(links, ", then "));
}

std::string Describe(const Birth& birth, const StepView& view) {
  if (birth.reported_by_device) return "The device reported an overflow.";
  const Summary& s = birth.summary;
  std::string counts = fmt::format("It holds {} among {}.", DescribeNonFinite(s), Counted(s.count, "number"));
  if (birth.place.step == kInitialStep) return counts + " It was like that before the first step.";
  if (birth.entry == nullptr) return counts;
  if (birth.entry->node->kind == Kind::kInput) return counts + " No recorded op wrote it.";
  if (birth.entry->node->kind == Kind::kParameter)
    return counts + " The gradients were finite, so the update made it, or code that ran before the next step.";
  return counts + (s.nan == 0 ? LeadUp(birth, view) : "");
}

}  // namespace

void NonFiniteFinder::Add(const StepView& view, int64_t when) {
  routine_overflow_.reset();
  if (view.step().number == kInitialStep) {
    held_.clear();
    ruined_ = false;
  }
  bool explained = ruined_;
  if (!ruined_) {
    const Lineage lineage(view, held_);
    const Birth* culprit = lineage.Culprit();
    if (culprit == nullptr) {
      for (const Entry& entry : view.step().layout->entries()) {
        const Summary* summary = lineage.births().empty() ? nullptr : view.SummaryOf(entry);
        if (summary != nullptr && summary->inf() > 0) masks_.try_emplace(entry.node->name);
      }
    } else if (IsRoutine(*culprit, view)) {
      routine_overflow_ = culprit->place;
    } else {
      if (!culprit->explained) Report(*culprit, view, when);
      explained = true;
    }
  }
  for (const Event& report : view.step().unmatched_overflows) {
    if (explained || view.update_skipped()) break;
    Birth birth = {.place = PlaceIn(view.step(), UnrecordedOpName(report)), .summary = {}, .grade = Grade::kBad};
    birth.reported_by_device = explained = true;
    Report(birth, view, when);
  }
  const bool was_ruined = ruined_;
  if (const std::optional<Birth> birth = FollowHeldTensors(view, explained); birth && !explained) {
    Report(*birth, view, when);
  }
  if (ruined_ && !was_ruined && !found_.empty()) found_[last_found_].ruined_parameters = true;
  last_step_ = view.step().number;
}

std::optional<Birth> NonFiniteFinder::FollowHeldTensors(const StepView& view, bool explained) {
  const bool initial = view.step().number == kInitialStep;
  std::optional<Birth> first;
  for (const Entry& entry : view.step().layout->held()) {
    const Summary* summary = view.SummaryOf(entry);
    if (summary == nullptr || entry.node->kind == Kind::kBefore) continue;
    if (summary->all_finite()) {
      if (!held_.empty()) held_.erase(entry.node->name);
      continue;
    }
    const auto known = held_.find(entry.node->name);
    if (known != held_.end() && (known->second.summary.nan > 0 || summary->nan == 0)) continue;
    // A buffer may be a mask, a running minimum that starts at Inf, or room that is written before it is read.
    const bool trained = entry.node->kind == Kind::kParameter || entry.node->phase == Phase::kOptimizer;
    const bool overflowed = last_step_.has_value() && summary->positive_inf > 0 && summary->count > 1;
    const bool bad = trained ? !(initial && OnlyNegativeInf(*summary)) : !initial && (summary->nan > 0 || overflowed);
    const Grade harmless = summary->nan == 0 && LooksLikeMask(*summary) ? Grade::kDeliberate : Grade::kTolerable;
    Birth birth = {view.At(entry).place(), *summary, bad ? Grade::kBad : harmless};
    birth.explained = bad || (explained && !initial);
    birth.harmful = bad && trained;
    held_.insert_or_assign(entry.node->name, birth);
    birth.entry = &entry;
    if (bad && !first) first = birth;
  }
  ruined_ = std::ranges::any_of(held_, [](const auto& held) { return held.second.harmful; });
  return first;
}

void NonFiniteFinder::Report(const Birth& birth, const StepView& view, int64_t when) {
  const Symptom symptom = birth.reported_by_device ? Symptom::kOverflow
                          : birth.summary.nan > 0  ? Symptom::kNan
                                                   : Symptom::kInf;
  const auto [entry, added] = found_by_tensor_.try_emplace({symptom, birth.place.tensor}, found_.size());
  last_found_ = entry->second;
  if (!added) {
    ++found_[last_found_].repeats;
    found_[last_found_].last_step = when;
    return;
  }
  found_.push_back({{symptom, birth.place, Describe(birth, view), {}, when}});
  const Step& step = view.step();
  const bool reads_held =
      birth.entry != nullptr && std::ranges::any_of(view.InputsOf(*birth.entry), [&](const StepView::Input& input) {
        const Summary* summary = view.SummaryOf(*input.entry);
        return IsHeld(input.entry->node->kind) && summary != nullptr && !summary->all_finite();
      });
  if (reads_held && last_step_ != step.facts.previous) {
    found_.back().diagnosis.message +=
        " It reads weights that may have been bad already: the step before was not checked.";
  }
}

void NonFiniteFinder::Finish(std::vector<Diagnosis>& diagnoses) {
  for (auto& [diagnosis, repeats, last_step, ruined_parameters] : found_) {
    if (repeats > 0)
      diagnosis.message += fmt::format(" It recurs in {}, last in step {}.", Counted(repeats, "step"), last_step);
    if (ruined_parameters)
      diagnosis.message += " The model was not finite afterwards, so what follows from that is left out.";
    diagnoses.push_back(std::move(diagnosis));
  }
}

}  // namespace steptape
