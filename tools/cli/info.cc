#include <fmt/chrono.h>

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/json.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {
namespace {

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
  std::vector<RankStatus> other_ranks;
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
  for (const uint32_t rank : trace.ranks()) {
    if (rank != trace.rank()) overview.other_ranks.push_back(trace.StatusOf(rank));
  }
  Progress progress("steps");
  trace.ForEachEvent([&](int64_t step, const Event& event) {
    progress.Update(std::max<int64_t>(step, 0), trace.steps().empty() ? 0 : trace.steps().back());
    if (event.kind == EventKind::kScalar) overview.last_logged[event.name] = event.value;
    if (event.name == kUpdateSkipped && event.value != 0) overview.skipped_steps.push_back(step);
    if (event.kind == EventKind::kOverflow) ++overview.overflows;
    if (event.kind == EventKind::kLoss) overview.dropped[event.name] += event.count;
  });
  return overview;
}

std::string FormatTime(int64_t ns) {
  return fmt::format("{:%Y-%m-%dT%H:%M:%SZ}", fmt::gmtime(static_cast<std::time_t>(ns / 1'000'000'000)));
}

// Whole seconds since a running attempt last began or finished an op.
std::optional<int64_t> IdleSeconds(const Attempt& attempt) {
  if (!attempt.may_be_running() || !attempt.last_active_ns) return std::nullopt;
  return std::max<int64_t>(std::time(nullptr) - *attempt.last_active_ns / 1'000'000'000, 0);
}

std::string Verdict(const Attempt& attempt, bool interrupted) {
  constexpr int64_t kSecondsWorthSaying = 3;
  if (attempt.finished()) {
    return !attempt.write_error.empty() ? "finished, but its last steps could not be written"
           : interrupted                ? "ended by an error in the last step"
                                        : "finished";
  }
  const int64_t idle = IdleSeconds(attempt).value_or(0);
  return fmt::format(
      "{}{}{}",
      attempt.state == RunState::kUnknown ? "running or dead (this file system has no locks)" : Name(attempt.state),
      attempt.threads.empty() ? "" : " " + DescribePosition(attempt.threads.front()),
      idle >= kSecondsWorthSaying ? fmt::format(", and has not moved for {} s", idle) : "");
}

Json AttemptJson(const Attempt& attempt) {
  Json json = {{"attempt", attempt.number},
               {"state", Name(attempt.state)},
               {"finished", attempt.finished()},
               {"steps", attempt.steps.size()},
               {"first_step", attempt.steps.empty() ? Json() : Json(attempt.steps.front())},
               {"last_step", attempt.steps.empty() ? Json() : Json(attempt.steps.back())},
               {"threads", ThreadsJson(attempt.threads)},
               {"last_active", attempt.last_active_ns ? Json(FormatTime(*attempt.last_active_ns)) : Json()},
               {"write_error", attempt.write_error.empty() ? Json() : Json(attempt.write_error)}};
  if (!attempt.info) return json;
  json["started"] = FormatTime(attempt.info->started_ns);
  json["run_id"] = attempt.info->run_id;
  json["world_size"] = attempt.info->world_size;
  json["writer"] = attempt.info->writer;
  json["options"] = KeyValuesJson(attempt.info->options);
  json["environment"] = KeyValuesJson(attempt.info->environment);
  return json;
}

void PrintAsJson(const Trace& trace, const Overview& overview) {
  Json attempts = Json::array(), evicted = Json::array(), triggers = Json::array(), logged = Json::object();
  for (const Attempt& attempt : trace.attempts()) attempts.push_back(AttemptJson(attempt));
  for (const auto& [first, last] : trace.evicted()) evicted.push_back({first, last});
  for (const Pin& pin : trace.pins()) triggers.push_back(TriggerJson(pin, trace.rank()));
  Json others = Json::array();
  for (const auto& [rank, attempt, pins] : overview.other_ranks) {
    others.push_back({{"rank", rank}, {"state", Name(attempt.state)}, {"threads", ThreadsJson(attempt.threads)}});
    for (const Pin& pin : pins) triggers.push_back(TriggerJson(pin, rank));
  }
  const Attempt& latest = trace.attempts().back();
  const std::optional<int64_t> idle = IdleSeconds(latest);
  for (const auto& [name, value] : overview.last_logged) logged[name] = NumberJson(value);
  PrintJson({{"path", trace.path()},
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
             {"interrupted", overview.interrupted},
             {"rank", trace.rank()},
             {"ranks", trace.ranks()},
             {"other_ranks", others},
             {"ops", overview.ops},
             {"tensors", overview.tensors},
             {"bytes", trace.bytes()},
             {"logged", logged},
             {"overflows", overview.overflows},
             {"skipped_steps", overview.skipped_steps},
             {"dropped", overview.dropped},
             {"gaps", GapsJson(trace.gaps())},
             {"attempts", attempts}});
}

void PrintKeyValues(std::string_view title, const KeyValues& pairs) {
  if (pairs.empty()) return;
  PrintLine();
  PrintLine(title);
  Table table({"", ""});
  for (const auto& [key, value] : pairs) table.Add({key, value.empty() ? "(none)" : value});
  table.Print("  ");
}

// Ranks that say the same share a line.
void DescribeOtherRanks(const std::vector<RankStatus>& ranks, KeyValues& facts) {
  constexpr size_t kMostLines = 16;
  std::map<std::string, std::vector<int64_t>> by_text;
  for (const auto& [rank, attempt, pins] : ranks) {
    const std::string trigger =
        pins.empty() ? "" : fmt::format("; trigger {} in step {}", pins[0].reason, FormatStep(pins[0].step));
    by_text[Verdict(attempt, false) + trigger].push_back(rank);
  }
  std::vector<std::pair<std::string, std::vector<int64_t>>> groups(by_text.begin(), by_text.end());
  std::ranges::stable_sort(groups, {},
                           [](const auto& group) { return group.second.size(); });  // The odd one out first.
  for (const auto& [text, numbers] : std::span(groups).first(std::min(kMostLines, groups.size()))) {
    facts.emplace_back("rank " + FormatSteps(numbers), text);
  }
  if (groups.size() > kMostLines) facts.emplace_back("other ranks", "see --json");
}

void PrintForPeople(const Trace& trace, Overview& overview) {
  const Attempt& latest = trace.attempts().back();
  PrintLine(fmt::format("{}: {} ({}), {}{}{}", trace.path(), Counted(trace.steps().size(), "step"),
                        FormatSteps(trace.steps()), Verdict(latest, overview.interrupted),
                        trace.is_synthetic() ? ", SYNTHETIC" : "", trace.gaps().empty() ? "" : ", DAMAGED"));
  KeyValues facts;
  for (size_t i = 1; i < latest.threads.size(); ++i)
    facts.emplace_back("other thread", DescribePosition(latest.threads[i]));
  if (!latest.write_error.empty()) facts.emplace_back("fault", latest.write_error);
  for (const Pin& pin : trace.pins()) {
    facts.emplace_back("trigger",
                       fmt::format("{} in step {}{}{}", pin.reason, FormatStep(pin.step),
                                   trace.attempts().size() > 1 ? fmt::format(" of attempt {}", pin.attempt) : "",
                                   pin.tensor.empty() ? "" : ", in " + pin.tensor));
  }
  if (!trace.evicted().empty()) {
    facts.emplace_back("evicted", fmt::format("steps {}, to stay within the budget", FormatRanges(trace.evicted())));
  }
  for (const Gap& gap : trace.gaps()) facts.emplace_back("damage", gap.Describe());
  for (const auto& [what, count] : overview.dropped) facts.emplace_back("dropped", fmt::format("{}: {}", what, count));
  if (overview.overflows > 0)
    facts.emplace_back("overflows", Counted(overview.overflows, "report") + " from the device");
  if (!overview.skipped_steps.empty()) {
    facts.emplace_back("skipped", Counted(overview.skipped_steps.size(), "update") + ", by the gradient scaler");
  }
  if (const std::vector<uint32_t> ranks = trace.ranks(); ranks.size() > 1) {
    facts.emplace_back(
        "ranks", fmt::format("{} (this is rank {})", FormatSteps(std::vector<int64_t>(ranks.begin(), ranks.end())),
                             trace.rank()));
  }
  DescribeOtherRanks(overview.other_ranks, facts);
  facts.emplace_back("last step", fmt::format("{}, {}, {} with values kept", Counted(overview.ops, "op"),
                                              Counted(overview.tensors, "tensor"), overview.tensors_kept));
  facts.emplace_back("size", fmt::format("{}, of which values {}", FormatByteSize(trace.bytes()),
                                         FormatByteSize(overview.bytes[FileKind::kValues])));
  for (const Attempt& attempt : trace.attempts()) {
    facts.emplace_back(
        fmt::format("attempt {}", attempt.number),
        fmt::format("steps {}, {}{}", FormatSteps(attempt.steps),
                    &attempt == &latest ? std::string(Name(attempt.state)) : Verdict(attempt, false),
                    attempt.info
                        ? fmt::format(", started {} by {}", FormatTime(attempt.info->started_ns), attempt.info->writer)
                        : ""));
  }
  PrintKeyValues("Run", facts);
  KeyValues logged;
  for (const auto& [name, value] : overview.last_logged) logged.emplace_back(name, FormatNumber(value));
  PrintKeyValues("Last logged", logged);
  if (!latest.info) return;
  PrintKeyValues("Options", latest.info->options);
  PrintKeyValues("Environment", latest.info->environment);
}

}  // namespace

Result<Exit> Info(const TraceArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(arguments.path, OptionsOf(arguments)));
  Overview overview = Survey(trace);
  if (arguments.json) {
    PrintAsJson(trace, overview);
  } else {
    PrintForPeople(trace, overview);
  }
  return Exit::kClean;
}

}  // namespace steptape::cli
