#include <CLI/CLI.hpp>
#include <array>
#include <cstdio>
#include <functional>

#include "core/text.h"
#include "replayer/debugger/faults.h"
#include "tools/cli/terminal.h"
#include "tools/cli/verbs.h"
#include "tools/synth/scenario.h"

namespace steptape::cli {
namespace {

using Action = std::function<Result<Exit>()>;

// Declares a verb with the arguments that all share. Parsing it sets `action`.
template <typename Arguments>
std::pair<CLI::App*, Arguments*> AddVerb(CLI::App& app, Action& action, Result<Exit> (*run)(const Arguments&),
                                         const char* name, const char* description, const std::string& examples) {
  auto arguments = std::make_shared<Arguments>();
  CLI::App* verb = app.add_subcommand(name, description)->footer("Examples:\n" + examples);
  verb->add_option("TRACE", arguments->path,
                   "The trace's directory, its ranks' folders joined by ':', or a file that extract wrote")
      ->required()
      ->type_name("");
  verb->add_option("--rank", arguments->rank, "The rank to read")->type_name("N");
  verb->add_option("--attempt", arguments->attempt, "Read this attempt alone")->type_name("N");
  verb->add_flag("--json", arguments->json, "Print JSON");
  verb->callback([&action, run, arguments] { action = [run, arguments] { return run(*arguments); }; });
  return {verb, arguments.get()};
}

void AddState(CLI::App& verb, RecomputeArguments& to) {
  verb.add_option("--state", to.checkpoints, "A checkpoint whose tensors stand in for a snapshot; may be repeated")
      ->type_name("FILE")
      ->allow_extra_args(false)
      ->check(CLI::Validator(CLI::ExistingPath).description(""));
}

constexpr const char* kRecompute = "Execute rerunnable steps to get the values that were not kept";

void AddRecompute(CLI::App& verb, RecomputeArguments& to) {
  verb.add_flag("--recompute", to.recompute, kRecompute);
  AddState(verb, to);
}

void AddRules(CLI::App& verb, RuleArguments& to) {
  verb.add_option("--watch", to.rules, "A rule; may be repeated (default: none, for the default findings)")
      ->type_name("RULE")
      ->allow_extra_args(false);
  verb.add_option("--rules", to.rules_files, "A file with one rule a line")->type_name("FILE")->allow_extra_args(false);
  verb.add_option("--steps", to.steps, "The steps to check, like 0|5-8, 100- or 'every 50'")->type_name("STEPS");
}

CLI::Option* AddRay(CLI::App& verb, ClusterArguments& to) {
  return verb
      .add_option("--ray", to.ray, "Read each rank on the node of this Ray cluster that has it; local starts one")
      ->type_name("ADDRESS");
}

void AddRecord(CLI::App& app, Action& action) {
  auto to = std::make_shared<RecordArguments>();
  CLI::App* verb =
      app.add_subcommand("record", "Record a PyTorch script, unchanged")
          ->footer(
              "Examples:\n"
              "  steptape record -- python train.py --lr 3e-4\n"
              "  steptape record -o run --keep gradients --keep-steps 'every 100' -- python train.py\n"
              "  steptape record -o run --trigger nan --budget 2GiB -- python train.py\n"
              "  steptape record -o run --rerunnable -- python train.py\n"
              "  steptape record -o run -- torchrun --nproc-per-node 4 train.py\n\n"
              "The command takes over this process, so signals and the exit status are its own.\n"
              "Options also come from STEPTAPE_* variables, such as STEPTAPE_KEEP_STEPS, and from steptape.toml.");
  const auto add = [&](const char* flags, const char* option, const char* type, const char* description) {
    return verb->add_option(flags, to->options[option], description)->type_name(type)->allow_extra_args(false);
  };
  const auto add_one = [&](auto... arguments) {
    return add(arguments...)->multi_option_policy(CLI::MultiOptionPolicy::TakeLast)->expected(1);
  };
  const auto add_switch = [&](const char* flag, const char* option, const char* description) {
    verb->add_flag_callback(
        flag, [to, option] { to->options[option] = {"true"}; }, description);
  };
  add_one("-o,--output", "output", "TRACE", "The trace's directory (default: steptape-trace)");
  add_one("--config", "config", "FILE", "A TOML file of options (default: steptape.toml, if there is one)");
  add_one("--level", "level", "LEVEL", "ops or modules (default: ops, but modules on an accelerator)");
  add("--keep", "keep", "PATTERN", "Keep these tensors' values too; may be repeated");
  add_one("--keep-steps", "keep_steps", "STEPS", "The steps in which to keep them, like 0|5-8 or 'every 50'");
  add("--include", "include", "PATTERN", "Read only these tensors; may be repeated");
  add("--exclude", "exclude", "PATTERN", "Do not read these tensors; may be repeated");
  add_one("--every", "every", "N", "Record only every Nth step");
  add_one("--start-step", "start_step", "N", "The first step's number, for a run that resumes");
  add_one("--if-exists", "if_exists", "ACTION", "append an attempt to an existing trace (default), or error");
  add_one("--budget", "budget", "SIZE", "The most disk that each rank may use (default: 4GiB)");
  add("--trigger", "trigger", "RULE", "Pin the steps around this rule's hits, and keep tensors; may be repeated");
  add_one("--on-trigger", "on_trigger", "ACTION", "continue (default), or stop the script");
  add_switch("--trigger-sync", "trigger_sync",
             "Wait for the accelerator before each update, so that triggers fire in time");
  add_switch("--rerunnable", "rerunnable", "Record what it takes to execute each step again");
  add_one("--rerunnable-steps", "rerunnable", "STEPS", "The same for some steps, like 100-200, or from a 'trigger' on");
  add_one("--snapshot-every", "snapshot_every", "N",
          "Keep the state every Nth rerunnable step, or never for 0 (default: 50)");
  add_switch("--sync", "sync", "Make written steps survive a power cut");
  add_switch("--optimizer-temporaries", "optimizer_temporaries", "Record the optimizer op by op");
  add_switch("--strict", "strict", "Raise an error in the script if recording fails");
  verb->add_option("COMMAND", to->command, "What to run, after --")->required()->type_name("");
  verb->positionals_at_end();
  verb->callback([&action, to] { action = [to] { return Record(*to); }; });
}

void AddInfo(CLI::App& app, Action& action) {
  AddVerb(app, action, Info, "info", "Describe a run: whether it is running, where it stopped, its steps and triggers",
          "  steptape info run\n"
          "  steptape info run --json");
}

void AddLs(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Ls, "ls", "List a step's ops and tensors, in execution order",
                                  "  steptape ls run\n"
                                  "  steptape ls run 'blocks.0.*' --step 120\n"
                                  "  steptape ls run gradients");
  verb->add_option("PATTERN", to->pattern, "A glob or a kind: parameters, gradients, inputs, outputs, state, logged")
      ->type_name("");
  verb->add_option("--step", to->step, "A step number, or initial (default: the last step)")->type_name("N");
}

void AddShow(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Show, "show", "Show one tensor over time, or its values in one step",
                                  "  steptape show run loss\n"
                                  "  steptape show run fc.weight --steps 100-120\n"
                                  "  steptape show run fc.weight --step 3 --slice '0:2, -4:'");
  verb->add_option("TENSOR", to->tensor, "NAME, or NAME:SLOT for another output than the first")
      ->required()
      ->type_name("");
  CLI::Option* step =
      verb->add_option("--step", to->step, "Show this step in full: a number, or initial")->type_name("N");
  verb->add_option("--steps", to->steps, "The steps to list, like 0|5-8, 100- or 'every 50'")
      ->type_name("STEPS")
      ->excludes(step);
  verb->add_option("--call", to->call, "Which repeat within a step, from 0")->type_name("N");
  verb->add_flag("--values", to->values, "Print every value")->needs(step);
  verb->add_option("--slice", to->slice, "Print these values, written as for NumPy")->type_name("SLICE")->needs(step);
  AddRecompute(*verb, *to);
}

void AddCheck(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Check, "check", "Find what went wrong in a recorded run, or evaluate watchpoints",
              "  steptape check run\n"
              "  steptape check run --watch 'max_gt(param=1e4) on blocks.*'\n"
              "  steptape check run --watch 'tensor_too_small(abs_mean_lt=1e-9) on gradients'\n"
              "  steptape check run --follow\n"
              "  steptape check run --rules rules.txt --steps 1000- --json\n\n"
              "A rule is CONDITION[(parameter=number, ...)] [on PATTERN]. The conditions are:\n" +
                  DescribeConditions());
  AddRules(*verb, *to);
  verb->add_option("--max-hits", to->max_hits, "How many hits to list (default: 10, or 100000 with --json)")
      ->type_name("N")
      ->check(CLI::Range(0, 100'000'000).description(""));
  verb->add_flag("--follow", to->follow, "Go on checking new steps until the run ends. JSON then comes line by line");
  AddRay(*verb, *to)->excludes("--follow");
  AddRecompute(*verb, *to);
}

void AddWhy(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Why, "why", "Follow a bad value back to where it was born",
                                  "  steptape why run\n"
                                  "  steptape why run loss\n"
                                  "  steptape why run fc.weight.grad --step 41200");
  CLI::Option* tensor =
      verb->add_option("TENSOR", to->tensor, "Where to start (default: at the first finding)")->type_name("");
  verb->add_option("--step", to->step, "The step to start in (default: the first in which it is not finite)")
      ->type_name("N");
  verb->add_option("--call", to->call, "Which repeat within a step, from 0")->type_name("N")->needs(tensor);
  verb->add_flag("--all", to->all, "List every link");
}

void AddDebug(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Debug, "debug", "Step through a run, forwards and backwards",
                                  "  steptape debug run\n"
                                  "  steptape debug run -e 'watch nan' -e continue\n"
                                  "  steptape debug run -x commands.txt --batch\n\n"
                                  "Type help at its prompt for the commands. They can also come from standard input.");
  verb->remove_option(verb->get_option("--json"));
  const auto add_input = [verb = verb, to = to](const char* flags, bool is_file, const char* description) {
    const auto add = [=](const std::string& text) { to->inputs.push_back({is_file, text}); };
    verb->add_option_function<std::string>(flags, add, description)
        ->type_name(is_file ? "FILE" : "COMMAND")
        ->trigger_on_parse();
  };
  add_input("-x,--command", true, "Carry out the commands in this file first; may be repeated");
  add_input("-e,--eval-command", false, "Carry out this command first; may be repeated");
  verb->add_flag("--batch", to->batch, "Leave after those, without reading more");
  verb->add_flag("--echo", to->echo, "Print each command that was not typed at the prompt");
  AddRecompute(*verb, *to);
}

void AddView(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, View, "view", "Look at a run in the browser, or compare two",
              "  steptape view run\n"
              "  steptape view good bad\n"
              "  steptape view run --port 7770 --no-browser\n\n"
              "It listens on 127.0.0.1 alone. From another machine: ssh -L 7770:127.0.0.1:7770 HOST");
  verb->add_option("OTHER", to->other_path, "A trace to compare it with")->type_name("");
  verb->add_option("--port", to->port, "The port, or 0 for any (default: 7770, or any if that is taken)")
      ->type_name("N")
      ->check(CLI::Range(0, 65535).description(""));
  verb->add_flag("--no-browser", to->no_browser, "Only print the URL");
  AddState(*verb, *to);
}

void AddReport(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Report, "report", "Write what check finds as one page to send",
                                  "  steptape report run -o run.html\n"
                                  "  steptape report run --watch 'max_gt(param=1e4)' -o large.html\n\n"
                                  "The exit status is that of check.");
  verb->add_option("-o,--output", to->output, "The page, a new file")->required()->type_name("FILE.html");
  AddRules(*verb, *to);
}

void AddDiff(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Diff, "diff", "Find where two runs, or the ranks of one, first diverge, and why",
              "  steptape diff good bad\n"
              "  steptape diff run --ranks\n"
              "  steptape diff run run --attempt-a 0 --attempt-b 1\n"
              "  steptape diff cpu gpu --rtol 1e-3 --atol 1e-5 --include gradients\n\n"
              "TRACE is called A, and OTHER is called B.");
  verb->add_option("OTHER", to->other_path, "The trace to compare it with")->type_name("");
  verb->add_option("--attempt-a", to->attempt_a, "Read this attempt of A alone")->type_name("N");
  verb->add_option("--attempt-b", to->attempt_b, "Read this attempt of B alone")->type_name("N");
  verb->add_option("--steps", to->steps, "The steps to compare, like 0|5-8, 100- or 'every 50'")->type_name("STEPS");
  verb->add_option("--include", to->include, "Compare only these tensors; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  verb->add_option("--exclude", to->exclude, "Do not compare these tensors; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  verb->add_flag("--close", to->close, "Allow each dtype's default tolerances (default: compare bits)");
  verb->add_option("--rtol", to->rtol, "The relative tolerance, which implies --close")->type_name("X");
  verb->add_option("--atol", to->atol, "The absolute tolerance, which implies --close")->type_name("X");
  verb->add_flag("--recompute", to->recompute, kRecompute);
  CLI::Option* ranks =
      verb->add_flag("--ranks", to->ranks, "Compare the bits of the copies that TRACE's ranks should share");
  for (const char* other :
       {"OTHER", "--rank", "--attempt-a", "--attempt-b", "--close", "--rtol", "--atol", "--recompute"})
    ranks->excludes(other);
  AddRay(*verb, *to)->needs(ranks);
}

void AddRerun(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Rerun, "rerun", "Execute a step again from the trace alone, and verify every output",
              "  steptape rerun run --step 41200\n"
              "  steptape rerun run --step 41200 --dtype float64\n"
              "  steptape rerun run --step 41200 --state checkpoint-41000.pt");
  verb->add_option("--step,--steps", to->steps,
                   "One, or several like 5-8 or all (default: the first trigger's, or the last)")
      ->type_name("STEPS");
  verb->add_option("--dtype", to->dtype,
                   "float64 also executes it in that, and ranks the ops by the error that each adds")
      ->type_name("DTYPE")
      ->check(CLI::IsMember({"float64"}).description(""));
  AddState(*verb, *to);
}

void AddExtract(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Extract, "extract", "Write one file for a bug report: a step, and what reruns it",
              "  steptape extract run --step 41200 -o bug.tape\n"
              "  steptape extract run --step 41200 --op blocks.0.mlp/gelu-0 -o repro.py\n\n"
              "To get the state that a rerunnable step began with, it executes the steps since the last snapshot.");
  verb->add_option("--step,--steps", to->steps, "One, or several like 5-8")->required()->type_name("STEPS");
  verb->add_option("-o,--output", to->output, "The file to write, which must be new")->required()->type_name("FILE");
  CLI::Option* op =
      verb->add_option("--op", to->op, "Write this op as a PyTorch script, FILE.py, with its inputs in FILE.pt")
          ->type_name("NAME");
  verb->add_option("--call", to->call, "Which repeat of the op, from 0")->type_name("N")->needs(op);
  AddState(*verb, *to);
}

void AddSnapshot(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Snapshot, "snapshot", "Pin a running job's latest steps, and say where it is",
              "  steptape snapshot run\n"
              "  steptape snapshot run --rank 3");
  verb->remove_option(verb->get_option("--attempt"));
  verb->add_option("--timeout", to->timeout_seconds, "How long to wait for the recorder's answer (default: 10)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e6).description(""));
}

void AddVerify(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Verify, "verify", "Check every byte of a trace, and list what is damaged",
              "  steptape verify run\n"
              "  steptape verify run --json");
  AddRay(*verb, *to);
}

void AddImport(CLI::App& app, Action& action) {
  auto to = std::make_shared<ImportArguments>();
  CLI::App* verb =
      app.add_subcommand("import", "Make a trace from a MindSpore or Ascend dump, checkpoints or arrays")
          ->footer(
              "Examples:\n"
              "  steptape import /data/dump -o run\n"
              "  steptape import /data/dump -o run --keep parameters\n"
              "  steptape import lenet-1_1875.ckpt lenet-2_1875.ckpt -o run\n\n"
              "It reads MindSpore dumps from 1.2 on, Ascend and GraphEngine dumps, .ckpt, .safetensors, .npy and "
              ".npz.\n"
              "Exit status: 0 if all was read, 1 if some files were cut or unknown, 2 if no trace was made.");
  verb->add_option("SOURCE", to->sources, "Folders or files. Their format is detected")->required()->type_name("");
  verb->add_option("-o,--output", to->output, "The trace's directory, new or empty")->required()->type_name("TRACE");
  CLI::Option* keep =
      verb->add_option("--keep", to->keep, "Keep only these tensors' values; may be repeated (default: all)")
          ->type_name("PATTERN")
          ->allow_extra_args(false);
  verb->add_option("--keep-steps", to->keep_steps, "The steps in which to keep them, like 0|5-8")->type_name("STEPS");
  verb->add_flag("--no-values", to->no_values, "Keep summaries alone")->excludes(keep);
  verb->add_flag("--json", to->json, "Print JSON");
  verb->callback([&action, to] { action = [to] { return Import(*to); }; });
}

void AddExport(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Export, "export", "Write a trace's contents for other tools",
              "  steptape export run --format safetensors --step 41199 -o before.safetensors\n"
              "  steptape export run --format npy --step 3 --tensors 'fc*' -o arrays\n"
              "  steptape export run --format perfetto --watch nan -o run.json\n\n"
              "The formats are:\n"
              "  safetensors, ckpt  one step's parameters and buffers\n"
              "  npy                a folder with a file for each kept tensor\n"
              "  csv, parquet       a row for each summary\n"
              "  tensorboard        a folder with what was logged, and parameters' and gradients' statistics\n"
              "  perfetto           a timeline of ops by rank and stream, with hits as markers\n"
              "  mindspore-dump     a folder for MindSpore's offline tools");
  verb->add_option("--format", to->format, "One of those below")
      ->required()
      ->type_name("FORMAT")
      ->check(
          CLI::IsMember({"safetensors", "ckpt", "npy", "csv", "parquet", "tensorboard", "perfetto", "mindspore-dump"})
              .description(""));
  verb->add_option("-o,--output", to->output, "The file or folder to write, which must be new")
      ->required()
      ->type_name("OUT");
  verb->add_option("--step,--steps", to->steps,
                   "Like 7, 0|5-8 or 'every 50' (default: all, or for a checkpoint the last)")
      ->type_name("STEPS");
  verb->add_option("--tensors", to->tensors, "Write these, in place of the format's choice; may be repeated")
      ->type_name("PATTERN")
      ->allow_extra_args(false);
  verb->add_option("--watch", to->rules, "For perfetto, a rule whose hits are marked (default: the findings of check)")
      ->type_name("RULE")
      ->allow_extra_args(false);
  AddRecompute(*verb, *to);
}

void AddRecover(CLI::App& app, Action& action) {
  const auto [verb, to] = AddVerb(app, action, Recover, "recover", "Write a clean copy of all that is sound in a trace",
                                  "  steptape recover run -o run-recovered\n\n"
                                  "Exit status: 0 if the original was whole, 1 if it had gaps, 2 if no copy was made.");
  verb->add_option("-o,--output", to->output, "The copy's directory, new or empty")->required()->type_name("OUT");
}

void AddReplay(CLI::App& app, Action& action) {
  const auto [verb, to] =
      AddVerb(app, action, Replay, "replay", "Act as the training process towards a MindInsight debugger",
              "  mindinsight start --enable-debugger true --debugger-port 50051\n"
              "  steptape replay run --connect localhost:50051\n"
              "  steptape replay run --start-step 41200 --wait\n"
              "  steptape replay run --transcript session.txt\n"
              "  steptape replay run --script session.txt --expect session.txt\n"
              "  steptape replay run --fault 'pace(speed=10)' --fault 'disconnect(seconds=20) at 3'\n\n"
              "While it runs, type goto STEP to jump there, also backwards. The faults are:\n" +
                  DescribeFaults());
  CLI::Option* connect =
      verb->add_option("--connect", to->address,
                       "The debugger (default: MS_DEBUGGER_HOST and MS_DEBUGGER_PORT, or localhost:50051)")
          ->type_name("HOST:PORT");
  verb->add_option("--start-step", to->start_step, "The first step to run")->type_name("N");
  verb->add_option("--backend", to->backend, "GPU stops at the op that hits (default); Ascend offers operator overflow")
      ->type_name("NAME");
  verb->add_option("--ms-version", to->version, "The MindSpore version to claim (default: 2.3.0, then 1.3.0)")
      ->type_name("X.Y.Z");
  verb->add_option("--graph", to->graph_files, "Show this MindSpore graph file instead of the recorded graph")
      ->type_name("[NAME=]FILE")
      ->allow_extra_args(false);
  verb->add_option("--timeout", to->timeout_seconds, "How long to wait for the debugger to appear (default: 5)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e6).description(""));
  verb->add_option("--reconnect", to->reconnect_seconds, "How long to wait for it to come back (default: 60)")
      ->type_name("SECONDS")
      ->check(CLI::Range(0.0, 1e6).description(""));
  verb->add_flag("--wait", to->wait, "Wait for both without limit")->excludes("--timeout")->excludes("--reconnect");
  verb->add_option("--heartbeat", to->heartbeat_seconds, "The heartbeat's period, or 0 for none (default: 5)")
      ->type_name("SECONDS");
  verb->add_flag("--no-prompt", to->no_prompt, "Read no commands from standard input");
  verb->add_option("--transcript", to->transcript, "Write every message to this file")->type_name("FILE");
  verb->add_option("--script", to->script, "Play the debugger's side from commands or a transcript, with no server")
      ->type_name("FILE")
      ->excludes(connect);
  verb->add_option("--expect", to->expected, "Stop with status 1 at the first difference from this transcript")
      ->type_name("FILE");
  verb->add_option("--fault", to->faults, "Something to go wrong on purpose; may be repeated")
      ->type_name("FAULT")
      ->allow_extra_args(false);
  verb->add_option("--seed", to->seed, "Decides the faults' chances and jitter (default: 0)")->type_name("N");
  AddRecompute(*verb, *to);
}

void AddSynth(CLI::App& app, Action& action) {
  auto to = std::make_shared<SynthArguments>();
  CLI::App* verb = app.add_subcommand("synth", "Make a synthetic trace from a scenario, to test with")
                       ->footer(
                           "Examples:\n"
                           "  steptape synth scenario.txt -o run\n\n"
                           "A scenario has lines like these:\n"
                           "  steps 20\n"
                           "  graph net nodes=100 shape=4x8 dtype=float16\n"
                           "  graph lenet file=lenet.pb\n"
                           "  nan on net.layer2/add at 7\n\n"
                           "The events are:\n" +
                           synth::DescribeEvents());
  verb->add_option("SCENARIO", to->scenario, "The scenario's file")->required()->type_name("");
  verb->add_option("-o,--output", to->output, "The trace's directory, new or empty")->required()->type_name("TRACE");
  verb->add_option("--seed", to->seed, "In place of the scenario's seed")->type_name("N");
  verb->add_flag("--json", to->json, "Print JSON");
  verb->callback([&action, to] { action = [to] { return Synth(*to); }; });
}

std::string UsageError(const CLI::App& app, const CLI::ParseError& error, std::string_view first_argument) {
  if (!app.get_subcommands().empty()) {
    return std::string(error.what()) + ". See steptape " + app.get_subcommands().front()->get_name() + " --help";
  }
  std::vector<std::string> verbs;
  for (const CLI::App* verb : app.get_subcommands({})) verbs.push_back(verb->get_name());
  return "'" + std::string(first_argument) + "' is not a command. The commands are " + Join(verbs, ", ");
}

// gdb's long flags have one dash.
void RespellGdbFlags(std::span<char*> words) {
  static std::array<std::string, 2> spelled = {"-e", "--batch"};
  for (char*& word : words) {
    if (word == std::string_view("-ex")) word = spelled[0].data();
    if (word == std::string_view("-batch")) word = spelled[1].data();
  }
}

Exit Main(int argc, char** argv) {
  CLI::App app("Steptape records machine-learning runs, and reads their traces.", "steptape");
  app.set_version_flag("--version", "steptape " STEPTAPE_VERSION);
  app.footer(
      "Exit status: 0 clean, 1 findings, 2 error, 3 no findings but part of what you named was not recorded.\n"
      "Each command's --help has examples. Start with: steptape check TRACE");
  app.require_subcommand(1);
  Action action;
  for (const auto add :
       {AddRecord, AddInfo, AddLs, AddShow, AddCheck, AddWhy, AddView, AddReport, AddDebug, AddDiff, AddRerun,
        AddExtract, AddSnapshot, AddVerify, AddRecover, AddImport, AddExport, AddReplay, AddSynth})
    add(app, action);
  if (argc < 2) {
    std::fputs(app.help().c_str(), stderr);
    return Exit::kError;
  }
  if (argv[1] == std::string_view("debug")) RespellGdbFlags({argv, static_cast<size_t>(argc)});
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return Exit::kClean;
  } catch (const CLI::ParseError& error) {
    Warn(UsageError(app, error, argv[1]));
    return Exit::kError;
  }
  const Result<Exit> exit = action();
  if (!exit.ok()) {
    Warn(exit.error().message);
    return exit.error().code == ErrorCode::kNotRecorded ? Exit::kNotRecorded : Exit::kError;
  }
  if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0) {
    Warn("cannot write to standard output");
    return Exit::kError;
  }
  return *exit;
}

}  // namespace
}  // namespace steptape::cli

int main(int argc, char** argv) {
  try {
    return static_cast<int>(steptape::cli::Main(argc, argv));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "steptape: %s\n", error.what());
    return static_cast<int>(steptape::cli::Exit::kError);
  }
}
