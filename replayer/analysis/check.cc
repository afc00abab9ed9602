#include "replayer/analysis/check.h"

#include <algorithm>
#include <map>
#include <numeric>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/timeline/timeline.h"

namespace steptape {
namespace {

Result<std::vector<Rule>> DefaultRules() {
  std::vector<Rule> rules;
  for (const char* text : {"overflow", "inf", "nan"}) {
    STEPTAPE_ASSIGN(Rule rule, ParseRule(text));
    rules.push_back(std::move(rule));
  }
  return rules;
}

bool IsAboutInitialValues(const Rule& rule) { return rule.evaluator.condition() == Condition::kInitialization; }

// Checks one rank, and adds what it finds to a report.
class RankCheck {
 public:
  RankCheck(Trace& trace, const CheckOptions& options, bool users_rules, CheckReport& report)
      : trace_(trace),
        options_(options),
        users_rules_(users_rules),
        report_(report),
        timeline_(trace, PreviousValues::kAllTensors) {
    for (size_t i = 0; i < report.rules.size(); ++i) {
      const Rule& rule = report.rules[i];
      timeline_.watchpoints().Set(static_cast<int>(i), {rule.evaluator, [&rule](const Entry& entry, uint32_t slot) {
                                                          return rule.selector.Matches(entry.node->name, slot,
                                                                                       entry.node->kind);
                                                        }});
    }
  }

  Status Run() {
    for (const Gap& gap : trace_.gaps()) NoteMissing(gap.step, gap.Describe());
    if (const std::string missing = options_.steps.MissingFrom(trace_.StepsWithInitial()); !missing.empty()) {
      NoteMissing(std::nullopt, "the trace lacks steps " + missing);
    }
    if (trace_.steps().empty()) NoteMissing(std::nullopt, "the trace has no complete step");
    report_.unfinished |= !trace_.attempts().back().finished;

    // The initial state is where the first step starts, so asking for that step includes it.
    if (options_.steps.Contains(kInitialStep) ||
        (!trace_.steps().empty() && options_.steps.Contains(trace_.steps().front())))
      CheckInitialState();
    std::vector<int64_t> steps = trace_.steps();
    std::erase_if(steps, [this](int64_t step) { return !options_.steps.Contains(step); });
    const std::vector<bool> cleared = ClearByRollUps(steps);
    for (size_t i = 0; i < steps.size(); ++i) {
      if (options_.progress) options_.progress(i, steps.size());
      ++report_.steps_checked;
      report_.steps_rolled_up += cleared[i];
      if (!cleared[i]) STEPTAPE_TRY(CheckStep(steps[i]));
    }
    return {};
  }

 private:
  void CheckInitialState() {
    const std::shared_ptr<const Step>& initial = timeline_.step();
    for (size_t rule = 0; initial == nullptr && rule < report_.rules.size(); ++rule) {
      if (!IsAboutInitialValues(report_.rules[rule])) continue;
      report_.not_recorded.push_back(
          {rule, "", trace_.rank(), kInitialStep, 1, "the state before the first step was not recorded"});
      report_.incomplete = true;
    }
    Collect(timeline_.Recheck());
  }

  Status CheckStep(int64_t number) {
    const Result<std::vector<Hit>> hits = timeline_.RunWholeStep(number);
    if (!hits.ok()) {
      if (hits.error().code != ErrorCode::kDamaged) return hits.error();
      NoteMissing(number, hits.error().message);
      return {};
    }
    Collect(*hits);
    const Step& step = *timeline_.step();
    if (!step.incomplete.empty()) NoteMissing(number, "part of the step is lost: " + step.incomplete);
    for (const Event& event : step.events) {
      if (event.kind == EventKind::kLoss && event.name == kLostSteps)
        NoteMissing(number, "steps next to it were dropped: " + event.detail);
    }
    CollectUnclaimedOverflows(step);
    return {};
  }

  // A report that no tensor stands for is still an overflow: its op has no outputs, or was not recorded.
  void CollectUnclaimedOverflows(const Step& step) {
    for (size_t rule = 0; rule < report_.rules.size(); ++rule) {
      const Selector& selector = report_.rules[rule].selector;
      if (report_.rules[rule].evaluator.condition() != Condition::kOverflow) continue;
      for (const uint32_t position : step.overflowed) {
        const Entry& op = step.layout->entries()[position];
        if (op.node->outputs > 0 || !selector.Matches(op.node->name, 0, op.node->kind)) continue;
        AddFinding({rule, Tensor(step, op, 0).place(), {}, {.hit = true}});
      }
      if (selector.text() != "*") continue;
      for (const Event& report : step.unmatched_overflows) {
        Place place;
        place.step = step.number;
        place.attempt = step.segment.attempt;
        place.rank = step.segment.rank;
        place.tensor = fmt::format("(unrecorded op, stream {} task {})", report.stream, report.task);
        AddFinding({rule, std::move(place), {}, {.hit = true}});
      }
    }
  }

  void Collect(const std::vector<Hit>& hits) {
    for (const Hit& hit : hits) {
      const auto rule = static_cast<size_t>(hit.watchpoint);
      if (hit.verdict.error_code != kErrorNotRecorded) {
        AddFinding(
            {rule, listed_ < options_.max_hits ? hit.tensor.place() : Place(), hit.tensor.row().summary, hit.verdict});
      } else if (hit.why_not_recorded != hit.step->incomplete) {  // That is reported once, for the whole step.
        Note(rule, hit.tensor.name(), hit.step->number, hit.why_not_recorded);
        report_.incomplete |= users_rules_;
      }
    }
  }

  void AddFinding(Finding finding) {
    ++report_.hit_counts[finding.rule];
    if (listed_++ < options_.max_hits) report_.hits.push_back(std::move(finding));
  }

  void NoteMissing(std::optional<int64_t> step, const std::string& reason) {
    Note(std::nullopt, "", step, reason);
    report_.incomplete = true;
  }

  void Note(std::optional<size_t> rule, const std::string& tensor, std::optional<int64_t> step,
            const std::string& reason) {
    const auto [entry, added] = noted_.try_emplace({rule, rule ? tensor : reason}, report_.not_recorded.size(), step);
    auto& [index, last_step] = entry->second;
    if (added) report_.not_recorded.push_back({rule, tensor, trace_.rank(), step, 0, reason});
    if (step && (added || last_step != step)) ++report_.not_recorded[index].steps;
    last_step = step;
  }

  bool IsClean(const RollUp& rollup) const {
    if (rollup.losses > 0) return false;
    return std::ranges::none_of(report_.rules, [&](const Rule& rule) {
      if (IsAboutInitialValues(rule)) return false;
      if (rule.evaluator.condition() == Condition::kOverflow) return rollup.overflows > 0;
      return std::ranges::any_of(rollup.rows, [&](const RollUpRow& row) {
        const Envelope envelope = {row.nan > 0,
                                   row.inf > 0,
                                   row.min.value,
                                   row.max.value,
                                   row.lowest_abs_mean.value,
                                   row.highest_abs_mean.value};
        return (row.skipped > 0 || rule.evaluator.MayReport(envelope)) &&
               rule.selector.Matches(row.name, row.slot, row.kind);
      });
    });
  }

  std::vector<bool> ClearByRollUps(const std::vector<int64_t>& steps) {
    std::vector<bool> cleared(steps.size());
    if (!options_.use_rollups || !trace_.gaps().empty()) return cleared;
    const auto index_from = [&](int64_t step) -> size_t {
      return std::ranges::lower_bound(steps, step) - steps.begin();
    };
    const auto wanted = [&](int64_t first, int64_t last) {
      for (size_t i = index_from(first); i < steps.size() && steps[i] <= last; ++i) {
        if (!cleared[i]) return true;
      }
      return false;
    };
    trace_.ForEachRollUp(wanted, [&](const RollUp& rollup, const std::vector<int64_t>& covered) {
      if (!IsClean(rollup)) return;
      for (const int64_t step : covered) {
        if (const size_t i = index_from(step); i < steps.size() && steps[i] == step) cleared[i] = true;
      }
    });
    return cleared;
  }

  Trace& trace_;
  const CheckOptions& options_;
  const bool users_rules_;
  CheckReport& report_;
  Timeline timeline_;
  uint64_t listed_ = 0;
  // By rule and tensor, or by reason: where it is in the report, and the last step counted.
  std::map<std::pair<std::optional<size_t>, std::string>, std::pair<size_t, std::optional<int64_t>>> noted_;
};

void MarkMatchedRules(Trace& trace, const std::vector<Rule>& rules, std::vector<bool>& matched) {
  if (std::ranges::count(matched, false) == 0) return;
  trace.ForEachDistinctStep([&](const Step& step) {
    for (const Entry& entry : step.layout->entries()) {
      for (size_t rule = 0; rule < rules.size(); ++rule) {
        for (uint32_t slot = 0; !matched[rule] && slot < std::max(entry.node->outputs, 1U); ++slot) {
          matched[rule] = rules[rule].selector.Matches(entry.node->name, slot, entry.node->kind);
        }
      }
    }
  });
}

void NoteMissingRanks(const Trace& trace, CheckReport& report) {
  const std::optional<SegmentInfo>& info = trace.attempts().back().info;
  if (!info || info->world_size <= report.ranks.size()) return;
  report.not_recorded.push_back(
      {std::nullopt, "", trace.rank(), std::nullopt, 0,
       fmt::format("the run had {} ranks, and the trace holds {}", info->world_size, report.ranks.size())});
  report.incomplete = true;
}

}  // namespace

uint64_t CheckReport::hit_count() const { return std::accumulate(hit_counts.begin(), hit_counts.end(), uint64_t{0}); }

Result<CheckReport> Check(const std::string& path, CheckOptions options) {
  CheckReport report;
  const bool users_rules = !options.rules.empty();
  STEPTAPE_ASSIGN(report.rules, users_rules ? std::move(options.rules) : DefaultRules());
  report.hit_counts.resize(report.rules.size());
  STEPTAPE_ASSIGN(Trace first, Trace::Open(path, options.trace));
  report.ranks = options.trace.rank ? std::vector{first.rank()} : first.ranks();
  if (!options.trace.rank) NoteMissingRanks(first, report);

  const auto for_each_rank = [&](const std::function<Status(Trace&)>& visit) -> Status {
    STEPTAPE_TRY(visit(first));
    for (size_t i = 1; i < report.ranks.size(); ++i) {
      TraceOptions other = options.trace;
      other.rank = report.ranks[i];
      STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, other));
      STEPTAPE_TRY(visit(trace));
    }
    return {};
  };

  std::vector<bool> matched;
  for (const Rule& rule : report.rules) matched.push_back(rule.selector.text() == "*");
  if (std::ranges::count(matched, false) > 0) {
    STEPTAPE_TRY(for_each_rank([&](Trace& trace) {
      MarkMatchedRules(trace, report.rules, matched);
      return Status();
    }));
  }
  for (size_t rule = 0; rule < matched.size(); ++rule) {
    if (matched[rule] || first.steps().empty()) continue;
    return Within(fmt::format("rule '{}'", report.rules[rule].text),
                  first.UnknownName(report.rules[rule].selector.text()));
  }

  STEPTAPE_TRY(for_each_rank([&](Trace& trace) {
    const auto listed_before = std::ssize(report.hits);
    Status status = RankCheck(trace, options, users_rules, report).Run();
    std::inplace_merge(report.hits.begin(), report.hits.begin() + listed_before, report.hits.end(),
                       [](const Finding& a, const Finding& b) { return a.place.step < b.place.step; });
    if (report.hits.size() > options.max_hits) report.hits.resize(options.max_hits);
    return status;
  }));
  return report;
}

}  // namespace steptape
