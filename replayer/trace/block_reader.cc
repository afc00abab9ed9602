#include "replayer/trace/block_reader.h"

#include <algorithm>

#include "core/errors.h"
#include "schema/limits.h"

namespace steptape {
namespace {

constexpr uint64_t kMostRememberedBytes = 128 << 20;
constexpr uint64_t kEntryOverhead = 192;

}  // namespace

Result<Bytes> BlockReader::Read(const FrameReader& file, const SegmentId& segment, const BlockRef& ref) {
  const Key key = {segment, ref.offset};
  if (const auto found = std::ranges::find(latest_, key, &Recent::value_type::first); found != latest_.end()) {
    latest_.splice(latest_.begin(), latest_, found);
  } else {
    STEPTAPE_ASSIGN(Bytes block, Decode(file, key, 0));
    latest_.emplace_front(key, std::move(block));
    if (latest_.size() > 2) latest_.pop_back();
  }
  if (ContentIdOf(latest_.front().second) != ref.id)
    return file.At(ref.offset, {ErrorCode::kDamaged, "it holds other data than was recorded"});
  return latest_.front().second;
}

Result<Bytes> BlockReader::Decode(const FrameReader& file, const Key& key, uint32_t depth) {
  if (const auto found = by_key_.find(key); found != by_key_.end()) {
    recent_.splice(recent_.begin(), recent_, found->second);
    return recent_.front().second;
  }
  const uint64_t offset = key.second;
  STEPTAPE_ASSIGN(FrameReader::Stored frame, file.ReadStored(offset, FrameKind::kValueBlock));
  if (frame.header.raw_size > kValueBlockBytes)
    return file.At(offset, {ErrorCode::kDamaged, "it is larger than a block may be"});
  const bool is_difference = frame.header.filter == Filter::kDifference;
  Bytes base;
  if (is_difference) {
    const std::optional<uint64_t> base_offset = frame.header.BaseOffset(offset);
    if (!base_offset || depth == kMaxDifferences) {
      return file.At(offset,
                     MakeError(ErrorCode::kDamaged, "it is not within {} differences of a keyframe", kMaxDifferences));
    }
    STEPTAPE_ASSIGN(base, Decode(file, {key.first, *base_offset}, depth + 1));
  }
  Result<Bytes> block = DecodePayload(frame.header, std::move(frame.payload), base);
  if (!block.ok()) return file.At(offset, block.error());
  // The base too: a rule about change reads the step before next.
  if (depth == 1 || (depth == 0 && is_difference)) Remember(key, *block);
  return block;
}

void BlockReader::Remember(const Key& key, Bytes block) {
  bytes_ += block.size() + kEntryOverhead;
  recent_.emplace_front(key, std::move(block));
  by_key_[key] = recent_.begin();
  while (bytes_ > kMostRememberedBytes) {
    bytes_ -= recent_.back().second.size() + kEntryOverhead;
    by_key_.erase(recent_.back().first);
    recent_.pop_back();
  }
}

}  // namespace steptape
