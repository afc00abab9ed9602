#include "replayer/watch/recorded_evidence.h"

#include <algorithm>

#include "core/errors.h"
#include "replayer/trace/number_stream.h"

namespace steptape {
namespace {

Status VisitPieces(const Tensor& tensor, const Tensor* previous, const Evidence::Visitor& visit) {
  NumberStream numbers(tensor);
  NumberStream previous_numbers(previous != nullptr ? *previous : tensor);
  while (true) {
    STEPTAPE_ASSIGN(const std::span<const double> piece, numbers.Next());
    if (piece.empty()) return {};
    std::span<const double> previous_piece;
    if (previous != nullptr) {
      STEPTAPE_ASSIGN(previous_piece, previous_numbers.Next());
    }
    visit(piece, previous_piece);
  }
}

}  // namespace

std::optional<bool> RecordedEvidence::overflowed() const {
  const Step& step = tensor_.step();
  if (std::ranges::binary_search(step.overflowed, tensor_.entry().position)) return true;
  if (step.incomplete.empty() || tensor_.node().task == kNoId) return false;
  missing_ = step.incomplete;
  return std::nullopt;
}

Evidence::Previous RecordedEvidence::previous() const {
  const Step& step = tensor_.step();
  const bool first_of_its_kind =
      step.number == kInitialStep || (step.facts.previous == kInitialStep && !IsHeld(tensor_.node().kind));
  if (!has_previous_ || first_of_its_kind) return {.state = Previous::kNone};
  if (previous_step_ == nullptr) previous_step_ = trace_.LoadPrevious(step);
  if (previous_step_ != nullptr) previous_tensor_ = SameTensorIn(*previous_step_, tensor_);
  if (previous_tensor_ && previous_tensor_->summary() != nullptr) {
    const std::optional<Change>& change = tensor_.row().change;
    return {.state = Previous::kPresent,
            .summary = previous_tensor_->summary(),
            .same_layout = previous_tensor_->row().dtype == tensor_.row().dtype &&
                           std::ranges::equal(previous_tensor_->shape(), tensor_.shape()),
            .change = change ? &*change : nullptr};
  }
  // A held tensor had a value before, recorded or not. An op that a whole step lacks did not run.
  if (previous_step_ != nullptr && !previous_tensor_ && !IsHeld(tensor_.node().kind) &&
      previous_step_->incomplete.empty()) {
    return {.state = Previous::kNone};
  }
  missing_ = step.facts.previous == kInitialStep ? "its value before the first step was not recorded"
                                                 : "it was not recorded in the step before";
  return {.state = Previous::kNotRecorded};
}

bool RecordedEvidence::VisitNumbers(bool with_previous, const Visitor& visit) const {
  if (!tensor_.has_values()) return false;
  if (with_previous && !previous_tensor_->has_values()) {
    missing_ = "in the step before, " + previous_tensor_->WhyNotRecorded();
    return false;
  }
  const Status status = VisitPieces(tensor_, with_previous ? &*previous_tensor_ : nullptr, visit);
  if (!status.ok()) missing_ = status.error().message;
  return status.ok();
}

}  // namespace steptape
