#include "recorder/summarizers/shadow_store.h"

#include <algorithm>
#include <utility>

#include "core/strided.h"
#include "recorder/summarizers/sample.h"

namespace steptape {

bool Shadow::MoveOn(const TensorView& value, int64_t new_step, int64_t previous_step) {
  placement = value.placement;
  whole_shape.assign(value.whole_shape.begin(), value.whole_shape.end());
  return std::exchange(step, new_step) == previous_step && previous_step != kNoStep;
}

TensorView Shadow::View() const {
  return {.data = bytes.get(),
          .dtype = dtype,
          .shape = shape,
          .placement = placement,
          .whole_shape = whole_shape,
          .device = device};
}

std::shared_ptr<Shadow> ShadowStore::ShadowFor(std::string_view name, const TensorView& value,
                                               const Allocator& allocate, bool is_frozen) {
  if (!is_on_) return nullptr;
  const std::lock_guard lock(mutex_);
  if (const auto found = shadows_.find(name); found != shadows_.end()) {
    const Shadow& old = *found->second;
    const bool same_device = old.device.api == value.device.api && old.device.index == value.device.index;
    if (same_device && old.dtype == value.dtype && std::ranges::equal(old.shape, value.shape)) return found->second;
    free_bytes_ += old.budgeted_bytes;
    shadows_.erase(found);
  }
  const uint64_t elements = ElementCount(value.shape).value_or(0), width = ElementSize(value.dtype);
  if (elements == 0) return nullptr;
  auto shadow = std::make_shared<Shadow>();
  shadow->name = name;
  shadow->dtype = value.dtype;
  shadow->shape.assign(value.shape.begin(), value.shape.end());
  shadow->device = {.api = value.device.api, .index = value.device.index};
  shadow->is_frozen = is_frozen && elements > kSampleSize;
  if (!shadow->is_frozen && elements * width <= free_bytes_) shadow->bytes = allocate(elements * width);
  if (shadow->bytes != nullptr) {
    shadow->budgeted_bytes = elements * width;
  } else {  // A sample is so small that it is not counted.
    shadow->is_sample = elements > kSampleSize;
    shadow->bytes = allocate(std::min<uint64_t>(elements, kSampleSize) * width);
    if (shadow->bytes == nullptr) return nullptr;
  }
  shadows_.emplace(name, shadow);
  free_bytes_ -= shadow->budgeted_bytes;
  return shadow;
}

void ShadowStore::DropSample(std::string_view name) {
  const std::lock_guard lock(mutex_);
  if (const auto found = shadows_.find(name); found != shadows_.end() && found->second->is_sample)
    shadows_.erase(found);
}

std::vector<std::shared_ptr<Shadow>> ShadowStore::WholeCopies() {
  std::vector<std::shared_ptr<Shadow>> copies;
  const std::lock_guard lock(mutex_);
  for (const auto& [name, shadow] : shadows_) {
    if (!shadow->is_sample) copies.push_back(shadow);
  }
  std::ranges::sort(copies, {}, &Shadow::name);
  return copies;
}

void ShadowStore::Clear() {
  const std::lock_guard lock(mutex_);
  shadows_.clear();
}

}  // namespace steptape
