#include "tools/cli/arguments.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "core/machine.h"
#include "core/text.h"
#include "replayer/rerun/recomputer.h"
#include "replayer/trace/latest.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {

namespace {

Result<Trace> OpenQuietly(const TraceArguments& arguments, const RecomputeArguments& values, bool whole) {
  TraceOptions options = OptionsOf(arguments, values);
  options.whole = whole && !arguments.rank;
  return Trace::Open(arguments.path, options);
}

void WarnOfChoiceAndDamage(const Trace& trace, const TraceArguments& arguments, bool whole) {
  if (!arguments.rank && trace.rank_count() > 1) {
    Warn(fmt::format("this is rank {} of {}{}. Choose {} with --rank", trace.rank(),
                     Counted(trace.rank_count(), "rank"), whole ? ", with each split or partial tensor joined" : "",
                     whole ? "one alone" : "another"));
  }
  if (!trace.gaps().empty()) {
    Warn(fmt::format("the trace is damaged in {}, first {}", Counted(trace.gaps().size(), "place"),
                     trace.gaps().front().Describe()));
  }
}

std::optional<Trace> FindPeer(const Trace& trace, const std::function<bool(Trace&)>& has) {
  const std::vector<uint32_t> ranks = trace.ranks();
  Progress progress("ranks");
  for (size_t i = 0; i < ranks.size(); ++i) {
    progress.Update(i, ranks.size());
    if (ranks[i] == trace.rank()) continue;
    Result<Trace> peer = trace.OpenPeer(ranks[i]);
    if (!peer.ok() || !has(*peer)) continue;
    peer->BeginJoining();
    return *std::move(peer);
  }
  return std::nullopt;
}

// An unset variable in a script must not pass for the latest trace.
Status IsNotEmpty(const std::string& path) { return path.empty() ? Invalid("it is empty") : Status(); }

Status Exists(const std::string& path) {
  if (access(path.c_str(), F_OK) == 0) return {};
  return Invalid("'{}' does not exist", path);
}

}  // namespace

std::string FindPython() {
  if (const std::string_view chosen = Variable("STEPTAPE_RERUN_PYTHON"); !chosen.empty()) return std::string(chosen);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address.
  const auto* command = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  const std::string beside = std::filesystem::path(command != nullptr ? command : "").replace_filename("python3");
  for (const std::string& candidate : {beside, std::string(STEPTAPE_BUILD_PYTHON)}) {
    if (candidate.find('/') != std::string::npos && access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return "python3";
}

Status FillInTrace(TraceArguments& arguments) {
  if (!arguments.path.empty()) return {};
  STEPTAPE_ASSIGN(arguments.path, LatestTraceHere());
  Warn(fmt::format("reading {}, the latest trace here", ShellQuoted(arguments.path)));
  return {};
}

void AddTrace(Command& command, TraceArguments& to) {
  command.Add("TRACE", to.path, "The trace's directory, those of its ranks joined by ':', or a file that extract wrote")
      .ByDefault("the latest trace here")
      .Check(IsNotEmpty);
  command.fill_in = [&to] { return FillInTrace(to); };
  command.Add("--rank N", to.rank, "Read this rank alone");
  command.Add("--attempt N", to.attempt, "Read this attempt alone");
  command.Add("--json", to.json, "Print JSON");
}

void AddAttempts(Command& command, PairArguments& to) {
  command.Add("--attempt-a N", to.attempt_a, "Read this attempt of A alone");
  command.Add("--attempt-b N", to.attempt_b, "Read this attempt of B alone");
}

void AddRecompute(Command& command, RecomputeArguments& to) {
  AddRecomputeSwitch(command, to.recompute);
  AddState(command, to);
}

void AddRecomputeSwitch(Command& command, bool& to) {
  command.Add("--recompute", to, "Execute rerunnable steps to get the values that were not kept");
}

void AddState(Command& command, RecomputeArguments& to) {
  command.Add("--state FILE", to.checkpoints, "A checkpoint whose tensors stand in for a snapshot").Check(Exists);
}

Parameter& AddRay(Command& command, ClusterArguments& to) {
  return command.Add("--ray ADDRESS", to.ray,
                     "Read each rank on the node of this Ray cluster that has it; local starts one");
}

void AddRules(Command& command, RuleArguments& to) {
  command.Add("--watch RULE", to.rules, "A rule to evaluate, in place of the default findings");
  command.Add("--rules FILE", to.rules_files, "A file with one rule a line");
  command.Add("--step,--steps STEPS", to.steps, "The steps to check, like 0|5-8, 100- or 'every 50'").ByDefault("all");
}

void AddOutput(Command& command, const std::string& type, std::string& to, std::string description) {
  command.Add("-o,--output " + type, to, std::move(description)).Required().Check(IsOutputPath);
}

WorkerOptions WorkerFor(const std::string& path, const std::vector<std::string>& checkpoints, const char* unit) {
  const auto progress = std::make_shared<std::optional<Progress>>();
  const auto show = [progress, unit](uint64_t done, uint64_t total) {
    if (done == total) return progress->reset();
    (progress->has_value() ? **progress : progress->emplace(unit)).Update(done, total);
  };
  return {.python = FindPython(), .trace = path, .checkpoints = checkpoints, .progress = show};
}

std::optional<Cluster> ClusterOf(const std::string& path, const ClusterArguments& arguments) {
  return arguments.ray ? std::optional(Cluster{*arguments.ray, WorkerFor(path, {})}) : std::nullopt;
}

TraceOptions OptionsOf(const TraceArguments& arguments, const RecomputeArguments& values) {
  TraceOptions options = {.rank = arguments.rank, .attempt = arguments.attempt};
  if (values.recompute || !values.checkpoints.empty()) {
    options.value_source = MakeRecomputer(WorkerFor(arguments.path, values.checkpoints));
  }
  return options;
}

Result<std::vector<Rule>> RulesOf(const RuleArguments& arguments) {
  std::vector<Rule> rules;
  for (const std::string& text : arguments.rules) {
    STEPTAPE_ASSIGN(Rule rule, ParseRule(text));
    rules.push_back(std::move(rule));
  }
  for (const std::string& path : arguments.rules_files) {
    STEPTAPE_ASSIGN(const std::vector<Rule> from_file, ReadRulesFile(path));
    rules.insert(rules.end(), from_file.begin(), from_file.end());
  }
  return rules;
}

Exit ExitOf(const CheckReport& report) {
  return report.hit_count() > 0 ? Exit::kFindings : report.incomplete ? Exit::kNotRecorded : Exit::kClean;
}

std::string Selection(const TraceArguments& arguments) {
  return (arguments.rank ? fmt::format(" --rank {}", *arguments.rank) : "") +
         (arguments.attempt ? fmt::format(" --attempt {}", *arguments.attempt) : "");
}

Result<int64_t> OnlyStep(const Trace& trace, std::string_view asker) {
  const std::vector<int64_t>& steps = trace.steps();
  if (steps.size() <= 1) return steps.empty() ? kInitialStep : steps.front();
  return Invalid("{} needs --step, because '{}' has steps {}", asker, trace.path(), FormatSteps(steps));
}

Result<Trace> OpenTrace(const TraceArguments& arguments, const RecomputeArguments& values, bool whole) {
  STEPTAPE_ASSIGN(Trace trace, OpenQuietly(arguments, values, whole));
  WarnOfChoiceAndDamage(trace, arguments, whole);
  return trace;
}

Result<Trace> OpenRankThat(const std::function<bool(Trace&)>& has, const TraceArguments& arguments,
                           const RecomputeArguments& values) {
  STEPTAPE_ASSIGN(Trace trace, OpenQuietly(arguments, values, /*whole=*/true));
  if (!arguments.rank && trace.rank_count() > 1 && !has(trace)) {
    if (std::optional<Trace> peer = FindPeer(trace, has)) trace = *std::move(peer);
  }
  WarnOfChoiceAndDamage(trace, arguments, /*whole=*/true);
  return trace;
}

}  // namespace steptape::cli
