#pragma once

#include "core/bytes.h"
#include "steptape/result.h"

// How a payload is stored in its frame: a filter, and then LZ4.
namespace steptape {

enum class Codec : uint8_t { kNone = 0, kLz4Block = 1, kLz4Planes = 2 };
// The last two go with kLz4Planes, and the others never do.
enum class Filter : uint8_t { kNone = 0, kShuffle = 1, kExponent = 2, kDifference = 3 };

struct Packing {
  Codec codec = Codec::kNone;
  Filter filter = Filter::kNone;
  uint8_t width = 0;   // Of the filter's items.
  uint8_t center = 0;  // For kExponent.
};

// What the writer knows about a payload.
struct Content {
  enum Form {
    kColumns,  // Metadata, which is always shuffled if it has a width.
    kIntegers,
    kFloats,
  };
  size_t width = 1;  // Of its items: 1, 2, 4 or 8.
  Form form = kColumns;
  ByteSpan base = {};  // Earlier numbers of the same size, that these may be close to.
};

// Keeps its working memory between payloads.
class Packer {
 public:
  struct Packed {
    Packing packing;
    size_t size;
  };
  // Chooses a packing by trying each on a sample. `out` has room for the whole payload, which is stored raw unless that
  // saves 1/32 of it.
  Packed Pack(ByteSpan payload, const Content& content, uint8_t* out);

 private:
  Packing Choose(ByteSpan payload, const Content& content);
  // 0 if it needs more than `out` has.
  size_t Compress(ByteSpan payload, ByteSpan base, const Packing& packing, std::span<uint8_t> out);

  Bytes filtered_, sample_, base_sample_, trial_;
};

// `base` is needed for Filter::kDifference alone. Trusts nothing, and fails with kDamaged or kUnsupported.
Result<Bytes> Unpack(const Packing& packing, Bytes stored, size_t raw_size, ByteSpan base);

}  // namespace steptape
