#include <algorithm>

#include "core/errors.h"
#include "core/text.h"
#include "tools/convert/import/importers.h"
#include "tools/convert/import/step_writer.h"

namespace steptape::convert {
namespace {

using Folders = std::span<const DumpFolder>;

// Takes off the front those that have the first one's key.
template <typename Key>
Folders TakeRun(Folders& rest, const Key& key) {
  const auto end = std::ranges::find_if(rest, [&](const DumpFolder& each) { return key(each) != key(rest[0]); });
  const Folders run(rest.begin(), end);
  rest = rest.subspan(run.size());
  return run;
}

Status RefuseSeveralDumps(Folders folders) {
  constexpr size_t kMostListed = 3;
  std::set<std::string> runs;
  for (const DumpFolder& folder : folders) {
    if (!folder.run.empty()) runs.insert(folder.run);
  }
  if (runs.size() <= 1) return {};
  std::vector<std::string> listed(runs.begin(), runs.end());
  listed.resize(std::min(listed.size(), kMostListed));
  return Invalid("there are {} dumps here. Import one at a time: {}{}", runs.size(), Join(listed, ", "),
                 runs.size() > listed.size() ? " and more" : "");
}

Status ImportAttempt(Folders folders, ImportJob& job) {
  const uint32_t rank = folders.front().rank;
  const Catalog catalog(folders.front().rank_folder, job);
  const auto list = [&](const DumpFolder& folder) { return ListOps(folder, catalog.trusts_means(), job); };
  std::vector<DumpedOp> constants;
  for (; !folders.empty() && folders.front().constants; folders = folders.subspan(1))
    std::ranges::move(list(folders.front()).ops, std::back_inserter(constants));

  Recorder recorder;
  std::optional<StepWriter> writer;
  while (!folders.empty()) {
    const int64_t number = folders.front().step;
    std::vector<GraphFolder> listed;
    for (const DumpFolder& folder : TakeRun(folders, [](const DumpFolder& each) { return each.step; }))
      listed.push_back({folder.graph, list(folder)});
    const StepPlan plan = PlanStep(std::move(listed), constants, catalog);
    if (plan.only_feeds) job.Note("dataset", fmt::format("Iteration {} only fetched data, and is no step.", number));
    const bool empty = plan.only_feeds || (plan.ops.empty() && plan.held.empty() && plan.overflows.empty());
    if (empty && !job.has_losses()) continue;
    if (!writer) {
      STEPTAPE_ASSIGN(recorder, job.OpenRecorder(rank, number, catalog.environment()));
      writer.emplace(recorder, job).WriteInitialState(plan);
    }
    writer->Write(number, plan);
  }
  return job.Close(recorder, rank);
}

}  // namespace

Status ImportDump(std::vector<DumpFolder> folders, ImportJob& job) {
  STEPTAPE_TRY(RefuseSeveralDumps(folders));
  job.report().format = "dump";
  std::ranges::stable_sort(folders, {}, [](const DumpFolder& each) {
    return std::tuple(each.rank, std::string_view(each.started), !each.constants, each.step);
  });
  for (Folders rest = folders; !rest.empty();) {
    STEPTAPE_TRY(
        ImportAttempt(TakeRun(rest, [](const DumpFolder& each) { return std::tie(each.rank, each.started); }), job));
  }
  return {};
}

}  // namespace steptape::convert
