#include <algorithm>

#include "core/errors.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/terminal.h"
#include "tools/cli/values.h"

namespace steptape::cli {
namespace {

void PrintTitle(const Tensor& tensor, std::string_view when) {
  const Node& node = tensor.node();
  const std::string& source = tensor.step().layout->SourceOf(tensor.entry());
  const size_t calls = tensor.step().layout->Calls(node.name).size();
  PrintLine(
      fmt::format("{}{}: {}{}{}", tensor.name(), when, node.type.empty() ? Name(node.kind) : node.type,
                  source.empty() ? "" : " at " + source,
                  calls > 1 ? fmt::format(", call {} of 0-{} (see --call)", tensor.entry().call, calls - 1) : ""));
}

void PrintSummary(const Tensor& tensor) {
  const Summary& summary = *tensor.summary();
  const std::string non_finite = DescribeNonFinite(summary);
  Table table({"", ""});
  table.Add({"tensor", fmt::format("{} {}", Name(tensor.row().dtype), FormatShape(tensor.shape()))});
  table.Add({"numbers", fmt::format("{} negative, {} zero, {} positive{}{}", summary.negative, summary.zero,
                                    summary.positive(), non_finite.empty() ? "" : ", ", non_finite)});
  if (summary.finite() > 0) {
    table.Add({"range", fmt::format("{} to {}", FormatNumber(summary.min), FormatNumber(summary.max))});
    table.Add({"mean", fmt::format("{} (std {}, abs mean {}, L2 {})", FormatNumber(summary.mean),
                                   FormatNumber(summary.deviation), FormatNumber(summary.abs_mean),
                                   FormatNumber(summary.l2()))});
  }
  if (const std::optional<Change>& change = tensor.row().change) {
    table.Add({"change", fmt::format("{} on average, at most {}", FormatNumber(change->abs_mean),
                                     FormatNumber(change->abs_max))});
  }
  std::vector<std::string> inputs;
  for (const Edge& edge : tensor.node().inputs) inputs.push_back(edge.tensor);
  if (!inputs.empty()) table.Add({"inputs", Join(inputs, ", ")});
  table.Add({"fingerprint", fmt::format("{:016x}", summary.fingerprint)});
  table.Print("  ");
}

Result<Exit> ShowStep(Trace& trace, const ShowArguments& arguments) {
  STEPTAPE_ASSIGN(const int64_t number, ParseStep(*arguments.step));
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
    if (wants_values || (tensor.has_values() && tensor.summary()->count <= kMostValuesUnasked)) {
      STEPTAPE_ASSIGN(json["values"], ValuesJson(tensor, ranges));
    }
    PrintJson(json);
    return Exit::kClean;
  }
  PrintTitle(tensor, " in step " + FormatStep(number));
  PrintSummary(tensor);
  PrintLine();
  if (tensor.has_values()) {
    STEPTAPE_TRY(PrintValues(tensor, ranges, /*abridge=*/!wants_values));
  } else {
    PrintLine("Values are not recorded: " + tensor.WhyNotRecorded());
  }
  return Exit::kClean;
}

std::vector<std::string> HistoryRow(const Tensor& tensor) {
  const std::string step = FormatStep(tensor.step().number);
  const Summary* summary = tensor.summary();
  if (summary == nullptr) return {step, "", "", "", "", "", "", "", "", "", "not recorded: " + tensor.WhyNotRecorded()};
  if (tensor.shape().empty() && summary->count == 1) {
    const double infinite = summary->positive_inf > 0 ? RollUpRow::kInfinity : -RollUpRow::kInfinity;
    return {step, FormatNumber(summary->inf() > 0 ? infinite : summary->max)};
  }
  const std::optional<Change>& change = tensor.row().change;
  return {step,
          "",
          FormatShape(tensor.shape()),
          FormatNumber(summary->min),
          FormatNumber(summary->max),
          FormatNumber(summary->mean),
          FormatNumber(summary->deviation),
          std::to_string(summary->zero),
          change ? FormatNumber(change->abs_mean) : "",
          tensor.has_values() ? "kept" : "",
          DescribeNonFinite(*summary)};
}

Result<Exit> ShowHistory(Trace& trace, const ShowArguments& arguments) {
  STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(arguments.steps));
  const std::vector<int64_t> present = trace.StepsWithInitial();
  std::vector<std::string> problems;
  if (const std::string missing = wanted.MissingFrom(present); !missing.empty())
    problems.push_back("the trace lacks steps " + missing);

  Table table({">STEP", ">VALUE", "SHAPE", ">MIN", ">MAX", ">MEAN", ">STD", ">ZEROS", ">CHANGE", "VALUES", "NOTE"});
  Json history = Json::array();
  std::shared_ptr<const Step> last_read, first_found;
  bool all_recorded = trace.gaps().empty();
  {
    Progress progress("steps");
    for (size_t i = 0; i < present.size(); ++i) {
      progress.Update(i, present.size());
      if (!wanted.Contains(present[i])) continue;
      const Result<std::shared_ptr<const Step>> step = trace.Load(present[i]);
      if (!step.ok()) {
        problems.push_back(step.error().message);
        continue;
      }
      last_read = *step;
      const Result<Tensor> tensor = FindTensor(*last_read, arguments.tensor, arguments.call);
      all_recorded = all_recorded && (tensor.ok() ? tensor->summary() != nullptr : last_read->incomplete.empty());
      if (!tensor.ok()) continue;
      if (first_found == nullptr) first_found = last_read;
      if (arguments.json) {
        history.push_back(TensorJson(*tensor));
      } else {
        table.Add(HistoryRow(*tensor));
      }
    }
  }
  for (const std::string& problem : problems) Warn(problem);
  if (last_read == nullptr)
    return MakeError(ErrorCode::kNotRecorded, "no step to show. The trace's steps are: {}", FormatSteps(trace.steps()));
  STEPTAPE_ASSIGN(const Tensor first,
                  trace.Find(first_found != nullptr ? *first_found : *last_read, arguments.tensor, arguments.call));
  if (arguments.json) {
    PrintJson({{"tensor", first.name()}, {"steps", history}});
  } else {
    PrintTitle(first, "");
    table.Print();
  }
  return all_recorded && problems.empty() ? Exit::kClean : Exit::kNotRecorded;
}

}  // namespace

Result<Exit> Show(const ShowArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace, OpenTrace(arguments));
  return arguments.step ? ShowStep(trace, arguments) : ShowHistory(trace, arguments);
}

}  // namespace steptape::cli
