#include "replayer/analysis/check/check.h"

#include <algorithm>
#include <csignal>
#include <filesystem>
#include <map>
#include <thread>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/findings/table.h"
#include "replayer/rerun/plan.h"
#include "replayer/trace/source_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/report_json.h"
#include "tools/terminal/describe.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct CheckArguments : TraceArguments, RuleArguments, RecomputeArguments, ClusterArguments {
  std::optional<uint32_t> max_hits;
  bool follow = false;
};

constexpr uint64_t kLinesForPeople = 10;

std::string Evidence(const Finding& hit, const Rule& rule) { return DescribeHit(rule, hit.verdict, hit.summary); }

// The flags that lead another command to the place's rank and attempt.
std::string SelectionOf(const Place& place, const CheckReport& report, const CheckArguments& arguments) {
  return ((report.ranks.size() > 1 || arguments.rank) && !place.whole ? fmt::format(" --rank {}", place.rank) : "") +
         (arguments.attempt || report.has_several_attempts() ? fmt::format(" --attempt {}", place.attempt) : "");
}

void SuggestShow(const Place& place, const CheckReport& report, const CheckArguments& arguments) {
  if (place.step == kInitialStep) return;
  PrintLine();
  PrintLine(fmt::format("To see it build up: steptape show {} {}{}{}", ShellQuoted(arguments.path),
                        ShellQuoted(place.tensor), place.call > 0 ? fmt::format(" --call {}", place.call) : "",
                        SelectionOf(place, report, arguments)));
}

// Only for a step that whoever gets the file could rerun, and not for such a file itself.
void SuggestExtract(const Place& place, const CheckReport& report, const CheckArguments& arguments) {
  std::error_code unreadable;
  if (arguments.ray || std::filesystem::is_regular_file(arguments.path, unreadable)) return;
  Result<Trace> trace =
      Trace::Open(arguments.path, {.rank = place.rank, .attempt = place.attempt, .trust_index_from = 0});
  if (!trace.ok()) return;
  const Result<std::shared_ptr<const Step>> step = trace->Load(place.step);
  if (!step.ok() || (*step)->segment.attempt != place.attempt || !LoadRecipe(**step).ok()) return;
  PrintLine(fmt::format("To send the step:   steptape extract {0}{1} --step {2} -o step-{2}.tape",
                        ShellQuoted(arguments.path), SelectionOf(place, report, arguments), place.step));
}

void PrintDiagnoses(const CheckReport& report, const CheckArguments& arguments, uint64_t listed) {
  const std::vector<Diagnosis>& all = report.diagnoses;
  for (size_t i = 0; i < std::min<uint64_t>(std::max<uint64_t>(listed, 1), all.size()); ++i) {
    const Place& place = all[i].place;
    if (i > 0) PrintLine();
    PrintLine(Headline(all[i], report, /*first=*/i == 0));
    for (const std::string& line : DescribeOpWithCode(place)) PrintLine("  " + line);
    const std::string message = MessageWithRemedy(all[i]);
    for (const std::string_view line : Split(message, "\n")) PrintLine("  " + std::string(line));
  }
  if (all.size() > std::max<uint64_t>(listed, 1)) {
    PrintLine();
    PrintLine(fmt::format("And {} more (see --max-hits).", all.size() - std::max<uint64_t>(listed, 1)));
  }
  if (all.front().symptom == Symptom::kException) return SuggestExtract(all.front().place, report, arguments);
  if (all.front().place.tensor.starts_with('(')) return;
  SuggestShow(all.front().place, report, arguments);
  PrintLine(fmt::format("To follow it back:  steptape why {}{}", ShellQuoted(arguments.path), Selection(arguments)));
  SuggestExtract(all.front().place, report, arguments);
}

void PrintHits(const CheckReport& report, const CheckArguments& arguments, uint64_t listed) {
  const Finding& first = report.hits.front();
  const Place& place = first.place;
  const bool several_ranks = report.ranks.size() > 1;
  PrintLine(Headline(report));
  if (!place.op_type.empty() || !place.source.empty()) {
    PrintLine(fmt::format("It was first seen in the {} phase, after {}{}.", Name(place.phase),
                          place.op_type.empty() ? "the op" : place.op_type, ShortSource(" at ", place.source)));
  }
  PrintLine();
  Table table({">STEP", ">RANK", "TENSOR", ">CALL", "CONDITION", "EVIDENCE"});
  for (const Finding& hit : std::span(report.hits).first(std::min<size_t>(listed, report.hits.size()))) {
    const Rule& rule = report.rules[hit.rule];
    table.Add({FormatStep(hit.place.step),
               hit.place.whole ? "whole"
               : several_ranks ? std::to_string(hit.place.rank)
                               : "",
               hit.place.tensor, hit.place.call > 0 ? std::to_string(hit.place.call) : "",
               std::string(Name(rule.evaluator.condition())), Evidence(hit, rule)});
  }
  table.Print("  ");
  if (report.hit_count() > listed)
    PrintLine(fmt::format("  and {} more (see --max-hits)", report.hit_count() - listed));
  if (report.rules.size() > 1) {
    PrintLine();
    Table counts({">HITS", "RULE"});
    for (size_t i = 0; i < report.rules.size(); ++i)
      counts.Add({std::to_string(report.hit_counts[i]), report.rules[i].text});
    counts.Print("  ");
  }
  if (first.summary.count == 0) return;
  SuggestShow(place, report, arguments);
  SuggestExtract(place, report, arguments);
}

void PrintNotRecorded(const CheckReport& report, uint64_t most) {
  PrintLine();
  PrintLine("Not recorded, so not checked:");
  for (const NotRecorded& missing :
       std::span(report.not_recorded).first(std::min<size_t>(most, report.not_recorded.size()))) {
    PrintLine("  " + Describe(missing, report));
  }
  if (report.not_recorded.size() > most)
    PrintLine(fmt::format("  and {} more (see --max-hits)", report.not_recorded.size() - most));
}

void PrintTriggers(const CheckReport& report) {
  constexpr size_t kMostLines = 3;
  for (const auto& [rank, pin] : std::span(report.triggers).first(std::min(kMostLines, report.triggers.size()))) {
    PrintLine(fmt::format("Trigger '{}' fired in step {} of attempt {}{}{}.", pin.reason, FormatStep(pin.step),
                          pin.attempt, report.ranks.size() > 1 ? fmt::format(" on rank {}", rank) : "",
                          pin.tensor.empty() ? "" : ", in " + pin.tensor));
  }
  if (report.triggers.size() > kMostLines) PrintLine("steptape info lists more triggers.");
}

void PrintForPeople(const CheckReport& report, const CheckArguments& arguments, uint64_t listed) {
  for (const std::string& sentence : report.ending.sentences) PrintLine(sentence);
  if (!report.diagnoses.empty()) {
    PrintDiagnoses(report, arguments, listed);
  } else if (!report.hits.empty()) {
    PrintHits(report, arguments, listed);
  } else if (report.hit_count() > 0) {
    PrintLine(Headline(report));
  } else {
    std::vector<std::string> checked;
    checked.reserve(report.rules.size());
    for (const Rule& rule : report.rules) checked.push_back(rule.text);
    for (const FindingKind& kind : report.rules.empty() ? FindingKinds() : std::span<const FindingKind>())
      checked.emplace_back(kind.name);
    PrintLine(Headline(report));
    PrintLine("Checked: " + Join(checked, report.rules.empty() ? ", " : "; "));
  }
  for (const std::string& note : report.notes) PrintLine(note);
  PrintTriggers(report);
  if (!report.not_recorded.empty()) PrintNotRecorded(report, std::max(listed, kLinesForPeople));
  if (const std::string earlier = DescribeEarlierJobs(report, arguments.path); !earlier.empty()) PrintLine(earlier);
  if (report.ranks.size() > 1 && !report.finished()) PrintLine("If the job hangs or hung, steptape info says where.");
}

// One line for each step and rule, so that a NaN that reaches every tensor does not fill the screen.
void PrintNews(const CheckReport& report) {
  for (const Diagnosis& found : report.diagnoses) {
    PrintLine(fmt::format("{}: {} in {}{}. {}", DescribeWhen(found.place, found.when, report), Title(found.symptom),
                          found.place.tensor, ShortSource(" at ", found.place.source), MessageWithRemedy(found)));
  }
  const auto group_of = [](const Finding& hit) { return std::tuple(hit.when, hit.place.rank, hit.rule); };
  std::map<std::tuple<int64_t, uint32_t, size_t>, std::pair<const Finding*, uint64_t>> groups;
  for (const Finding& hit : report.hits) ++groups.try_emplace(group_of(hit), &hit, 0).first->second.second;
  for (const auto& [key, group] : groups) {
    const auto& [first, count] = group;
    const Rule& rule = report.rules[first->rule];
    PrintLine(fmt::format("{}: {} in {}: {}{}", DescribeWhen(first->place, first->when, report),
                          Name(rule.evaluator.condition()), first->place.tensor, Evidence(*first, rule),
                          count > 1 ? fmt::format(" (and {} more)", count - 1) : ""));
  }
}

// The answer comes first, and each list is short enough to be read whole.
Json VerdictJson(const CheckReport& report, uint64_t hits, uint64_t others) {
  const Exit status = ExitOf(report);
  Json json = {{"verdict", status == Exit::kFindings ? "findings"
                           : status == Exit::kClean  ? "clean"
                                                     : "not_recorded"},
               {"summary", Headline(report)},
               {"not_recorded_count", report.not_recorded.size()},
               {"trigger_count", report.triggers.size()}};
  json.update(CheckJson(report, hits));
  for (Json* list : {&json["not_recorded"], &json["triggers"]}) {
    if (list->size() > others) list->erase(list->begin() + static_cast<ptrdiff_t>(others), list->end());
  }
  return json;
}

volatile std::sig_atomic_t stop_following = 0;

Result<CheckReport> FollowRun(const CheckArguments& arguments, CheckOptions options) {
  std::signal(SIGINT, [](int) {
    stop_following = 1;
    std::signal(SIGINT, SIG_DFL);
  });
  const auto print = [&](const CheckReport& news) {
    if (!arguments.json) return PrintNews(news);
    for (const ListedHit& hit : ListHits(news, news.hit_count())) PrintJson(HitJson(hit));
  };
  const auto wait = [] {
    if (stop_following != 0 || std::fflush(stdout) != 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(250));
    return true;
  };
  return Follow(arguments.path, std::move(options), {print, [](const std::string& warning) { Warn(warning); }, wait});
}

Result<Exit> Check(const CheckArguments& arguments) {
  CheckOptions options = {.trace = OptionsOf(arguments, arguments), .cluster = ClusterOf(arguments.path, arguments)};
  STEPTAPE_ASSIGN(options.rules, RulesOf(arguments));
  STEPTAPE_ASSIGN(options.steps, StepSet::Parse(arguments.steps));
  // A program that gives rules of its own wants all their hits.
  const bool lists_all = arguments.json && (arguments.follow || !options.rules.empty());
  const uint64_t listed = arguments.max_hits.value_or(lists_all ? options.max_hits : kLinesForPeople);
  // The verdict needs the first, and a follower's lines count them all.
  if (arguments.json || !arguments.follow) options.max_hits = arguments.follow ? listed : std::max<uint64_t>(listed, 1);
  Progress progress(arguments.ray ? "ranks" : "steps");
  if (!arguments.follow) options.progress = progress.callback();
  STEPTAPE_ASSIGN(const CheckReport report, arguments.follow ? FollowRun(arguments, std::move(options))
                                                             : steptape::Check(arguments.path, std::move(options)));
  progress.Clear();
  if (arguments.json) {
    PrintJson(VerdictJson(report, listed, std::max(listed, kLinesForPeople)));
  } else {
    PrintForPeople(report, arguments, listed);
  }
  return ExitOf(report);
}

}  // namespace

Command CheckCommand() {
  Command command = {.name = "check",
                     .purpose = "Find what went wrong in a recorded run, or evaluate watchpoints",
                     .examples =
                         "  steptape check run\n"
                         "  steptape check run --watch 'max_gt(param=1e4) on blocks.*'\n"
                         "  steptape check run --watch 'tensor_too_small(abs_mean_lt=1e-9) on gradients'\n"
                         "  steptape check run --follow\n"
                         "  steptape check run --rules rules.txt --steps 1000- --json",
                     .details = "A rule is CONDITION[(parameter=number, ...)] [on PATTERN]. The conditions are:\n" +
                                DescribeConditions()};
  auto& to = command.Runs(Check);
  AddTrace(command, to);
  AddRules(command, to);
  command.Add("--max-hits N", to.max_hits, "How many hits to list, and at least 10 of what is not recorded")
      .ByDefault("10, or 100000 with --json and rules");
  command.Add("--follow", to.follow, "Go on checking new steps until the run ends. JSON then comes line by line");
  AddRay(command, to).Excludes({"--follow"});
  AddRecompute(command, to);
  return command;
}

}  // namespace steptape::cli
