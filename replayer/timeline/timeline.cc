#include "replayer/timeline/timeline.h"

#include <algorithm>

#include "core/errors.h"

namespace steptape {

using Occasion = WatchEngine::Occasion;

Timeline::Timeline(Trace& trace, PreviousValues previous_values) : trace_(trace), engine_(trace, previous_values) {
  SeekToStart();
}

const Entry* Timeline::current_op() const { return inside_step_ && ops_done_ > 0 ? &ops_done().back() : nullptr; }

std::optional<int64_t> Timeline::next_step() const {
  return next_index_ < trace_.steps().size() ? std::optional(trace_.steps()[next_index_]) : std::nullopt;
}

std::span<const Entry> Timeline::ops_done() const {
  if (step_ == nullptr) return {};
  return inside_step_ ? step_->layout->ops().first(ops_done_) : step_->layout->ops();
}

std::shared_ptr<const Step> Timeline::held_state() const { return inside_step_ ? trace_.LoadPrevious(*step_) : step_; }

std::shared_ptr<const Step> Timeline::previous_state(bool held) const {
  const std::shared_ptr<const Step> current = held ? held_state() : step_;
  std::shared_ptr<const Step> before = current != nullptr ? trace_.LoadPrevious(*current) : nullptr;
  return before != nullptr && (held || before->number != kInitialStep) ? before : nullptr;
}

void Timeline::SeekToStart() {
  Result<std::shared_ptr<const Step>> initial = trace_.Load(kInitialStep);
  step_ = initial.ok() ? *std::move(initial) : nullptr;
  next_index_ = 0;
  inside_step_ = false;
  at_start_ = true;
}

Moment Timeline::now() const {
  if (at_start_) return {};
  return {step_->number, inside_step_ ? static_cast<uint32_t>(ops_done_) : Moment::kEnded};
}

Status Timeline::Seek(Moment moment) {
  if (moment.step == kInitialStep) {
    SeekToStart();
    return {};
  }
  STEPTAPE_ASSIGN(step_, trace_.Load(moment.step));
  next_index_ = std::ranges::upper_bound(trace_.steps(), moment.step) - trace_.steps().begin();
  at_start_ = false;
  inside_step_ = moment.ops != Moment::kEnded;
  ops_done_ = std::min<size_t>(moment.ops, step_->layout->ops().size());
  engine_.BeginStep();
  if (inside_step_) engine_.PassOver(*step_, ops_done());
  return {};
}

Status Timeline::SeekBefore(int64_t step) {
  if (step != kInitialStep) STEPTAPE_TRY(trace_.Load(step));
  const auto found = std::ranges::lower_bound(trace_.steps(), step);
  return Seek(found == trace_.steps().begin() ? Moment() : Moment{*(found - 1)});
}

Status Timeline::EnterNextStep() {
  STEPTAPE_ASSIGN(step_, trace_.Load(trace_.steps().at(next_index_++)));
  engine_.BeginStep();
  ops_done_ = 0;
  inside_step_ = true;
  at_start_ = false;
  return {};
}

void Timeline::EndStep(std::vector<Hit>& hits) {
  engine_.Evaluate(step_, step_->layout->entries(), Occasion::kEndOfStep, hits);
  inside_step_ = false;
}

Result<std::vector<Hit>> Timeline::RunOp() {
  if (!inside_step_) STEPTAPE_TRY(EnterNextStep());
  std::vector<Hit> hits;
  if (ops_done_ < step_->layout->ops().size()) {
    engine_.Evaluate(step_, step_->layout->ops().subspan(ops_done_++, 1), Occasion::kAfterOp, hits);
  } else {
    EndStep(hits);
  }
  return hits;
}

Result<std::vector<Hit>> Timeline::RunStep() {
  if (!inside_step_) STEPTAPE_TRY(EnterNextStep());
  std::vector<Hit> hits;
  engine_.Evaluate(step_, step_->layout->ops().subspan(ops_done_), Occasion::kAfterOp, hits);
  EndStep(hits);
  return hits;
}

Result<std::vector<Hit>> Timeline::RunWholeStep(int64_t step) {
  const auto found = std::ranges::lower_bound(trace_.steps(), step);
  if (found == trace_.steps().end() || *found != step) return Invalid("there is no step {} to run", step);
  next_index_ = found - trace_.steps().begin();
  inside_step_ = false;
  return RunStep();
}

Result<std::vector<Hit>> Timeline::RunUpTo(Moment moment) {
  STEPTAPE_TRY(Seek({moment.step, 0}));
  if (at_start_) return Recheck();
  if (moment.ops == Moment::kEnded) return RunStep();
  std::vector<Hit> hits;
  ops_done_ = std::min<size_t>(moment.ops, step_->layout->ops().size());
  engine_.Evaluate(step_, ops_done(), Occasion::kAfterOp, hits);
  return hits;
}

std::vector<Hit> Timeline::Recheck() {
  std::vector<Hit> hits;
  if (step_ == nullptr) return hits;
  const Occasion occasion = at_start_ ? Occasion::kInitial : Occasion::kRecheck;
  engine_.Evaluate(step_, ops_done(), occasion, hits);
  if (const std::shared_ptr<const Step> state = held_state()) {
    engine_.Evaluate(state, state->layout->held(), occasion, hits);
    return hits;
  }
  // The values that this step began with are not recorded, and its own would be from the future.
  engine_.ReportNotRecorded(step_, step_->layout->held(), "its value when this step began was not recorded", hits);
  return hits;
}

}  // namespace steptape
