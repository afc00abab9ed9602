#include "replayer/serve.h"

#include <algorithm>

#include "replayer/analysis/check/check_tasks.h"
#include "replayer/analysis/diff/replica_tasks.h"
#include "replayer/integrity/verify.h"

namespace steptape {

std::vector<Bytes> ServeRanks(const std::string& path, std::optional<uint32_t> attempt, std::span<const uint32_t> ranks,
                              std::string_view task, ByteSpan request) {
  constexpr std::array kTasks = {Untyped<Identify>(),        Untyped<LookForWatched>(), Untyped<CheckRank>(),
                                 Untyped<VerifyRank>(),      Untyped<DigestSteps>(),    Untyped<ListReplicas>(),
                                 Untyped<DescribeReplica>(), Untyped<ReadOutcomes>(),   Untyped<ListWeights>()};
  const auto* known = std::ranges::find(kTasks, task, &RankTask::name);
  const auto files =
      known == kTasks.end() ? Invalid("there is no task '{}'", task) : TraceFiles::Find(LocalFileSystem(), path);
  std::vector<Bytes> replies;
  replies.reserve(ranks.size());
  for (const uint32_t rank : ranks) {
    replies.push_back(files.ok() ? known->run({*files, rank, {.attempt = attempt}, [](uint64_t, uint64_t) {}}, request)
                                 : wire::Pack<bool>(files.error()));
  }
  return replies;
}

}  // namespace steptape
