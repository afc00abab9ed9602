#include "recorder/disk/open_segments.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"

namespace steptape {

OpenSegments::OpenSegments(Ring& ring, SegmentInfo info, const RecorderOptions& options)
    : ring_(ring),
      info_(std::move(info)),
      segment_bytes_(options.segment_bytes),
      memory_for_bases_(options.shadow_bytes) {}

Status OpenSegments::OpenNext() {
  const std::shared_ptr<SegmentWriter> full = std::exchange(newest_, nullptr);
  unfinished_.insert(info_.id.segment);
  STEPTAPE_ASSIGN(newest_, SegmentWriter::Create(ring_, info_, memory_for_bases_));
  ++info_.id.segment;
  if (full == nullptr) return {};
  full->values().StopDifferences();
  return FinishIfUnused(full);
}

void OpenSegments::Abandon() {
  const bool reusable =
      newest_ == nullptr ? !unfinished_.empty() && *unfinished_.rbegin() == info_.id.segment : newest_->empty();
  const uint32_t newest = newest_ != nullptr ? newest_->number() : info_.id.segment;
  newest_.reset();
  for (auto& [number, step] : pending_) {
    for (const auto& [row, blocks] : std::exchange(step.blocks_by_row, {})) step.lost_rows.emplace(row, kWriteFailed);
    step.segment.reset();
  }
  if (reusable && ring_.Discard(newest).ok()) {  // Or a full disk would get an empty file for every try.
    unfinished_.erase(newest);
    info_.id.segment = newest;
  }
  for (const uint32_t number : std::exchange(unfinished_, {})) {
    ring_.entry().cut_short.push_back(number);
    info_.id.segment = std::max(info_.id.segment, number + 1);
  }
}

Result<SegmentWriter*> OpenSegments::SegmentOf(int64_t step) {
  PendingStep& pending = pending_[step];
  if (pending.segment != nullptr) return pending.segment.get();
  const uint64_t full_size = std::min(segment_bytes_, ring_.segment_limit());
  if (newest_->size() >= full_size && !newest_->empty()) STEPTAPE_TRY(OpenNext());
  return (pending.segment = newest_).get();
}

uint32_t OpenSegments::ExpectedSegmentOf(int64_t step) const {
  const auto pending = pending_.find(step);
  if (pending != pending_.end() && pending->second.segment != nullptr) return pending->second.segment->number();
  return newest_ != nullptr ? newest_->number() : info_.id.segment;
}

Status OpenSegments::ReleaseStepsUpTo(const CapturedStep& step) {
  for (auto it = pending_.begin(); it != pending_.end() && it->first <= step.newest_step;) {
    const auto current = it++;
    if (std::ranges::binary_search(step.other_open_steps, current->first)) continue;
    const std::shared_ptr<SegmentWriter> segment = std::move(current->second.segment);
    pending_.erase(current);
    STEPTAPE_TRY(FinishIfUnused(segment));
  }
  return {};
}

Status OpenSegments::FinishIfUnused(const std::shared_ptr<SegmentWriter>& segment) {
  if (segment.use_count() != 1) return {};
  STEPTAPE_TRY(segment->Finish(/*last=*/false));
  unfinished_.erase(segment->number());
  return {};
}

Status OpenSegments::Sync() {
  for (const auto& [number, step] : pending_) {
    if (step.segment != nullptr) STEPTAPE_TRY(step.segment->Sync());
  }
  STEPTAPE_TRY(newest_->Sync());
  return ring_.SyncDirectory();
}

Result<uint32_t> OpenSegments::FinishLast() {
  STEPTAPE_TRY(newest_->Finish(/*last=*/true));
  unfinished_.clear();
  return std::exchange(newest_, nullptr)->number();
}

}  // namespace steptape
