#include <algorithm>
#include <cmath>
#include <filesystem>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "replayer/analysis/check/rollups.h"
#include "replayer/trace/step_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/terminal/describe.h"
#include "tools/terminal/terminal.h"
#include "tools/terminal/values.h"

namespace steptape::cli {
namespace {

struct ShowArguments : TraceArguments, RecomputeArguments {
  std::string tensor;
  std::optional<std::string> step;
  std::string steps = "all";
  std::optional<uint32_t> call;
  bool values = false;
  bool all = false;
  std::optional<std::string> slice;
};

Result<Exit> ShowStep(Trace& trace, const ShowArguments& arguments) {
  STEPTAPE_ASSIGN(const int64_t number, arguments.step ? ParseStep(*arguments.step)
                                                       : OnlyStep(trace, arguments.slice ? "--slice" : "--values"));
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
  STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, arguments.tensor, arguments.call));
  const bool wants_values = arguments.values || arguments.slice;
  if (tensor.summary() == nullptr || (wants_values && !tensor.has_values())) {
    if (arguments.json) PrintJson(TensorJson(tensor));
    return tensor.ReadValues().error();
  }
  STEPTAPE_ASSIGN(const std::vector<Range> ranges, ParseSlice(arguments.slice.value_or(""), tensor.shape()));
  if (arguments.json) {
    constexpr uint64_t kMostValuesUnasked = 100'000;
    Json json = TensorJson(tensor);
    if (wants_values || (tensor.summary()->count <= kMostValuesUnasked && tensor.has_values())) {
      STEPTAPE_ASSIGN(json["values"], ValuesJson(tensor, ranges));
      json["has_values"] = true;
      json["recomputed"] = !tensor.is_kept();
    }
    PrintJson(json);
    return Exit::kClean;
  }
  const size_t calls = step->layout->Calls(tensor.node().name).size();
  PrintLine(fmt::format("{} in step {}{}: {}", tensor.name(), FormatStep(number),
                        calls > 1 ? fmt::format(", call {} of 0-{} (see --call)", tensor.entry().call, calls - 1) : "",
                        TypeAndSource(tensor)));
  PrintSummary(tensor);
  PrintLine();
  if (tensor.has_values()) {
    STEPTAPE_TRY(PrintValues(tensor, ranges, /*abridge=*/!wants_values));
  } else {
    PrintLine("Values are not recorded: " + tensor.WhyNotRecorded());
  }
  return Exit::kClean;
}

// Every call, unless one is asked for: the one that went wrong is rarely the first.
std::vector<Tensor> CallsIn(const Step& step, const ShowArguments& arguments) {
  std::vector<Tensor> tensors;
  const auto [calls, slot] = step.layout->CallsAndSlot(arguments.tensor);
  for (const Entry* entry : calls) {
    if (arguments.call.value_or(entry->call) == entry->call && slot < entry->node->outputs)
      tensors.emplace_back(step, *entry, slot);
  }
  return tensors;
}

std::vector<std::string> HistoryRow(const Tensor& tensor) {
  const std::string step = FormatStep(tensor.step().number);
  const std::string call =
      tensor.step().layout->Calls(tensor.node().name).size() > 1 ? std::to_string(tensor.entry().call) : "";
  const Summary* summary = tensor.summary();
  if (summary == nullptr)
    return {step, call, "", "", "", "", "", "", "", "", "", "not recorded: " + tensor.WhyNotRecorded()};
  if (tensor.shape().empty() && summary->count == 1) {
    const double infinite = summary->positive_inf > 0 ? RollUpRow::kInfinity : -RollUpRow::kInfinity;
    return {step, call, FormatNumber(summary->inf() > 0 ? infinite : summary->max)};
  }
  const std::optional<Change>& change = tensor.row().change;
  return {step,
          call,
          "",
          FormatShape(tensor.shape()),
          FormatStatistic(*summary, summary->min),
          FormatStatistic(*summary, summary->max),
          FormatStatistic(*summary, summary->mean),
          FormatStatistic(*summary, summary->deviation),
          summary->lacks(Summary::kSignCounts) ? "?" : std::to_string(summary->zero),
          change ? (change->estimated ? "~" : "") + FormatNumber(change->abs_mean) : "",
          tensor.is_kept() ? "kept" : "",
          DescribeNonFinite(*summary)};
}

std::vector<std::string> HistoryRow(const RolledUp& entry) {
  const RollUpRow& row = entry.row;
  const bool finite = row.min.step != kNoStep;
  return {FormatRanges({&entry.steps, 1}),
          "",
          "",
          "",
          finite ? FormatNumber(row.min.value) : "",
          finite ? FormatNumber(row.max.value) : "",
          "",
          "",
          "",
          "",
          "",
          row.nan + row.inf == 0
              ? "roll-up"
              : fmt::format("roll-up: {} NaN, {} Inf, from step {}", row.nan, row.inf, row.first_non_finite_step)};
}

Json RollUpJson(const RolledUp& entry) {
  const RollUpRow& row = entry.row;
  Json json = {{"first_step", entry.steps.first},
               {"last_step", entry.steps.last},
               {"nan", row.nan},
               {"inf", row.inf},
               {"first_non_finite_step", row.nan + row.inf > 0 ? Json(row.first_non_finite_step) : Json()}};
  const auto add = [&](const std::string& name, const Extreme& found) {
    json[name] = NumberJson(found.step == kNoStep ? NAN : found.value);
    json[name + "_step"] = found.step == kNoStep ? Json() : Json(found.step);
  };
  add("min", row.min);
  add("max", row.max);
  add("lowest_abs_mean", row.lowest_abs_mean);
  add("highest_abs_mean", row.highest_abs_mean);
  return json;
}

Result<Exit> ShowHistory(Trace& trace, const ShowArguments& arguments) {
  STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(arguments.steps));
  const std::vector<int64_t> present = trace.StepsWithInitial();
  std::vector<std::string> problems;
  if (const std::string missing = wanted.MissingFrom(present); !missing.empty())
    problems.push_back("the trace lacks " + NameSteps(missing));

  Table table(
      {">STEP", ">CALL", ">VALUE", "SHAPE", ">MIN", ">MAX", ">MEAN", ">STD", ">ZEROS", ">CHANGE", "VALUES", "NOTE"});
  Json history = Json::array(), rollups = Json::array();
  const std::vector<RolledUp> evicted = EvictedHistory(trace, arguments.tensor, wanted);
  auto next_evicted = evicted.begin();
  const auto add_evicted_before = [&](int64_t step) {
    for (; next_evicted != evicted.end() && next_evicted->steps.first < step; ++next_evicted) {
      table.Add(HistoryRow(*next_evicted));
      rollups.push_back(RollUpJson(*next_evicted));
    }
  };
  std::shared_ptr<const Step> last_read, first_found;
  bool all_recorded = trace.gaps().empty();
  {
    Progress progress("steps");
    for (size_t i = 0; i < present.size(); ++i) {
      progress.Update(i, present.size());
      if (!wanted.Contains(present[i])) continue;
      add_evicted_before(present[i]);
      const Result<std::shared_ptr<const Step>> step = trace.Load(present[i]);
      if (!step.ok()) {
        problems.push_back(step.error().message);
        continue;
      }
      last_read = *step;
      if (!last_read->incomplete.empty() && std::exchange(all_recorded, false)) {
        problems.push_back(
            fmt::format("part of step {} is missing: {}", FormatStep(present[i]), last_read->incomplete));
      }
      for (const Tensor& tensor : CallsIn(*last_read, arguments)) {
        all_recorded = all_recorded && tensor.summary() != nullptr;
        if (first_found == nullptr) first_found = last_read;
        if (arguments.json) {
          history.push_back(TensorJson(tensor));
        } else {
          table.Add(HistoryRow(tensor));
        }
      }
    }
  }
  add_evicted_before(std::numeric_limits<int64_t>::max());
  for (const std::string& problem : problems) Warn(problem);
  std::string name = arguments.tensor, what = "from roll-ups alone";
  if (first_found != nullptr || evicted.empty()) {
    if (last_read == nullptr)
      return MakeError(ErrorCode::kNotRecorded, "no step to show. The trace's steps are: {}",
                       FormatSteps(trace.steps()));
    STEPTAPE_ASSIGN(const Tensor first,
                    trace.Find(first_found != nullptr ? *first_found : *last_read, arguments.tensor, arguments.call));
    name = first.name();
    what = TypeAndSource(first);
  }
  if (arguments.json) {
    PrintJson({{"tensor", name}, {"steps", history}, {"rollups", rollups}});
  } else {
    PrintLine(fmt::format("{}: {}", name, what));
    table.Print();
  }
  return all_recorded && problems.empty() ? Exit::kClean : Exit::kNotRecorded;
}

// One for each name: the call that FindTensor gives, or the one asked for.
std::vector<Tensor> MatchesIn(const Step& step, const Selector& selector, std::optional<uint32_t> call) {
  std::vector<Tensor> tensors;
  for (const Entry& entry : step.layout->entries()) {
    const Node& node = *entry.node;
    const size_t usual = step.layout->UsualCallOf(entry).call;
    for (uint32_t slot = 0; slot < node.outputs && entry.call == call.value_or(usual); ++slot) {
      if (selector.Matches(node.name, slot, node.kind)) tensors.emplace_back(step, entry, slot);
    }
  }
  return tensors;
}

// The steps that are asked for, or else the last in which the pattern matches.
Result<std::vector<int64_t>> StepsFor(Trace& trace, const Selector& selector, const ShowArguments& arguments) {
  if (arguments.step || arguments.steps != "all") {
    STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(arguments.step.value_or(arguments.steps)));
    return trace.Select(wanted);
  }
  const std::vector<int64_t> numbers = trace.StepsWithInitial();
  const auto last = std::find_if(numbers.rbegin(), numbers.rend(), [&](int64_t number) {
    const Result<std::shared_ptr<const Step>> step = trace.Load(number);
    return step.ok() && !MatchesIn(**step, selector, arguments.call).empty();
  });
  return std::vector(last, last + (last != numbers.rend() ? 1 : 0));
}

Result<Exit> ShowMatches(Trace& trace, const Selector& selector, const ShowArguments& arguments) {
  if (arguments.values || arguments.slice) return Invalid("--values and --slice need one tensor, and not a pattern");
  STEPTAPE_ASSIGN(const std::vector<int64_t> numbers, StepsFor(trace, selector, arguments));
  Table table({">STEP", "TENSOR", "SHAPE", ">NORM", ">MIN", ">MAX", ">MEAN", "NOTE"});
  Json tensors = Json::array();
  bool all_recorded = true;
  for (const int64_t number : numbers) {
    STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
    all_recorded &= step->incomplete.empty();
    for (const Tensor& tensor : MatchesIn(*step, selector, arguments.call)) {
      const Summary* s = tensor.summary();
      all_recorded &= s != nullptr;
      if (arguments.json) tensors.push_back(TensorJson(tensor));
      if (s == nullptr) {
        table.Add({FormatStep(number), tensor.name(), "", "", "", "", "", "not recorded: " + tensor.WhyNotRecorded()});
        continue;
      }
      table.Add({FormatStep(number), tensor.name(), FormatShape(tensor.shape()), FormatStatistic(*s, s->l2()),
                 FormatStatistic(*s, s->min), FormatStatistic(*s, s->max), FormatStatistic(*s, s->mean),
                 DescribeNonFinite(*s)});
    }
  }
  if (table.size() == 0)
    return MakeError(ErrorCode::kNotRecorded, "nothing in those steps matches '{}'", selector.text());
  if (arguments.json) {
    PrintJson({{"pattern", selector.text()}, {"tensors", tensors}});
  } else {
    std::move(table).PrintScreenful(arguments.all);
  }
  return all_recorded ? Exit::kClean : Exit::kNotRecorded;
}

Result<Exit> Show(const ShowArguments& arguments) {
  const Result<Selector> selector = Selector::Parse(arguments.tensor);
  const auto in_step = [&](const Step& step) { return !step.layout->CallsAndSlot(arguments.tensor).first.empty(); };
  const auto has_name = [&](Trace& rank) { return rank.FindStep(in_step).has_value(); };
  const auto has_matches = [&](Trace& rank) { return selector.ok() && rank.Has(*selector); };
  const auto has_it = [&](Trace& rank) { return has_name(rank) || has_matches(rank); };
  STEPTAPE_ASSIGN(Trace trace, OpenRankThat(has_it, arguments, arguments));
  if (has_matches(trace) && !has_name(trace)) return ShowMatches(trace, *selector, arguments);
  return arguments.step || arguments.values || arguments.slice ? ShowStep(trace, arguments)
                                                               : ShowHistory(trace, arguments);
}

}  // namespace

Command ShowCommand() {
  Command command = {.name = "show",
                     .purpose = "Show one tensor over time, or its values in one step",
                     .examples =
                         "  steptape show run loss\n"
                         "  steptape show run gradients\n"
                         "  steptape show run fc.weight --steps 100-120\n"
                         "  steptape show run fc.weight --step 3 --slice '0:2, -4:'"};
  auto& to = command.Runs(Show);
  AddTrace(command, to);
  command.Add("TENSOR", to.tensor, "NAME, NAME:SLOT for another output than the first, or a pattern as for ls");
  command.fill_in = [&to]() -> Status {
    std::error_code unknown;
    if (to.tensor.empty() && (to.path.empty() || std::filesystem::exists(to.path, unknown)))
      return Invalid("TENSOR is required. See steptape show --help");
    if (to.tensor.empty()) std::swap(to.tensor, to.path);
    return FillInTrace(to);
  };
  command.Add("--step STEP", to.step, "Show this step in full: a number, or initial");
  command.Add("--steps STEPS", to.steps, "The steps to list, like 0|5-8, 100- or 'every 50'")
      .ByDefault("all")
      .Excludes({"--step"});
  command.Add("--call N", to.call, "Which repeat within a step, from 0");
  command.Add("--values", to.values, "Print every value of one step").Excludes({"--steps"});
  command.Add("--slice SLICE", to.slice, "Print these values, written as for NumPy").Excludes({"--steps"});
  command.Add("--all", to.all, "List every match of a pattern, and not only a screenful");
  AddRecompute(command, to);
  return command;
}

}  // namespace steptape::cli
