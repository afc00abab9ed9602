#include "replayer/ranks/pool.h"

#include <algorithm>

namespace steptape {

Result<Trace> RankContext::Open(bool whole) const {
  TraceOptions chosen = options;
  chosen.rank = rank;
  chosen.whole = whole;
  return Trace::Open(files, chosen);
}

Result<RankPool> RankPool::Open(const std::string& path, const TraceOptions& options,
                                const std::optional<Cluster>& cluster, ProgressCallback progress) {
  RankPool pool;
  STEPTAPE_ASSIGN(pool.executor_, cluster ? OnCluster(*cluster, options, std::move(progress))
                                          : OnThreads(path, options, std::move(progress)));
  pool.all_ranks_ = pool.executor_->ranks();
  if (options.rank) {
    if (!std::ranges::binary_search(pool.all_ranks_, *options.rank))
      return NoSuchRank(path, *options.rank, pool.all_ranks_);
    pool.roster_ = Roster::OfOne(*options.rank);
    pool.all_ranks_ = pool.roster_.ranks;
    return pool;
  }
  std::vector<Membership> members;
  STEPTAPE_TRY(pool.Map(pool.all_ranks_, Identify(), [&](uint32_t, Result<Membership> member) -> Result<bool> {
    STEPTAPE_ASSIGN(members.emplace_back(), std::move(member));
    return true;
  }));
  pool.roster_ = MakeRoster(std::move(members));
  pool.problems_ = pool.roster_.Problems();
  for (std::string& sentence : pool.executor_->left_out()) pool.problems_.push_back(std::move(sentence));
  return pool;
}

}  // namespace steptape
