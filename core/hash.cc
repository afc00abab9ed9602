#include "core/hash.h"

#include <xxhash.h>
#ifdef STEPTAPE_XXH_DISPATCH
// Redirects XXH3_* to entry points that pick the vector width at run time, which is about three times faster.
#include <xxh_x86dispatch.h>
#endif

namespace steptape {

ContentId ContentIdOf(ByteSpan bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return {hash.low64, hash.high64};
}

uint64_t Checksum(ByteSpan bytes, uint64_t seed) { return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed); }

size_t Hasher::operator()(std::string_view text) const { return XXH3_64bits(text.data(), text.size()); }

}  // namespace steptape
