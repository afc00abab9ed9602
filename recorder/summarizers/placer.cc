#include "recorder/summarizers/placer.h"

#include <utility>

#include "core/errors.h"
#include "core/strided.h"
#include "schema/limits.h"

namespace steptape {

Result<const Placement*> Placer::Find(std::string_view text) {
  const std::lock_guard lock(mutex_);
  if (const auto found = known_.find(text); found != known_.end()) return &found->second;
  if (known_.size() >= kMaxPlacements) return Invalid("the run has used over {} placements", kMaxPlacements);
  STEPTAPE_ASSIGN(const Placement placement, Placement::Parse(text));
  known_.emplace(placement.text(), placement);
  return &known_.emplace(text, placement).first->second;
}

Status Placer::Check(TensorView& view) {
  STEPTAPE_ASSIGN(const Placement* placement, Find(std::exchange(view.placement, {})));
  if (view.whole_shape.empty() && !placement->has_slices()) view.whole_shape = view.shape;
  if (view.whole_shape.size() != view.shape.size() || !ElementCount(view.whole_shape))
    return Invalid("the whole's shape is missing, or is not one of {} dimensions", view.shape.size());
  view.placement = placement->text();
  const Result<Box> box = placement->Fit(rank_, view.shape, view.whole_shape);
  return box.ok() || box.error().code == ErrorCode::kUnsupported ? Status() : box.error();
}

std::optional<Box> Placer::SliceOf(std::string_view text, Span<int64_t> shape, Span<int64_t> whole_shape) {
  const Result<const Placement*> placement = Find(text);
  if (!placement.ok() || !(*placement)->has_slices()) return std::nullopt;
  Result<Box> box = (*placement)->Fit(rank_, shape, whole_shape);
  return box.ok() ? std::optional(*std::move(box)) : std::nullopt;
}

}  // namespace steptape
