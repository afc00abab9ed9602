#include "tools/cli/arguments.h"

#include <sys/auxv.h>
#include <unistd.h>

#include <filesystem>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/rerun/recomputer.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {

namespace {

// That of the environment that this command was installed into, which a link may lead out of.
std::string FindPython() {
  if (const char* chosen = std::getenv("STEPTAPE_RERUN_PYTHON"); chosen != nullptr && *chosen != '\0') return chosen;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is an address.
  const auto* command = reinterpret_cast<const char*>(getauxval(AT_EXECFN));
  const std::string beside = std::filesystem::path(command != nullptr ? command : "").replace_filename("python3");
  for (const std::string& candidate : {beside, std::string(STEPTAPE_BUILD_PYTHON)}) {
    if (candidate.find('/') != std::string::npos && access(candidate.c_str(), X_OK) == 0) return candidate;
  }
  return "python3";
}

}  // namespace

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

Result<Trace> OpenTrace(const TraceArguments& arguments, const RecomputeArguments& values, bool whole) {
  TraceOptions options = OptionsOf(arguments, values);
  options.whole = whole && !arguments.rank;
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(arguments.path, options));
  if (!arguments.rank && trace.rank_count() > 1) {
    Warn(fmt::format("this is rank {} of {}{}. Choose {} with --rank", trace.rank(),
                     Counted(trace.rank_count(), "rank"), whole ? ", with each split or partial tensor joined" : "",
                     whole ? "one alone" : "another"));
  }
  if (!trace.gaps().empty()) {
    Warn(fmt::format("the trace is damaged in {}, first {}", Counted(trace.gaps().size(), "place"),
                     trace.gaps().front().Describe()));
  }
  return trace;
}

}  // namespace steptape::cli
