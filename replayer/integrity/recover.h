#pragma once

#include "replayer/integrity/verify.h"

namespace steptape {

struct Recovery {
  std::vector<Gap> gaps;  // Of the original. The copy has none, and says in its events what is missing.
  uint64_t steps = 0;     // In the copy, over all ranks and attempts.
  uint64_t bytes = 0;
};

// Writes what is sound of a trace into `output`, which must be new or empty, and verifies the copy. Everything is
// checked, decoded and encoded again, so no suspect byte gets a valid checksum. The original is only read. After a
// failure the output is empty.
Result<Recovery> Recover(const std::string& path, const std::string& output, const TraceOptions& options = {},
                         const ByteProgress& progress = {});

}  // namespace steptape
