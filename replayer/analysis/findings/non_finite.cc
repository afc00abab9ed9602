#include "replayer/analysis/findings/non_finite.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/text.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

using Grade = Birth::Grade;

// A scaler raises its scale until the gradients overflow, and then skips that update.
bool IsRoutine(const Birth& birth, const StepView& view) {
  if (!view.update_skipped() || birth.entry == nullptr) return false;
  const Node& node = *birth.entry->node;
  const bool scaled_loss = node.type == "aten::mul" && node.scope.empty() && birth.summary.count == 1;
  return !IsForward(node) || (scaled_loss && birth.summary.nan == 0);
}

std::string Describe(const Birth& birth, const StepView& view) {
  if (birth.reported_by_device) return "The device reported an overflow.";
  const Summary& s = birth.summary;
  std::string counts = fmt::format("It holds {} among {}.", DescribeNonFinite(s), Counted(s.count, "number"));
  if (birth.place.step == kInitialStep) return counts + " It was like that before the first step.";
  if (birth.entry == nullptr) return counts;
  if (birth.entry->node->kind == Kind::kInput) return counts + " No recorded op wrote it.";
  if (birth.entry->node->kind == Kind::kParameter && view.trained().empty())
    return counts + " Its step has no gradients, so the cause may lie in what was not recorded.";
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
    const bool trained = IsTrained(*entry.node);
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
  if (birth.entry != nullptr && !birth.reported_by_device && IsReceived(view.At(*birth.entry, birth.slot))) {
    found_.back().diagnosis.received = true;
    found_.back().diagnosis.message += " Other ranks had a hand in it.";
  }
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
