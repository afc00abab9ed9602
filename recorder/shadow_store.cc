#include "recorder/shadow_store.h"

#include <algorithm>
#include <map>

#include "core/strided.h"

namespace steptape {

std::shared_ptr<ShadowStore::Shadow> ShadowStore::ShadowFor(std::string_view name, const TensorView& value) {
  const std::lock_guard lock(mutex_);
  if (const auto found = shadows_.find(name); found != shadows_.end()) {
    const Shadow& old = *found->second;
    if (old.dtype == value.dtype && std::ranges::equal(old.shape, value.shape)) return found->second;
    free_bytes_ += old.bytes.size();
    shadows_.erase(found);
  }
  const uint64_t size = ElementCount(value.shape).value_or(0) * ElementSize(value.dtype);
  if (size == 0 || size > free_bytes_) return nullptr;
  auto shadow = std::make_shared<Shadow>();
  shadow->dtype = value.dtype;
  shadow->shape.assign(value.shape.begin(), value.shape.end());
  shadow->bytes.resize(size);
  shadows_.emplace(name, shadow);
  free_bytes_ -= size;
  return shadow;
}

void ShadowStore::Summarize(std::string_view name, const TensorView& value, int64_t step, int64_t previous_step,
                            SummaryOptions options, TensorRow& row) {
  const std::shared_ptr<Shadow> shadow = ShadowFor(name, value);
  if (shadow == nullptr) {
    row.summary = steptape::Summarize(value, options);
    return;
  }
  const std::lock_guard lock(shadow->mutex);
  shadow->placement = value.placement;
  shadow->whole_shape.assign(value.whole_shape.begin(), value.whole_shape.end());
  const bool comparable = shadow->step == previous_step && previous_step != kNoStep;
  Change change;
  options.copy = shadow->bytes.data();
  options.change = comparable ? &change : nullptr;
  row.summary = steptape::Summarize(value, options);
  // A change from or to NaN or Inf means nothing.
  if (comparable && row.summary.all_finite()) row.change = change;
  shadow->step = row.summary.all_finite() ? step : kNoStep;
}

void ShadowStore::ForEachOf(int64_t step, const std::function<void(const std::string&, const TensorView&)>& visit) {
  std::unique_lock store_lock(mutex_);
  const std::map<std::string, std::shared_ptr<Shadow>> all(shadows_.begin(), shadows_.end());
  store_lock.unlock();
  for (const auto& [name, shadow] : all) {
    const std::lock_guard lock(shadow->mutex);
    if (shadow->step == step && step != kNoStep) {
      visit(name, {.data = shadow->bytes.data(),
                   .dtype = shadow->dtype,
                   .shape = shadow->shape,
                   .placement = shadow->placement,
                   .whole_shape = shadow->whole_shape});
    }
  }
}

}  // namespace steptape
