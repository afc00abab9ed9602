#include "schema/jobs.h"

#include <algorithm>

namespace steptape {
namespace {

int64_t StartOf(const AttemptEntry& attempt) { return std::max(attempt.first_step, attempt.job.start_step); }

bool MayBeOneModel(const AttemptEntry& a, const AttemptEntry& b) {
  return a.name_hashes.empty() || b.name_hashes.empty() ||
         std::ranges::find_first_of(a.name_hashes, b.name_hashes) != a.name_hashes.end();
}

// The latest of the `earlier` attempts that `attempt` resumes or restarts, or null.
const AttemptEntry* Continued(const AttemptEntry& attempt, std::span<const AttemptEntry> earlier) {
  const AttemptEntry* of_its_model = nullptr;
  const bool undescribed = attempt.job.launch == 0 && attempt.first_step == kInitialStep;  // It could write nothing.
  if (!undescribed && !ContinuesEarlierWork(attempt)) return nullptr;
  for (auto other = earlier.rbegin(); other != earlier.rend(); ++other) {
    if (attempt.job.resumes == other->attempt || undescribed) return &*other;
    if (of_its_model == nullptr && MayBeOneModel(attempt, *other)) of_its_model = &*other;
    if (of_its_model != nullptr && !attempt.job.resumes) break;
  }
  return of_its_model;
}

}  // namespace

bool ContinuesEarlierWork(const AttemptEntry& attempt) { return attempt.job.restarted || StartOf(attempt) > 0; }

std::map<uint32_t, uint32_t> JobsOf(std::span<const AttemptEntry> attempts) {
  std::map<uint32_t, uint32_t> jobs;
  std::map<uint64_t, uint32_t> job_of_launch;
  for (size_t i = 0; i < attempts.size(); ++i) {
    const AttemptEntry& attempt = attempts[i];
    const auto launched = job_of_launch.find(attempt.job.launch);
    uint32_t job = launched != job_of_launch.end() ? launched->second : attempt.attempt;
    if (const AttemptEntry* continued = Continued(attempt, attempts.first(i))) {
      // A command may try its model out before it resumes. Then what it has recorded so far joins the earlier job too.
      const uint32_t own = std::exchange(job, jobs.at(continued->attempt));
      if (own != attempt.attempt && own != job) {
        const auto [kept, merged] = std::minmax({own, job});
        for (auto& [number, other] : jobs) other = other == merged ? kept : other;
        for (auto& [launch, other] : job_of_launch) other = other == merged ? kept : other;
        job = kept;
      }
    }
    jobs[attempt.attempt] = job;
    if (attempt.job.launch != 0) job_of_launch[attempt.job.launch] = job;
  }
  return jobs;
}

}  // namespace steptape
