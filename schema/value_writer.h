#pragma once

#include <memory>
#include <unordered_map>

#include "schema/frame_file.h"
#include "steptape/dtype.h"

namespace steptape {

// A block of one tensor's values, on its way to a file.
struct ValueBlock {
  DType dtype = DType::kUnknown;
  uint32_t size = 0;
  std::unique_ptr<uint8_t[]> bytes;
  uint64_t series = 0;  // See SeriesOf.

  ByteSpan span() const { return {bytes.get(), size}; }
};

// What the blocks share that take the same place in a held tensor from step to step, or 0 for another tensor's.
uint64_t SeriesOf(const Node& node, uint64_t block_index);

// Writes a values file. Equal blocks are stored once, and those of a series as differences where that pays.
class ValueWriter {
 public:
  // To find differences it holds on to the last block of each series, first come first served.
  ValueWriter(Destination& destination, const SegmentId& id, uint64_t memory_for_bases)
      : file_(destination, {id, FileKind::kValues}), free_bytes_(memory_for_bases) {}

  Result<BlockRef> Write(int64_t step, ValueBlock block);
  // Frees the bases. Later blocks stand alone.
  void StopDifferences();

  FrameFile& file() { return file_; }
  const FrameFile& file() const { return file_; }

 private:
  struct Stored {
    uint64_t offset = 0;
    uint32_t differences = 0;  // Between it and a block that stands alone.
  };
  struct Base {
    ValueBlock block;
    Stored stored;
  };
  Result<Stored> Append(int64_t step, const ValueBlock& block);
  void Remember(ValueBlock block, const Stored& stored);

  FrameFile file_;
  uint64_t free_bytes_;
  std::unordered_map<ContentId, Stored, Hasher> by_content_;
  std::unordered_map<uint64_t, Base> bases_;
};

}  // namespace steptape
