#pragma once

#include <functional>

#include "replayer/ranks/pool.h"

namespace steptape {

using ByteProgress = std::function<void(uint64_t bytes_done, uint64_t bytes)>;

struct Integrity {
  std::vector<uint32_t> ranks;
  uint64_t files = 0;
  uint64_t bytes = 0;
  uint64_t steps = 0;                 // That can be read, over all ranks and attempts.
  std::vector<Gap> gaps;              // Each with all the steps that it is known to cost something.
  std::vector<std::string> problems;  // See RankPool.
};
STEPTAPE_WIRE(Integrity, ranks, files, bytes, steps, gaps, problems)

struct VerifyRank {
  static constexpr std::string_view kName = "verify";
  using Reply = Integrity;
  static Result<Reply> Run(const RankContext& context);
};

// Reads every byte of every rank, or of the rank and attempt that the options name. What the ring has removed is no
// gap, and neither is the last, torn frame of a writer that died.
Result<Integrity> Verify(const std::string& path, const TraceOptions& options = {}, const ByteProgress& progress = {},
                         const std::optional<Cluster>& cluster = {});

// A survey for which every frame has been checked.
Result<RankSurvey> ScanRank(TraceFiles& files, uint32_t rank, TraceOptions options);
// Its gaps, and those that only reading the steps, values and roll-ups shows.
Result<std::vector<Gap>> FindGaps(const std::shared_ptr<TraceFiles>& files, const RankSurvey& survey,
                                  const std::function<void(uint64_t more_bytes)>& advance = {});

}  // namespace steptape
