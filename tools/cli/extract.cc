#include "replayer/rerun/extract.h"

#include "core/errors.h"
#include "core/text.h"
#include "replayer/rerun/plan.h"
#include "replayer/trace/step_phrase.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/json.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct ExtractArguments : TraceArguments, RecomputeArguments {
  std::optional<std::string> steps;
  std::string output;
  std::optional<std::string> op;
  std::optional<uint32_t> call;
  bool source = false;
};

void PrintDisclosure(const std::vector<std::string>& phrases) {
  PrintLine();
  PrintLine("Whoever gets it can read:");
  for (const std::string& phrase : phrases) PrintLine("  - " + phrase);
}

Result<Exit> ExtractOp(Trace& trace, const ExtractArguments& arguments, const std::string& op, int64_t number) {
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
  if (const auto calls = step->layout->Calls(op); !calls.empty() && calls.front()->node->outputs == 0) {
    return Invalid(
        "{} gave no tensor in step {}: it is a view or an optimizer, or it raised. Without --op, the whole step is "
        "extracted",
        op, number);
  }
  STEPTAPE_ASSIGN(const Tensor tensor, trace.Find(*step, op, arguments.call));
  STEPTAPE_TRY(LoadRecipe(*step));
  Worker worker(WorkerFor(arguments.path, arguments.checkpoints));
  STEPTAPE_ASSIGN(const Bytes answer, worker.WriteScript(tensor, arguments.output));
  const Json written = Json::parse(answer);
  if (arguments.json) {
    PrintJson(written);
    return Exit::kClean;
  }
  const std::string script = written["script"], inputs = written["inputs"];
  PrintLine(fmt::format("Wrote {} and {}. They need only PyTorch: python {}", script, inputs, ShellQuoted(script)));
  if (!written["verified"])
    PrintLine("The step did not rerun bit for bit up to this op, so they may not show what the run saw.");
  PrintDisclosure(written["discloses"]);
  return Exit::kClean;
}

Result<Exit> Extract(const ExtractArguments& arguments) {
  STEPTAPE_ASSIGN(Trace trace,
                  OpenTrace(arguments, {.recompute = true, .checkpoints = arguments.checkpoints}, /*whole=*/false));
  std::string wanted = arguments.steps.value_or("");
  if (!arguments.steps) {
    STEPTAPE_ASSIGN(const int64_t only, OnlyStep(trace, "extract"));
    wanted = FormatStep(only);
  }
  if (arguments.op) {
    STEPTAPE_ASSIGN(const int64_t number, ParseStep(wanted));
    return ExtractOp(trace, arguments, *arguments.op, number);
  }
  STEPTAPE_ASSIGN(const StepSet steps, StepSet::Parse(wanted));
  STEPTAPE_ASSIGN(const Extraction file, steptape::Extract(trace, steps, arguments.output, arguments.source));
  const bool rerunnable = file.why_not_rerunnable.empty();
  if (arguments.json) {
    PrintJson({{"output", arguments.output},
               {"steps", file.steps},
               {"bytes", file.bytes},
               {"rerunnable", rerunnable},
               {"why_not_rerunnable", rerunnable ? Json() : Json(file.why_not_rerunnable)},
               {"discloses", file.discloses}});
    return Exit::kClean;
  }
  PrintLine(fmt::format("Wrote {}: {}, {}.", arguments.output, NameSteps(FormatSteps(file.steps)),
                        FormatByteSize(file.bytes)));
  if (!steps.Contains(file.steps.front())) {
    PrintLine("Its state could not be recomputed here, so the steps that lead up to it from a snapshot are in it too.");
  }
  PrintLine(rerunnable ? fmt::format("It needs no other file: steptape rerun {} --step {}",
                                     ShellQuoted(arguments.output), file.steps.back())
                       : "It can be read, checked and compared, but " + file.why_not_rerunnable);
  PrintDisclosure(file.discloses);
  return Exit::kClean;
}

}  // namespace

Command ExtractCommand() {
  Command command = {
      .name = "extract",
      .purpose = "Write one file for a bug report: a step, and what reruns it",
      .examples =
          "  steptape extract run --step 41200 -o bug.tape\n"
          "  steptape extract run --step 41200 --op blocks.0.mlp/gelu-0 -o repro.py",
      .details = "To get the state that a rerunnable step began with, it executes the steps since the last snapshot."};
  auto& to = command.Runs(Extract);
  AddTrace(command, to);
  command.Add("--step,--steps STEPS", to.steps, "One, or several like 5-8").ByDefault("the trace's only step");
  AddOutput(command, "FILE", to.output, "A new file");
  command.Add("--op OP", to.op, "Write this op as a PyTorch script, FILE.py, with its inputs in FILE.pt");
  command.Add("--call N", to.call, "Which repeat within a step, from 0").Needs("--op");
  command.Add("--source", to.source, "Include the text of each op's source lines").Excludes({"--op"});
  AddState(command, to);
  return command;
}

}  // namespace steptape::cli
