#include "schema/value_writer.h"

#include <algorithm>

#include "core/errors.h"
#include "core/numbers.h"
#include "schema/limits.h"

namespace steptape {
namespace {

constexpr size_t kMostRememberedBlocks = 1 << 16;
constexpr uint64_t kBaseOverhead = 128;

}  // namespace

uint64_t SeriesOf(const Node& node, uint64_t block_index) {
  if (!IsHeld(node.kind) || node.kind == Kind::kBefore) return 0;
  return Checksum(BytesOfText(node.name), block_index) | 1;
}

Result<BlockRef> ValueWriter::Write(int64_t step, ValueBlock block) {
  const ContentId id = ContentIdOf(block.span());
  Stored stored;
  if (const auto found = by_content_.find(id); found != by_content_.end()) {
    stored = found->second;
  } else if (const auto last = bases_.find(block.series);
             last != bases_.end() && std::ranges::equal(last->second.block.span(), block.span())) {
    stored = last->second.stored;
  } else {
    STEPTAPE_ASSIGN(stored, Append(step, block));
    if (by_content_.size() < kMostRememberedBlocks) by_content_.emplace(id, stored);
  }
  if (block.series != 0) Remember(std::move(block), stored);
  return BlockRef{stored.offset, id};
}

Result<ValueWriter::Stored> ValueWriter::Append(int64_t step, const ValueBlock& block) {
  const DType number = NumberType(block.dtype);
  Frame frame = {FrameKind::kValueBlock,
                 step,
                 block.span(),
                 {ElementSize(number), IsFloating(number) ? Content::kFloats : Content::kIntegers}};
  const auto base = bases_.find(block.series);
  if (base != bases_.end() && base->second.stored.differences < kMaxDifferences) {
    frame.content.base = base->second.block.span();
    frame.base_offset = base->second.stored.offset;
  }
  FrameHeader header{};
  STEPTAPE_ASSIGN(const uint64_t offset, file_.Add(frame, &header));
  if (file_.buffered() >= kValueBlockBytes / 4) STEPTAPE_TRY(file_.Flush());
  return Stored{offset, header.filter == Filter::kDifference ? base->second.stored.differences + 1 : 0};
}

void ValueWriter::Remember(ValueBlock block, const Stored& stored) {
  if (const auto last = bases_.find(block.series); last != bases_.end()) {
    free_bytes_ += last->second.block.size + kBaseOverhead;
    bases_.erase(last);
  }
  if (block.size + kBaseOverhead > free_bytes_) return;
  free_bytes_ -= block.size + kBaseOverhead;
  const uint64_t series = block.series;
  bases_.emplace(series, Base{std::move(block), stored});
}

void ValueWriter::StopDifferences() {
  bases_.clear();
  free_bytes_ = 0;
}

}  // namespace steptape
