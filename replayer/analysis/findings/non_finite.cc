#include "replayer/analysis/findings/non_finite.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/magnitude.h"
#include "core/text.h"
#include "replayer/analysis/findings/labels.h"
#include "replayer/analysis/findings/table.h"
#include "replayer/analysis/roles.h"

namespace steptape {
namespace {

std::string Describe(const Birth& birth, const StepView& view) {
  if (birth.reported_by_device) return "The device reported an overflow.";
  const Summary& s = birth.summary;
  std::string counts = fmt::format("It holds {} among {}.", DescribeNonFinite(s), Counted(s.count, "number"));
  if (birth.place.step == kInitialStep) return counts + " It was like that before the first step.";
  if (birth.entry == nullptr) return counts;
  const bool is_weight = birth.entry->node->Is(TensorRole::kWeight) || birth.entry->node->Is(TensorRole::kMasterWeight);
  if (birth.entry->node->kind == Kind::kInput) return counts + " No recorded op wrote it.";
  if (birth.entry->node->Is(TensorRole::kLaterWrite))
    return counts + fmt::format(" It is {} after a write that followed its update.", birth.entry->node->owner);
  if (is_weight && !birth.entry->node->type.empty()) return counts + " This op wrote to it.";
  if (is_weight && view.trained().empty())
    return counts + " Its step has no gradients, so the cause may lie in what was not recorded.";
  if (is_weight && !view.step().incomplete.empty())
    return counts + " Its step is incomplete, so the cause may lie in what was not recorded.";
  if (is_weight)
    return counts + " The gradients were finite, so the update made it, or code that ran before the next step.";
  return counts + (s.nan == 0 ? LeadUp(birth, view) : "");
}

// Words what the judge of NaN and Inf finds, and counts how often each finding recurs.
class NonFiniteFinder : public Finder {
 public:
  void Add(const StepView& view) override;
  void AddOutOfTurn(const StepView& view) override { Add(view); }
  void Skim(const RollUp& rollup, StepChoice& choice) override {
    choice.all |= rollup.overflows > 0 || std::ranges::any_of(rollup.rows, [&](const RollUpRow& row) {
                    return row.nan > 0 || (row.inf > 0 && !masks_.contains(row.name));
                  });
  }
  void Conclude(bool run_has_ended, Conclusions& found) const override;

 private:
  struct Found {
    Diagnosis diagnosis;
    uint64_t repeats = 0;
    int64_t last_step = 0;
    bool ruined_parameters = false;
  };

  void Report(const Birth& birth, const StepView& view, int64_t when);

  StringMap<bool> masks_;  // The tensors that have held an Inf that did no harm.
  std::vector<Found> found_;
  std::map<std::tuple<Symptom, std::string, bool>, size_t> found_by_tensor_;
  size_t last_found_ = 0;
  std::optional<int64_t> last_step_;
};

void NonFiniteFinder::Add(const StepView& view) {
  const NonFiniteJudge::Ruling& ruling = view.ruling();
  if (ruling.finding) Report(*ruling.finding, view, view.when());
  if (ruling.ruins_model && !found_.empty()) found_[last_found_].ruined_parameters = true;
  const bool only_masks = ruling.had_births && !ruling.finding && !ruling.scaler_overflow;
  for (const Entry& entry : only_masks ? view.step().layout->entries() : std::span<const Entry>()) {
    const Summary* summary = view.SummaryOf(entry);
    if (summary != nullptr && summary->inf() > 0) masks_.try_emplace(entry.node->name);
  }
  last_step_ = view.step().number;
}

void NonFiniteFinder::Report(const Birth& birth, const StepView& view, int64_t when) {
  const Symptom symptom = NonFiniteSymptom(ConditionOf(birth));
  const auto [entry, added] = found_by_tensor_.try_emplace({symptom, birth.place.tensor, birth.harmful}, found_.size());
  last_found_ = entry->second;
  if (!added) {
    ++found_[last_found_].repeats;
    found_[last_found_].last_step = when;
    return;
  }
  found_.push_back({{symptom, birth.place, Describe(birth, view), {}, when}});
  Diagnosis& diagnosis = found_.back().diagnosis;
  diagnosis.harmful = birth.harmful || birth.was_caught;
  diagnosis.skipped_by_scaler = view.update_skipped() && birth.place.phase == Phase::kBackward;
  if (birth.place.step == kInitialStep) diagnosis.remedy = "Initialise it, or load it from a sound checkpoint.";
  if (birth.entry != nullptr && birth.entry->node->kind == Kind::kInput)
    diagnosis.remedy = "Mend or skip such data where it is loaded.";
  if (const auto labels = birth.entry != nullptr ? IgnoredLabelsOf(*birth.entry, view) : std::nullopt) {
    diagnosis.message += " " + DescribeIgnored(*labels) + " So the loss is a mean over nothing.";
    diagnosis.remedy = kRemedyForIgnoredLabels;
  }
  if (diagnosis.skipped_by_scaler)
    diagnosis.message += " The gradient scaler skipped the update, but this is no overflow, and no scale cures it.";
  if (!birth.harmful && !view.step().facts.interrupted)
    diagnosis.message += " It was not seen to reach a loss, a gradient, a weight or a model's output.";
  if (birth.entry != nullptr && !birth.reported_by_device && IsReceived(view.At(*birth.entry, birth.slot))) {
    diagnosis.received = true;
    diagnosis.message += " Other ranks had a hand in it.";
  }
  const Step& step = view.step();
  if (birth.entry != nullptr && IsSidePass(birth.place.graph)) {
    if (const uint64_t calls = ThinnedCallsOf(step, birth.entry->position)[birth.place.graph]; calls > 0) {
      diagnosis.message += fmt::format(" The trace leaves out {} of this pass, which had no new NaN or Inf.",
                                       Counted(calls, "earlier call"));
    }
  }
  const bool reads_held =
      birth.entry != nullptr && std::ranges::any_of(view.InputsOf(*birth.entry), [&](const StepView::Input& input) {
        const Summary* summary = view.SummaryOf(*input.entry);
        return IsHeld(input.entry->node->kind) && summary != nullptr && !summary->all_finite();
      });
  if (reads_held && last_step_ != step.facts.previous) {
    diagnosis.may_be_aftermath = true;
    diagnosis.message += " It reads weights that may have been bad already: the step before was not checked.";
  }
}

void NonFiniteFinder::Conclude(bool /*run_has_ended*/, Conclusions& found) const {
  for (auto [diagnosis, repeats, last_step, ruined_parameters] : found_) {
    if (repeats > 0)
      diagnosis.message += fmt::format(" It recurs in {}, last in step {}.", Counted(repeats, "step"), last_step);
    if (ruined_parameters)
      diagnosis.message += " The model was not finite afterwards, so what follows from that is left out.";
    found.diagnoses.push_back(std::move(diagnosis));
  }
}

}  // namespace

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

Symptom NonFiniteSymptom(std::string_view condition) {
  return condition == "overflow" ? Symptom::kOverflow : condition == "inf" ? Symptom::kInf : Symptom::kNan;
}

std::unique_ptr<Finder> MakeNonFiniteFinder() { return std::make_unique<NonFiniteFinder>(); }

}  // namespace steptape
