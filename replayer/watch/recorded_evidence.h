#pragma once

#include <memory>
#include <optional>
#include <string>

#include "core/watch/evaluator.h"
#include "replayer/trace/trace.h"

namespace steptape {

// What a trace knows about one tensor.
class RecordedEvidence final : public Evidence {
 public:
  RecordedEvidence(Trace& trace, const Tensor& tensor, bool has_previous)
      : trace_(trace), tensor_(tensor), has_previous_(has_previous) {}

  const Summary* summary() const override { return tensor_.summary(); }
  std::optional<bool> overflowed() const override;
  Previous previous() const override;
  bool VisitNumbers(bool with_previous, const Visitor& visit) const override;

  // What the evaluator last asked for in vain.
  std::string WhatIsMissing() const { return missing_.empty() ? tensor_.WhyNotRecorded() : missing_; }

 private:
  Trace& trace_;
  const Tensor& tensor_;
  bool has_previous_;
  mutable std::shared_ptr<const Step> previous_step_;
  mutable std::optional<Tensor> previous_tensor_;
  mutable std::string missing_;
};

}  // namespace steptape
