#pragma once

#include <map>
#include <span>

#include "replayer/trace/attempt.h"
#include "replayer/trace/segment.h"
#include "replayer/trace/trace_files.h"

namespace steptape {

struct TraceOptions {
  // By default the lowest of the run that has steps.
  std::optional<uint32_t> rank = {};
  // By default those of the newest job, each replacing the earlier ones from its first step on.
  std::optional<uint32_t> attempt = {};
  // Smaller files are checked in full when the trace is opened, and larger ones as they are read.
  uint64_t trust_index_from = 8 << 20;
  FileSystem* file_system = nullptr;
  // Asked for the values that were not kept.
  std::shared_ptr<ValueSource> value_source = {};
  // Each split or partial tensor reads as the whole one, joined with the other ranks' parts.
  bool whole = false;

  FileSystem& disk() const { return file_system != nullptr ? *file_system : LocalFileSystem(); }
};

// What one rank's files hold, how each attempt ended, and what is missing that the ring did not remove. A writer may be
// at work meanwhile.
class RankSurvey {
 public:
  RankSurvey(uint32_t rank, TraceOptions options) : rank_(rank), options_(std::move(options)) {}
  // A later call reads only what has been added.
  Status Update(TraceFiles& files);
  // Frees what grows with the number of steps.
  void ForgetSteps();

  uint32_t rank() const { return rank_; }
  const TraceOptions& options() const { return options_; }
  const std::vector<Attempt>& attempts() const { return attempts_; }
  const std::vector<Gap>& gaps() const { return gaps_; }
  const Ledger& ledger() const { return ledger_; }
  // By number.
  std::span<const Segment> SegmentsOf(uint32_t attempt) const;

 private:
  Status ReadSegments(TraceFiles& files);
  Status ReadLedger(const TraceFiles& files);
  Status AddAttempt(const TraceFiles& files, const AttemptEntry& entry, RunState unless_closed);
  void GroupIntoJobs();
  Status ReadJournal(const TraceFiles& files, Attempt& attempt);
  void NoteMissingFiles(const TraceFiles& files, const AttemptEntry& entry);
  void NoteCutFiles(const TraceFiles& files, const Attempt& attempt, const AttemptEntry& entry);

  uint32_t rank_;
  TraceOptions options_;
  std::vector<Segment> segments_;  // By id.
  Ledger ledger_;
  std::vector<Attempt> attempts_;
  std::vector<Gap> gaps_;
};

}  // namespace steptape
