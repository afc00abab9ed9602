#pragma once

#include "replayer/analysis/check.h"
#include "replayer/trace/trace.h"

// A job is judged whole. One rank's line of steps leaves out what later attempts replaced, and the steps that never
// ended. These functions add all that to a report.
namespace steptape {

// Whether the trace's line of steps belongs to the newest job. It does not while that job has no step.
bool ShowsNewestJob(const Trace& trace);

// Checks the steps of the newest job that the trace's line of steps leaves out. Sets the entry of `evaluated` for each
// rule that meets a tensor.
Status CheckStepsOffTheLine(Trace& trace, const CheckOptions& options, bool wholes, CheckReport& report,
                            std::vector<bool>& evaluated);

// Adds how each attempt of the newest job ended, and what that left unchecked. Without rules it also adds exceptions,
// and the NaNs that the recorder found in steps that are gone. Call it after the rank's other findings are in
// `report.diagnoses`.
void NoteHowJobEnded(Trace& trace, const CheckOptions& options, CheckReport& report);

// Once all ranks are in: orders the findings, and sums up the endings.
void ConcludeJob(CheckReport& report);

// How the job ended, without a look at its steps.
Result<JobEnding> ReadJobEnding(const std::string& path, const TraceOptions& options);

// One rank's share of that.
std::vector<AttemptOutcome> OutcomesOfNewestJob(const Trace& trace);

}  // namespace steptape
