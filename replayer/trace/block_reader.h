#pragma once

#include <list>
#include <map>

#include "schema/frame_reader.h"

namespace steptape {

// Decodes the blocks of values files. It remembers recent differences, so that reading a parameter step after step
// decodes each of its blocks once.
class BlockReader {
 public:
  // Fails with kDamaged unless the result is exactly what was recorded.
  Result<Bytes> Read(const FrameReader& file, const SegmentId& segment, const BlockRef& ref);

 private:
  using Key = std::pair<SegmentId, uint64_t>;
  using Recent = std::list<std::pair<Key, Bytes>>;

  Result<Bytes> Decode(const FrameReader& file, const Key& key, uint32_t depth);
  void Remember(const Key& key, Bytes block);

  // The last two that were asked for. Each rule on a tensor reads it in turn, perhaps beside its previous value.
  Recent latest_;
  Recent recent_;  // Most recently used first.
  std::map<Key, Recent::iterator> by_key_;
  uint64_t bytes_ = 0;
};

}  // namespace steptape
