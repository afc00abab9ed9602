#pragma once

#include "replayer/analysis/check.h"
#include "tools/cli/verbs.h"

namespace steptape::cli {

// For a worker that shows its progress on a terminal.
WorkerOptions WorkerFor(const std::string& path, const std::vector<std::string>& checkpoints,
                        const char* unit = "steps executed");
std::optional<Cluster> ClusterOf(const std::string& path, const ClusterArguments& arguments);

TraceOptions OptionsOf(const TraceArguments& arguments, const RecomputeArguments& values = {});

Result<std::vector<Rule>> RulesOf(const RuleArguments& arguments);
Exit ExitOf(const CheckReport& report);

// " --rank 1 --attempt 0", as far as they were given, for a command to suggest.
std::string Selection(const TraceArguments& arguments);

// Opens the rank that is named, or else the lowest, whose split and partial tensors then read as whole ones unless that
// is turned off. Warns of damage, and if it had to choose among ranks.
Result<Trace> OpenTrace(const TraceArguments& arguments, const RecomputeArguments& values = {}, bool whole = true);

}  // namespace steptape::cli
