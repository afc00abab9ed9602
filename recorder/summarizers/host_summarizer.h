#pragma once

#include "recorder/summarizers/placer.h"
#include "recorder/summarizers/shadow_store.h"

namespace steptape {

// Summarises tensors in host memory, at once. Thread-safe.
class HostSummarizer {
 public:
  HostSummarizer(ParallelFor parallel_for, Placer& placer, ShadowStore& shadows)
      : parallel_for_(std::move(parallel_for)), placer_(placer), shadows_(shadows) {}

  // Each sets the row's summary, and for a part its own fingerprint.
  void Summarize(const TensorView& value, TensorRow& row) const { Read(value, {}, row); }
  // The row also gets the change since `previous_step`, if the parameter's shadow dates from that.
  void SummarizeParameter(std::string_view name, const TensorView& value, bool is_frozen, int64_t step,
                          int64_t previous_step, TensorRow& row) const;

 private:
  void Read(const TensorView& value, SummaryOptions options, TensorRow& row) const;

  const ParallelFor parallel_for_;
  Placer& placer_;
  ShadowStore& shadows_;
};

}  // namespace steptape
