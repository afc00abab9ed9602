#include "recorder/triggers/live_rules.h"

#include <algorithm>

#include "core/float_mode.h"
#include "core/strided.h"

namespace steptape {
namespace {

class LiveEvidence final : public Evidence {
 public:
  LiveEvidence(const Sighting& now, const std::optional<LiveRules::Past>& past) : now_(now), past_(past) {}

  const Summary* summary() const override { return &now_.row.summary; }
  std::optional<bool> overflowed() const override { return false; }

  Previous previous() const override {
    if (!past_) return {.state = Previous::kNone};
    return {.state = Previous::kPresent,
            .summary = &past_->summary,
            .same_layout = past_->dtype == now_.row.dtype && past_->shape_id == now_.shape_id,
            .change = now_.row.change ? &*now_.row.change : nullptr};
  }

  bool VisitNumbers(bool with_previous, const Visitor& visit) const override {
    constexpr uint64_t kPiece = 2048;
    if (with_previous || now_.values == nullptr) return false;
    const TensorView& view = *now_.values;
    const RowMajorReader reader(view);
    const uint64_t elements = ElementCount(view.shape).value_or(0);
    Bytes bytes(std::min(kPiece, elements) * ElementSize(view.dtype));
    std::vector<double> numbers;
    for (uint64_t first = 0; first < elements; first += kPiece) {
      const uint64_t count = std::min(kPiece, elements - first);
      numbers.resize(count * NumbersPerElement(view.dtype));
      reader.Copy(first, count, bytes.data());
      ToDoubles(NumberType(view.dtype), bytes.data(), numbers.size(), numbers.data());
      visit(numbers, {});
    }
    return true;
  }

 private:
  const Sighting& now_;
  const std::optional<LiveRules::Past>& past_;
};

}  // namespace

LiveRules::Outcome LiveRules::Evaluate(const Sighting& sighting, Span<Watch> watches) {
  const auto compares = [&](const Watch& watch) {
    return watch.slot == sighting.slot && NeedsPreviousValue(rules_[watch.rule].evaluator.condition());
  };
  const std::optional<Past> past = std::ranges::any_of(watches, compares) ? Remember(sighting) : std::nullopt;
  const LiveEvidence evidence(sighting, past);
  const DefaultFloatMode float_mode;
  Outcome outcome;
  for (const Watch& watch : watches) {
    const Evaluator& evaluator = rules_[watch.rule].evaluator;
    if (watch.slot != sighting.slot || !RunsIn(evaluator.condition(), sighting.step)) continue;
    const Verdict verdict = evaluator.Evaluate(evidence);
    if (verdict.hit || (verdict.error_code & (kErrorNan | kErrorInf)) != 0) outcome.hit.push_back(watch.rule);
    if (verdict.error_code == kErrorNotRecorded) outcome.undecided.push_back(watch.rule);
  }
  return outcome;
}

std::optional<LiveRules::Past> LiveRules::Remember(const Sighting& sighting) {
  const std::lock_guard lock(mutex_);
  auto& [older, newer] = history_[sighting.name + ':' + std::to_string(sighting.slot)];
  if (sighting.step > newer.step) older = std::exchange(newer, {sighting.step, {}});
  if (sighting.step != newer.step) return std::nullopt;  // A later step has overtaken it.
  if (IsHeld(sighting.kind)) newer.calls.clear();
  const size_t call = newer.calls.size();
  newer.calls.push_back({sighting.row.summary, sighting.row.dtype, sighting.shape_id});
  const bool known = older.step == sighting.previous_step && call < older.calls.size();
  return known ? std::optional(older.calls[call]) : std::nullopt;
}

void LiveRules::ForgetBefore(int64_t step) {
  const std::lock_guard lock(mutex_);
  std::erase_if(history_,
                [&](const auto& entry) { return entry.second[1].step < step && entry.second[1].step != kInitialStep; });
}

}  // namespace steptape
