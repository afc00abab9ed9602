// The driver's side of steptape/_cluster.py.
#include <fmt/format.h>

#include "core/text.h"
#include "replayer/ranks/pool.h"

namespace steptape {
namespace {

class RayCluster final : public Executor {
 public:
  RayCluster(WorkerOptions worker, std::optional<uint32_t> attempt, ProgressCallback progress)
      : attempt_(attempt), progress_(std::move(progress)), worker_(Reporting(std::move(worker))) {}
  ~RayCluster() override {
    progress_ = nullptr;
    if (worker_.is_idle()) std::ignore = worker_.Ask({"cluster_close"});  // It stops a cluster that it started.
  }

  Status Connect(const std::string& address) {
    STEPTAPE_ASSIGN(const Bytes answer, worker_.Ask({"cluster_open", address}));
    const std::string text(answer.begin(), answer.end());
    const std::vector<std::string_view> fields = Split(text, {"\0", 1});
    STEPTAPE_ASSIGN(ranks_, RankList::Parse(fields.front()));
    left_out_.assign(fields.begin() + 1, fields.end());
    return {};
  }

  std::vector<uint32_t> ranks() const override { return ranks_.Expanded(); }
  std::vector<std::string> left_out() const override { return left_out_; }

  Status Run(std::span<const uint32_t> ranks, const RankTask& task, ByteSpan request, const Take& take) override {
    STEPTAPE_TRY(worker_.Ask({"cluster_map", std::string(task.name), fmt::format("{:02x}", fmt::join(request, "")),
                              attempt_ ? std::to_string(*attempt_) : "", fmt::format("{}", fmt::join(ranks, ","))}));
    for (count_ = {0, ranks.size()}; count_.first < ranks.size(); ++count_.first) {
      STEPTAPE_ASSIGN(const Bytes reply, worker_.Ask({"cluster_next"}));
      STEPTAPE_ASSIGN(const bool more, take(ranks[count_.first], reply));
      if (!more) break;
    }
    return {};
  }

 private:
  WorkerOptions Reporting(WorkerOptions options) {
    options.progress = [this](uint64_t, uint64_t) {
      if (progress_) progress_(count_.first, count_.second);
    };
    return options;
  }

  std::optional<uint32_t> attempt_;
  ProgressCallback progress_;
  Worker worker_;
  RankList ranks_;
  std::vector<std::string> left_out_;
  std::pair<uint64_t, uint64_t> count_;
};

}  // namespace

Result<std::unique_ptr<Executor>> OnCluster(const Cluster& cluster, const TraceOptions& options,
                                            ProgressCallback progress) {
  if (options.value_source != nullptr)
    return Invalid("values cannot be recomputed on a cluster. Leave out one of the two");
  auto ray = std::make_unique<RayCluster>(cluster.worker, options.attempt, std::move(progress));
  STEPTAPE_TRY(ray->Connect(cluster.address));
  return {std::move(ray)};
}

}  // namespace steptape
