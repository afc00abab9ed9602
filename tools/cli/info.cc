#include <fmt/chrono.h>

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "replayer/analysis/check/job_outcome.h"
#include "replayer/trace/step_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/info_ranks.h"
#include "tools/cli/verbs.h"
#include "tools/present/report_json.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct InfoArguments : TraceArguments {
  bool all = false;
};

// Without --all.
constexpr size_t kMostAttempts = 5, kMostOfOneKind = 4, kMostLogged = 8;

struct Overview {
  std::map<FileKind, uint64_t> bytes;
  size_t ops = 0;  // In the last step, like the next three.
  size_t tensors = 0;
  size_t tensors_kept = 0;
  bool interrupted = false;
  std::map<std::string, double> last_logged;
  uint64_t overflows = 0;
  std::vector<int64_t> skipped_steps;
  std::map<std::string, uint64_t> dropped;
  std::map<std::string, uint64_t> thinned;  // Calls, by pass.
  JobState job;
  JobEnding ending;
};

Overview Survey(Trace& trace) {
  Overview overview;
  for (const TraceFiles::File& file : trace.files()) overview.bytes[file.name.kind] += file.size;
  if (const auto last = trace.Load(trace.steps().empty() ? kInitialStep : trace.steps().back()); last.ok()) {
    overview.ops = (*last)->layout->ops().size();
    overview.tensors = (*last)->layout->rows();
    overview.interrupted = (*last)->facts.interrupted;
    overview.tensors_kept = (*last)->values.size();
  }
  Progress progress("steps");
  trace.ForEachEvent([&](int64_t step, const Event& event) {
    progress.Update(std::max<int64_t>(step, 0), trace.steps().empty() ? 0 : trace.steps().back());
    if (event.kind == EventKind::kScalar) overview.last_logged[event.name] = event.value;
    if (event.name == kUpdateSkipped && event.value != 0) overview.skipped_steps.push_back(step);
    if (event.kind == EventKind::kOverflow) ++overview.overflows;
    if (event.kind == EventKind::kLoss) overview.dropped[event.name] += event.count;
    if (event.kind == EventKind::kThinned) overview.thinned[event.name] += event.count;
  });
  return overview;
}

std::string FormatTime(int64_t ns) {
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(static_cast<std::time_t>(ns / 1'000'000'000)));
}

std::string Verdict(const Attempt& attempt, bool interrupted) { return DescribeState(StateOf(attempt, interrupted)); }

Json AttemptJson(const Attempt& attempt) {
  const SegmentInfo info = attempt.info.value_or(SegmentInfo());
  return {{"attempt", attempt.number},
          {"job", attempt.job},
          {"state", Name(attempt.state)},
          {"outcome", Name(OutcomeOf(attempt).outcome)},
          {"finished", attempt.finished()},
          {"steps", attempt.steps.size()},
          {"first_step", attempt.steps.empty() ? Json() : Json(attempt.steps.front())},
          {"last_step", attempt.steps.empty() ? Json() : Json(attempt.steps.back())},
          {"threads", ThreadsJson(attempt.threads)},
          {"last_active", attempt.last_active_ns ? Json(FormatTime(*attempt.last_active_ns)) : Json()},
          {"write_error", attempt.write_error.empty() ? Json() : Json(attempt.write_error)},
          {"started", attempt.info ? Json(FormatTime(info.started_ns)) : Json()},
          {"run_id", info.run_id},
          {"world_size", info.world_size > 0 ? Json(info.world_size) : Json()},
          {"writer", info.writer},
          {"options", KeyValuesJson(info.options)},
          {"environment", KeyValuesJson(info.environment)}};
}

void PrintAsJson(const Trace& trace, const Overview& overview) {
  Json attempts = Json::array(), evicted = Json::array(), triggers = Json::array(), logged = Json::object();
  for (const Attempt& attempt : trace.attempts()) attempts.push_back(AttemptJson(attempt));
  for (const auto& [first, last] : trace.evicted()) evicted.push_back({first, last});
  for (const Pin& pin : trace.pins()) triggers.push_back(TriggerJson(pin, trace.rank()));
  const Attempt& latest = trace.attempts().back();
  const std::optional<int64_t> idle = latest.IdleSeconds();
  for (const auto& [name, value] : overview.last_logged) logged[name] = NumberJson(value);
  Json pinned = Json::array();
  for (const Pin& pin : trace.pinned_findings()) pinned.push_back(TriggerJson(pin, trace.rank()));
  Json json = {{"ending", EndingJson(overview.ending)},
               {"path", trace.path()},
               {"steps", trace.steps().size()},
               {"first_step", trace.steps().empty() ? Json() : Json(trace.steps().front())},
               {"last_step", trace.steps().empty() ? Json() : Json(trace.steps().back())},
               {"has_initial", trace.has_initial()},
               {"synthetic", trace.is_synthetic()},
               {"evicted", evicted},
               {"state", Name(latest.state)},
               {"finished", latest.finished()},
               {"threads", ThreadsJson(latest.threads)},
               {"idle_seconds", idle ? Json(*idle) : Json()},
               {"triggers", triggers},
               {"pinned_findings", pinned},
               {"interrupted", overview.interrupted},
               {"rank", trace.rank()},
               {"ops", overview.ops},
               {"tensors", overview.tensors},
               {"bytes", trace.bytes()},
               {"logged", logged},
               {"overflows", overview.overflows},
               {"skipped_steps", overview.skipped_steps},
               {"dropped", overview.dropped},
               {"thinned", overview.thinned},
               {"gaps", GapsJson(trace.gaps())},
               {"attempts", attempts}};
  AddJobJson(overview.job, trace.rank(), json);
  PrintJson(json);
}

void PrintKeyValues(std::string_view title, const KeyValues& pairs) {
  if (pairs.empty()) return;
  PrintLine();
  PrintLine(title);
  Table table({"", ""});
  for (const auto& [key, value] : pairs) table.Add({key, value.empty() ? "(none)" : value});
  table.Print("  ");
}

// Keeps the first few facts of each kind.
void Abridge(KeyValues& facts) {
  std::map<std::string, size_t> totals, seen;
  for (const auto& [kind, text] : facts) ++totals[kind];
  KeyValues kept;
  for (auto& [kind, text] : facts) {
    const size_t number = seen[kind]++;
    if (number < kMostOfOneKind) kept.emplace_back(kind, std::move(text));
    if (number == kMostOfOneKind) kept.emplace_back(kind, fmt::format("and {} more", totals[kind] - number));
  }
  facts = std::move(kept);
}

void PrintLogged(const Overview& overview, bool all) {
  KeyValues logged;
  for (const auto& [name, value] : overview.last_logged) logged.emplace_back(name, FormatNumber(value));
  if (!all && logged.size() > kMostLogged) {
    std::ranges::stable_partition(logged, [](const auto& entry) {
      return entry.first == "loss" || entry.first == "lr" || entry.first == kGradientNorm;
    });
    const std::string more = fmt::format("and {} more", logged.size() - kMostLogged);
    logged.resize(kMostLogged);
    logged.emplace_back("...", more);
  }
  PrintKeyValues("Last logged", logged);
}

void PrintForPeople(const Trace& trace, Overview& overview, bool all) {
  const Attempt& latest = trace.attempts().back();
  PrintLine(fmt::format("{}: {} ({}), {}{}{}", trace.path(), Counted(trace.steps().size(), "step"),
                        FormatSteps(trace.steps()), Verdict(latest, overview.interrupted),
                        trace.is_synthetic() ? ", SYNTHETIC" : "", trace.gaps().empty() ? "" : ", DAMAGED"));
  if (trace.rank_count() > 1 && overview.ending.outcome == Outcome::kException) PrintLine(overview.ending.Describe());
  for (const std::string& verdict : JobVerdicts(overview.job)) PrintLine(verdict);
  KeyValues facts;
  for (size_t i = 1; i < latest.threads.size(); ++i)
    facts.emplace_back("other thread", DescribePosition(latest.threads[i]));
  if (!latest.write_error.empty()) facts.emplace_back("fault", latest.write_error);
  for (const auto& [title, pins] : {std::pair("pinned", trace.pinned_findings()), std::pair("trigger", trace.pins())}) {
    for (const Pin& pin : pins) {
      facts.emplace_back(title,
                         fmt::format("{} in step {}{}{}", pin.reason, FormatStep(pin.step),
                                     trace.attempts().size() > 1 ? fmt::format(" of attempt {}", pin.attempt) : "",
                                     pin.tensor.empty() ? "" : ", in " + pin.tensor));
    }
  }
  if (!trace.evicted().empty()) {
    facts.emplace_back("evicted", NameSteps(FormatRanges(trace.evicted())) + ", to stay within the budget");
  }
  for (const Gap& gap : trace.gaps()) facts.emplace_back("damage", gap.Describe());
  for (const auto& [what, count] : overview.dropped) facts.emplace_back("dropped", fmt::format("{}: {}", what, count));
  for (const auto& [pass, calls] : overview.thinned)
    facts.emplace_back("left out",
                       fmt::format("{} of '{}' passes, with no new NaN or Inf", Counted(calls, "call"), pass));
  if (overview.overflows > 0)
    facts.emplace_back("overflows", Counted(overview.overflows, "report") + " from the device");
  if (!overview.skipped_steps.empty()) {
    facts.emplace_back("skipped", Counted(overview.skipped_steps.size(), "update") + ", by the gradient scaler");
  }
  if (const std::vector<uint32_t>& ranks = overview.job.roster.ranks; trace.rank_count() > 1) {
    facts.emplace_back(
        "ranks", fmt::format("{} (this is rank {})", FormatSteps(std::vector<int64_t>(ranks.begin(), ranks.end())),
                             trace.rank()));
  }
  DescribeOtherRanks(overview.job, trace.rank(), facts);
  facts.emplace_back("last step", fmt::format("{}, {}, {} with values kept", Counted(overview.ops, "op"),
                                              Counted(overview.tensors, "tensor"), overview.tensors_kept));
  facts.emplace_back("size", fmt::format("{}, of which values {}", FormatByteSize(trace.bytes()),
                                         FormatByteSize(overview.bytes[FileKind::kValues])));
  if (!all) Abridge(facts);
  const size_t earlier = all ? 0 : trace.attempts().size() - std::min(trace.attempts().size(), kMostAttempts);
  if (earlier > 0) facts.emplace_back("attempts", fmt::format("{} before these", earlier));
  for (const Attempt& attempt : std::span(trace.attempts()).subspan(earlier)) {
    facts.emplace_back(
        fmt::format("attempt {}", attempt.number),
        fmt::format(
            "{}{}, {}{}", attempt.job != latest.job ? "an earlier job, " : "", NameSteps(FormatSteps(attempt.steps)),
            &attempt == &latest ? std::string(Name(attempt.state)) : Verdict(attempt, false),
            attempt.info ? fmt::format(", started {} by {}", FormatTime(attempt.info->started_ns), attempt.info->writer)
                         : ""));
  }
  PrintKeyValues("Run", facts);
  PrintLogged(overview, all);
  if (!all) {
    PrintLine();
    return PrintLine("With --all, this has every attempt, the recorder's options and the environment.");
  }
  if (!latest.info) return;
  PrintKeyValues("Options", latest.info->options);
  PrintKeyValues("Environment", latest.info->environment);
}

Result<Exit> Info(const InfoArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(arguments.path, OptionsOf(arguments)));
  Overview overview = Survey(trace);
  {
    Progress progress("ranks");
    STEPTAPE_ASSIGN(overview.job, SurveyJob(arguments.path, OptionsOf(arguments), progress.callback()));
  }
  if (arguments.json || trace.rank_count() > 1) {
    STEPTAPE_ASSIGN(overview.ending, ReadJobEnding(arguments.path, OptionsOf(arguments)));
  }
  if (arguments.json) {
    PrintAsJson(trace, overview);
  } else {
    PrintForPeople(trace, overview, arguments.all);
  }
  return Exit::kClean;
}

}  // namespace

Command InfoCommand() {
  Command command = {.name = "info",
                     .purpose = "Describe a run: whether it is running, where it stopped, its steps and triggers",
                     .examples =
                         "  steptape info run\n"
                         "  steptape info run --json"};
  auto& to = command.Runs(Info);
  AddTrace(command, to);
  command.Add("--all", to.all, "Also every attempt, trigger and logged number, the options and the environment");
  return command;
}

}  // namespace steptape::cli
