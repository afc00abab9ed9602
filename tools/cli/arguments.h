#pragma once

#include "replayer/analysis/check/check.h"
#include "tools/cli/command.h"

// The arguments that several verbs share: how they are declared, and what comes of them.
namespace steptape::cli {

struct TraceArguments {
  std::string path;
  std::optional<uint32_t> rank;
  std::optional<uint32_t> attempt;
  bool json = false;
};

// For the verbs that read two runs, called A and B.
struct PairArguments : TraceArguments {
  std::string other_path;
  std::optional<uint32_t> attempt_a, attempt_b;

  TraceOptions a() const { return {.rank = rank, .attempt = attempt_a ? attempt_a : attempt}; }
  TraceOptions b() const { return {.rank = rank, .attempt = attempt_b ? attempt_b : attempt}; }
};

// For the verbs that can execute steps to get the values that were not kept.
struct RecomputeArguments {
  bool recompute = false;
  std::vector<std::string> checkpoints;
};

// For the verbs that can run on a cluster.
struct ClusterArguments {
  std::optional<std::string> ray;
};

struct RuleArguments {
  std::vector<std::string> rules;
  std::vector<std::string> rules_files;
  std::string steps = "all";
};

// The Python of the environment that this command was installed into, which a link may lead out of.
std::string FindPython();
// Takes the latest trace here if none is named, and says so.
Status FillInTrace(TraceArguments& arguments);
// TRACE, --rank, --attempt and --json.
void AddTrace(Command& command, TraceArguments& to);
// --attempt-a and --attempt-b.
void AddAttempts(Command& command, PairArguments& to);
// --recompute and --state, or one of them.
void AddRecompute(Command& command, RecomputeArguments& to);
void AddRecomputeSwitch(Command& command, bool& to);
void AddState(Command& command, RecomputeArguments& to);
Parameter& AddRay(Command& command, ClusterArguments& to);
// --watch, --rules and --steps.
void AddRules(Command& command, RuleArguments& to);
void AddOutput(Command& command, const std::string& type, std::string& to, std::string description);

// For a worker that shows its progress on a terminal.
WorkerOptions WorkerFor(const std::string& path, const std::vector<std::string>& checkpoints,
                        const char* unit = "steps executed");
std::optional<Cluster> ClusterOf(const std::string& path, const ClusterArguments& arguments);

TraceOptions OptionsOf(const TraceArguments& arguments, const RecomputeArguments& values = {});

Result<std::vector<Rule>> RulesOf(const RuleArguments& arguments);
Exit ExitOf(const CheckReport& report);

// " --rank 1 --attempt 0", as far as they were given, for a command to suggest.
std::string Selection(const TraceArguments& arguments);

// What --step means when it is left out. Fails if there is a choice, saying that `asker` needs the flag.
Result<int64_t> OnlyStep(const Trace& trace, std::string_view asker);

// Opens the rank that is named, or else the lowest, whose split and partial tensors then read as whole ones unless that
// is turned off. Warns of damage, and if it had to choose among ranks.
Result<Trace> OpenTrace(const TraceArguments& arguments, const RecomputeArguments& values = {}, bool whole = true);
// The same, but if no rank is named and the lowest lacks what is wanted, it opens the first that has it.
Result<Trace> OpenRankThat(const std::function<bool(Trace&)>& has, const TraceArguments& arguments,
                           const RecomputeArguments& values = {});

}  // namespace steptape::cli
