#include "recorder/disk/pins.h"

#include <algorithm>

#include "schema/limits.h"

namespace steptape {
namespace {

constexpr size_t kMostPinText = 200;
constexpr size_t kMostSegmentsKnown = 16384;

}  // namespace

Pins::Pins(std::vector<Pin>& pins, uint32_t attempt, const RecorderOptions& options)
    : pins_(pins), attempt_(attempt), before_(options.pin_before), after_(options.pin_after), every_(options.every) {}

int64_t Pins::StepsAway(int64_t recorded_steps) const {
  return std::min(recorded_steps, (kMaxStep - 1) / every_) * every_;
}

void Pins::Add(Pin pin, uint32_t open_segment, int64_t least_after) {
  const int64_t step = pin.step;
  const Range pinned = {step - StepsAway(before_), step + StepsAway(std::max(after_, least_after))};
  pin.attempt = attempt_;
  pin.first_segment = pin.segment = pin.last_segment = open_segment;
  for (std::string* text : {&pin.reason, &pin.tensor, &pin.op_type}) text->resize(std::min(text->size(), kMostPinText));
  pin.source.erase(0, pin.source.size() - std::min(pin.source.size(), 2 * kMostPinText));
  for (const auto& [segment, steps] : steps_by_segment_) {
    if (steps.last >= pinned.first) pin.first_segment = std::min(pin.first_segment, segment);
    if (steps.first <= step && step <= steps.last) pin.segment = segment;
  }
  if (pins_.size() >= kMax) pins_.erase(pins_.begin() + 1);
  pins_.push_back(std::move(pin));
  last_pinned_[step] = std::max(last_pinned_[step], pinned.last);
  if (last_pinned_.size() > kMax) last_pinned_.erase(std::next(last_pinned_.begin()));
}

bool Pins::NoteWritten(int64_t step, uint32_t segment) {
  Range& steps = steps_by_segment_.try_emplace(segment, Range{step, step}).first->second;
  steps = {std::min(steps.first, step), std::max(steps.last, step)};
  if (steps_by_segment_.size() > kMostSegmentsKnown) steps_by_segment_.erase(steps_by_segment_.begin());

  bool changed = false;
  for (Pin& pin : pins_) {
    const auto last = pin.attempt == attempt_ ? last_pinned_.find(pin.step) : last_pinned_.end();
    if (last == last_pinned_.end() || step > std::max(last->second, pin.step)) continue;
    const std::tuple was(pin.first_segment, pin.segment, pin.last_segment);
    if (step == pin.step) pin.segment = segment;
    pin.first_segment = std::min(pin.first_segment, pin.segment);
    pin.last_segment = std::max(pin.last_segment, segment);
    changed |= was != std::tuple(pin.first_segment, pin.segment, pin.last_segment);
  }
  return changed;
}

bool Pins::NoteLateEvent(int64_t step, uint32_t segment) {
  bool changed = false;
  for (Pin& pin : pins_) {
    const auto last = pin.attempt == attempt_ ? last_pinned_.find(pin.step) : last_pinned_.end();
    if (last == last_pinned_.end() || step > last->second || step < pin.step - StepsAway(before_)) continue;
    changed |= std::exchange(pin.last_segment, std::max(pin.last_segment, segment)) < segment;
  }
  return changed;
}

}  // namespace steptape
