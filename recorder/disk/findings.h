#pragma once

#include <optional>

#include "recorder/disk/pins.h"

namespace steptape {

// Keeps an attempt's first harmful NaN or Inf, and its first that went nowhere, in the ledger. A finding
// in a draft stands until the next draft or the whole step says otherwise.
class Findings {
 public:
  Findings(Ledger& ledger, uint32_t attempt, const RecorderOptions& options);

  // Takes what the judge says of a step, or of a draft of it. Returns whether the ledger has changed.
  [[nodiscard]] bool Note(int64_t step, const std::optional<Pin>& finding, bool is_draft, uint32_t open_segment);
  // The finding that stands in a draft of this step, or null.
  const Pin* InDraftOf(int64_t step) const;
  // Whether an earlier step has a harmful finding, so that nothing in this one matters more.
  bool HasHarmfulBefore(int64_t step) const;
  // A harmful finding in a whole step is final.
  bool is_settled() const { return settled_; }
  // Null if there is none.
  const Pin* gravest() const;

  Pins& pins() { return pins_; }

 private:
  Pin* Find(bool harmful) const;

  Ledger& ledger_;
  const uint32_t attempt_;
  Pins pins_;
  std::optional<std::pair<int64_t, bool>> in_draft_;  // Its step, and whether it is harmful.
  bool settled_ = false;
};

}  // namespace steptape
