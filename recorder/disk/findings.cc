#include "recorder/disk/findings.h"

#include <algorithm>

#include "recorder/disk/eviction.h"

namespace steptape {

Findings::Findings(Ledger& ledger, uint32_t attempt, const RecorderOptions& options)
    : ledger_(ledger), attempt_(attempt), pins_(ledger.findings, attempt, options) {}

Pin* Findings::Find(bool harmful) const {
  const auto found = std::ranges::find_if(
      ledger_.findings, [&](const Pin& pin) { return pin.attempt == attempt_ && pin.harmful == harmful; });
  return found == ledger_.findings.end() ? nullptr : &*found;
}

const Pin* Findings::gravest() const { return Find(true) != nullptr ? Find(true) : Find(false); }

const Pin* Findings::InDraftOf(int64_t step) const {
  return in_draft_ && in_draft_->first == step ? Find(in_draft_->second) : nullptr;
}

bool Findings::HasHarmfulBefore(int64_t step) const { return Find(true) != nullptr && Find(true)->step < step; }

bool Findings::Note(int64_t step, const std::optional<Pin>& finding, bool is_draft, uint32_t open_segment) {
  std::vector<Pin>& all = ledger_.findings;
  const auto remove = [&](const Pin* pin) { all.erase(all.begin() + (pin - all.data())); };
  const Pin* superseded = InDraftOf(step);
  if (superseded != nullptr) {
    remove(superseded);
    in_draft_.reset();
  }
  const Pin* rival = finding ? Find(finding->harmful) : nullptr;
  // A draft's finding may yet be withdrawn, so it gives way to that of a whole step.
  const bool rival_is_in_draft = rival != nullptr && rival == InDraftOf(rival->step);
  if (!finding || (rival != nullptr && (is_draft || !rival_is_in_draft))) return superseded != nullptr;
  if (rival != nullptr) {
    remove(rival);
    in_draft_.reset();
  }
  if (all.size() >= Pins::kMax) remove(FindingsByImportance(ledger_).back());
  pins_.Add(*finding, open_segment);
  if (is_draft) in_draft_ = {step, finding->harmful};
  settled_ |= finding->harmful && !is_draft;
  return true;
}

}  // namespace steptape
