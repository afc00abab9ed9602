#include "recorder/summarizers/host_summarizer.h"

#include <cmath>
#include <cstring>
#include <new>
#include <utility>

#include "core/strided.h"
#include "recorder/summarizers/sample.h"

namespace steptape {
namespace {

std::shared_ptr<uint8_t> AllocateOnHost(uint64_t bytes) {
  return {new (std::nothrow) uint8_t[bytes], std::default_delete<uint8_t[]>()};
}

Bytes SampleOf(const TensorView& value) {
  const uint64_t elements = ElementCount(value.shape).value_or(0), width = ElementSize(value.dtype);
  const RowMajorReader reader(value);
  Bytes sample(kSampleSize * width);
  for (uint64_t i = 0; i < kSampleSize; ++i) reader.Copy(SampleIndex(i, elements), 1, &sample[i * width]);
  return sample;
}

}  // namespace

void HostSummarizer::Read(const TensorView& value, SummaryOptions options, TensorRow& row) const {
  options.parallel_for = &parallel_for_;
  if (value.placement.empty()) {
    row.summary = steptape::Summarize(value, options);
    return;
  }
  const std::optional<Box> slice = placer_.SliceOf(value.placement, value.shape, value.whole_shape);
  const Shard shard = slice ? Shard{slice->whole_shape, slice->offset} : Shard();
  options.shard = slice ? &shard : nullptr;
  options.own_fingerprint = &row.own_fingerprint;
  row.summary = steptape::Summarize(value, options);
}

void HostSummarizer::SummarizeParameter(std::string_view name, const TensorView& value, bool is_frozen, int64_t step,
                                        int64_t previous_step, TensorRow& row) const {
  const std::shared_ptr<Shadow> shadow = shadows_.ShadowFor(name, value, AllocateOnHost, is_frozen);
  if (shadow == nullptr) return Summarize(value, row);
  const std::lock_guard lock(shadow->mutex);
  const bool comparable = shadow->MoveOn(value, step, previous_step);
  Change change;
  const SummaryOptions with_shadow = {.copy = shadow->bytes.get(), .change = comparable ? &change : nullptr};
  if (shadow->is_sample) {
    constexpr int64_t kShape[] = {kSampleSize};
    Summarize(value, row);
    steptape::Summarize({SampleOf(value).data(), value.dtype, kShape}, with_shadow);
    change.estimated = true;
  } else {
    Read(value, with_shadow, row);
  }
  // A change from or to NaN or Inf means nothing.
  if (!row.summary.all_finite()) shadow->step = kNoStep;
  const bool is_same = std::exchange(shadow->fingerprint, row.summary.fingerprint) == row.summary.fingerprint;
  if (shadow->is_frozen && is_same) change.estimated = false;
  if (comparable && row.summary.all_finite()) row.change = change;
  if (!shadow->is_frozen || !comparable || is_same) return;
  // It moves after all, as an average of another model's weights does, so it gets a copy like any other.
  shadows_.DropSample(name);
  TensorRow unused;
  SummarizeParameter(name, value, /*is_frozen=*/false, step, kNoStep, unused);
}

}  // namespace steptape
