// The work is that of steptape/torch/_rerun/, which answers in JSON.
#include "core/errors.h"
#include "core/text.h"
#include "replayer/rerun/plan.h"
#include "replayer/trace/source_phrase.h"
#include "replayer/trace/step_phrase.h"
#include "schema/implied.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/json.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct RerunArguments : TraceArguments, RecomputeArguments {
  std::optional<std::string> steps;
  std::string dtype;
};

constexpr size_t kErrorsForPeople = 10;
constexpr size_t kMostChangedForPeople = 3;

void PrintErrors(const Json& errors) {
  PrintLine();
  PrintLine("The ops that add the most error, relative to the step in float64:");
  Table table({">ADDS", ">TOTAL", ">STEP", "TENSOR", "OP", "DTYPE", "SOURCE"});
  for (size_t i = 0; i < std::min(errors.size(), kErrorsForPeople); ++i) {
    const Json& op = errors[i];
    table.Add({FormatError(op["added"]), FormatError(op["error"]), op["step"].dump(), op["tensor"], op["op_type"],
               op["dtype"], ShortSource(op["source"].get<std::string>())});
  }
  table.Print("  ");
}

void PrintWrongKernels(const Json& kernels) {
  for (const Json& kernel : kernels) {
    PrintLine();
    PrintLine(fmt::format("{} is wrong, with an error of {}. It fuses:", kernel["tensor"].get<std::string>(),
                          FormatError(kernel["error"])));
    Table table({"OP", "MODULE", "SOURCE"});
    for (const Json& op : kernel["fused"])
      table.Add({op["op_type"], op["scope"], ShortSource(op["source"].get<std::string>())});
    table.Print("  ");
  }
}

void PrintForPeople(const Json& report) {
  const std::vector<int64_t> steps = report["steps"];
  const uint64_t verified = report["verified"], mismatched = report["mismatched"], unverified = report["unverified"];
  const std::string subject = fmt::format("{} {}", steps.size() > 1 ? "Steps" : "Step", FormatSteps(steps));
  const uint64_t close = report["close"], unchecked = report["unchecked"];
  const std::string are_close = close > 0 ? fmt::format(", {} close to float64", close) : "";
  if (mismatched > 0) {
    PrintLine(fmt::format("{} did not rerun {}: {} of {} differ.", subject,
                          report["wrong_kernels"].empty() ? "bit for bit" : "within rounding", mismatched,
                          Counted(verified + close + mismatched + unverified, "output")));
    const Place first = PlaceFrom(report["first"]);
    PrintLine(fmt::format("  The first is in {}.", DescribeWhere(first, false)));
    for (const std::string& line : DescribeOpWithCode(first)) PrintLine("  " + line);
    PrintLine("  " + report["message"].get<std::string>());
    if (!report["wrong_kernels"].empty()) PrintWrongKernels(report["wrong_kernels"]);
  } else if (unverified > 0) {
    PrintLine(fmt::format("{} could be rerun only in part: {} verified{}, and {} not.", subject,
                          Counted(verified, "output"), are_close, unverified));
    if (report["message"].is_string()) PrintLine("  " + report["message"].get<std::string>());
  } else if (close > 0) {
    PrintLine(
        fmt::format("{} reran within rounding: {} bit for bit{}.", subject, Counted(verified, "output"), are_close));
    PrintLine("Fused kernels round differently from their ops executed one by one.");
  } else {
    const bool is_whole = report["unsupported_ops"].empty();
    PrintLine(fmt::format("{} reran bit for bit{}: {} verified.", subject,
                          is_whole ? "" : ", as far as it could be executed", Counted(verified, "output")));
  }
  if (unchecked > 0) {
    PrintLine(fmt::format("{} of compiled kernels, such as random masks and partial sums, could not be compared.",
                          Counted(unchecked, "output")));
  }
  if (const int64_t from = report["from_step"]; from < steps.front()) {
    PrintLine(fmt::format("Its state was recomputed from step {} on.", from));
  }
  if (const std::vector<int64_t> cut = report["interrupted"]; !cut.empty()) {
    PrintLine(fmt::format("An exception cut {} short.", NameSteps(FormatSteps(cut))));
  }
  for (const Json& op : report["raised"]) {
    PrintLine(fmt::format(
        "In step {}, {} raised an exception, and {}", op["step"].dump(), op["op_type"].get<std::string>(),
        op["message"].is_null() ? "here it does not." : "so it does here: " + op["message"].get<std::string>()));
  }
  std::vector<std::string> changed;
  for (const auto& [name, count] : report["written_without_op"].items()) {
    if (changed.size() < kMostChangedForPeople)
      changed.push_back(EffectsOfType(name).Has(Effect::kPrimitive) ? "an input of " + name : name);
  }
  if (!changed.empty()) {
    PrintLine(fmt::format("Something that is no op wrote to these, so they are as recorded: {}{}", Join(changed, ", "),
                          report["written_without_op"].size() > changed.size() ? " and more (see --json)" : "."));
  }
  if (!report["unsupported_ops"].empty()) {
    PrintLine();
    PrintLine(fmt::format("{} could not be executed:", Counted(report["unsupported"], "op")));
    Table table({">COUNT", "OP", "OUTPUTS", "WHY"});
    for (const Json& op : report["unsupported_ops"]) {
      table.Add({op["count"].dump(), op["op_type"], op["bridged"] ? "as recorded" : "missing", op["reason"]});
    }
    table.Print("  ");
  }
  if (!report["environment"].empty()) {
    PrintLine();
    Table table({"ENVIRONMENT", "RECORDED", "HERE"});
    for (const Json& fact : report["environment"]) table.Add({fact["key"], fact["a"], fact["b"]});
    table.Print("  ");
  }
  if (!report["errors"].is_null()) PrintErrors(report["errors"]);
  if (const std::vector<std::string> types = report["without_float64"]; !types.empty()) {
    PrintLine("These have no kernel for float64, and are left out: " + Join(types, ", "));
  }
}

Result<Exit> Rerun(const RerunArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace, OpenTrace(arguments, {}, /*whole=*/false));
  STEPTAPE_ASSIGN(const std::vector<int64_t> steps, ChooseStepsToRerun(trace, arguments.steps));
  Worker worker(WorkerFor(arguments.path, arguments.checkpoints));
  STEPTAPE_ASSIGN(const Bytes answer, worker.Rerun(trace.rank(), arguments.attempt, steps, arguments.dtype));
  const Json report = Json::parse(answer);
  arguments.json ? PrintJson(report) : PrintForPeople(report);
  return report["mismatched"] > 0 ? Exit::kFindings : report["unverified"] > 0 ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace

Command RerunCommand() {
  Command command = {.name = "rerun",
                     .purpose = "Execute a step again from the trace alone, and verify every output",
                     .examples =
                         "  steptape rerun run --step 41200\n"
                         "  steptape rerun run --step 41200 --dtype float64\n"
                         "  steptape rerun run --step 41200 --state checkpoint-41000.pt"};
  auto& to = command.Runs(Rerun);
  AddTrace(command, to);
  command.Add("--step,--steps STEPS", to.steps, "One, or several like 5-8 or all")
      .ByDefault("the first trigger's, or the last");
  command.Add("--dtype DTYPE", to.dtype, "Execute it in this too, and rank the ops by the error that each adds")
      .OneOf({"float64"});
  AddState(command, to);
  return command;
}

}  // namespace steptape::cli
