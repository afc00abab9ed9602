#include "replayer/trace/snapshot.h"

#include <algorithm>
#include <thread>

#include "core/errors.h"
#include "replayer/trace/rank_status.h"

namespace steptape {
namespace {

SnapshotAnswer ReadAnswer(const TraceFiles& files, uint32_t rank, bool answered) {
  const RankStatus status = ReadRankStatus(files, rank);
  SnapshotAnswer answer = {rank, status.attempt, std::nullopt};
  for (const Pin& pin : status.pins) {
    if (answered && pin.attempt == status.attempt.number && pin.reason == kSnapshotReason) answer.step = pin.step;
  }
  return answer;
}

}  // namespace

Result<std::vector<SnapshotAnswer>> RequestSnapshot(const std::string& path, const TraceOptions& options,
                                                    std::chrono::milliseconds timeout) {
  FileSystem& disk = options.disk();
  STEPTAPE_ASSIGN(const auto files, TraceFiles::Find(disk, path));
  STEPTAPE_TRY(files->ChooseRank(options.rank));
  const auto request_of = [&](uint32_t rank) { return files->PathOf(rank, LockName(rank)); };
  std::vector<SnapshotAnswer> answers;
  for (const uint32_t rank : options.rank ? std::vector{*options.rank} : files->ranks()) {
    if (!ReadRankStatus(*files, rank).attempt.may_be_running()) continue;
    STEPTAPE_TRY(disk.Resize(request_of(rank), kSizeOfSnapshotRequest));
    answers.push_back({rank, {}, std::nullopt});
  }
  if (answers.empty()) {
    return Invalid("nothing is recording to '{}' now, so there is nothing to pin. steptape info says how it ended",
                   path);
  }
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (SnapshotAnswer& answer : answers) {
    const auto waiting = [&] {
      const Result<std::unique_ptr<ReadableFile>> request = disk.Open(request_of(answer.rank));
      return request.ok() && (*request)->size() > 0;
    };
    while (waiting() && std::chrono::steady_clock::now() < deadline)
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const bool answered = !waiting();
    if (!answered) STEPTAPE_TRY(disk.Resize(request_of(answer.rank), 0));
    answer = ReadAnswer(*files, answer.rank, answered);
  }
  return answers;
}

}  // namespace steptape
