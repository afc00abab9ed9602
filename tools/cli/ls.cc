#include <algorithm>

#include "core/errors.h"
#include "core/rank_list.h"
#include "core/selector.h"
#include "core/step_set.h"
#include "core/text.h"
#include "schema/run_facts.h"
#include "tools/cli/arguments.h"
#include "tools/cli/verbs.h"
#include "tools/present/json.h"
#include "tools/terminal/outline.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

struct LsArguments : TraceArguments {
  std::string pattern = "*";
  std::optional<std::string> step;
  bool all = false;
};

// An op and those of its outputs that match.
struct Match {
  const Entry* entry;
  std::vector<Tensor> tensors;
};

std::vector<Match> Select(const Step& step, const Selector& selector) {
  std::vector<Match> matches;
  for (const Entry& entry : step.layout->entries()) {
    const Node& node = *entry.node;
    Match match = {&entry, {}};
    for (uint32_t slot = 0; slot < node.outputs; ++slot) {
      if (selector.Matches(node.name, slot, node.kind)) match.tensors.emplace_back(step, entry, slot);
    }
    if (!match.tensors.empty() || (node.outputs == 0 && selector.Matches(node.name, 0, node.kind)))
      matches.push_back(std::move(match));
  }
  return matches;
}

bool Overflowed(const Step& step, const Entry& entry) {
  return std::ranges::binary_search(step.overflowed, entry.position);
}

Json CollectiveJson(const CollectiveOp* op) {
  if (op == nullptr) return {};
  const Result<RankList> ranks = RankList::Parse(op->ranks);
  return {{"group", op->group},
          {"ranks", ranks.ok() ? Json(ranks->Expanded()) : Json()},
          {"sequence", op->sequence},
          {"completed", op->completed}};
}

void PrintAsJson(const Step& step, const std::vector<Match>& matches) {
  Json ops = Json::array(), tensors = Json::array();
  const std::vector<std::string_view> arguments = Split(step.tensors.arguments, {"\0", 1});  // The last is empty.
  for (const auto& [entry, outputs] : matches) {
    for (const Tensor& tensor : outputs) tensors.push_back(TensorJson(tensor));
    const Node& node = *entry->node;
    if (IsHeld(node.kind)) continue;
    Json inputs = Json::array();
    for (const Edge& edge : node.inputs) inputs.push_back(edge.tensor);
    ops.push_back({{"name", node.name},
                   {"call", entry->call},
                   {"op_type", node.type},
                   {"kind", Name(node.kind)},
                   {"scope", node.scope},
                   {"phase", Name(node.phase)},
                   {"source", step.layout->SourceOf(*entry)},
                   {"graph", *entry->graph},
                   {"device", node.device},
                   {"stream", node.stream == kNoId ? Json() : Json(node.stream)},
                   {"task", node.task == kNoId ? Json() : Json(node.task)},
                   {"inputs", inputs},
                   {"forward", node.forward.tensor.empty() ? Json() : Json(node.forward.tensor)},
                   {"outputs", node.outputs},
                   {"overflowed", Overflowed(step, *entry)},
                   {"arguments", ValidUtf8(arguments[std::min<size_t>(entry->position, arguments.size() - 1)])},
                   {"collective", CollectiveJson(CollectiveOf(step, *entry))}});
    const SourceLines& lines = step.layout->LinesOf(*entry);
    ops.back().update(
        {{"source_text", lines.text}, {"user_source", lines.user_source}, {"user_source_text", lines.user_text}});
    ops.back()["fused"] = FusedJson(lines);
    ops.back()["meaning"] = MeaningJson(node);
  }
  const std::optional<double> loss_scale = LoggedNumber(step, kLossScale);
  const std::optional<MemoryUse> memory = MemoryIn(step.events);
  PrintJson({{"step", StepJson(step.number)},
             {"attempt", step.segment.attempt},
             {"rank", step.segment.rank},
             {"begin_ns", step.facts.begin_ns},
             {"end_ns", step.facts.end_ns},
             {"interrupted", step.facts.interrupted},
             {"tags", KeyValuesJson(step.facts.tags)},
             {"loss_scale", loss_scale ? NumberJson(*loss_scale) : Json()},
             {"skipped", LoggedNumber(step, kUpdateSkipped).value_or(0) != 0},
             {"host_bytes", memory ? Json(memory->host_bytes) : Json()},
             {"device_bytes", memory ? Json(memory->device_bytes) : Json()},
             {"thinned", ThinnedCallsOf(step)},
             {"ops", ops},
             {"tensors", tensors}});
}

void PrintForPeople(const Step& step, const std::vector<Match>& matches, const LsArguments& arguments) {
  std::string title = fmt::format("Step {}{}", FormatStep(step.number), step.facts.interrupted ? ", interrupted" : "");
  for (const auto& [key, value] : step.facts.tags) title += fmt::format(", {}={}", key, value);
  PrintLine(title);
  Table table(
      {"TENSOR", ">CALL", "TYPE", "GRAPH", "STREAM/TASK", "DTYPE", "SHAPE", ">MIN", ">MAX", ">MEAN", "VALUES", "NOTE"});
  for (const auto& [entry, tensors] : matches) {
    const Node& node = *entry->node;
    const std::vector<std::string> start = {node.name,
                                            step.layout->Calls(node.name).size() > 1 ? std::to_string(entry->call) : "",
                                            node.type.empty() ? std::string(Name(node.kind)) : node.type, *entry->graph,
                                            node.stream == kNoId ? ""
                                            : node.task == kNoId ? std::to_string(node.stream)
                                                                 : fmt::format("{}/{}", node.stream, node.task)};
    if (tensors.empty()) table.Add(start);
    for (const Tensor& tensor : tensors) {
      std::vector<std::string> row = start;
      row[0] = tensor.name();
      if (const Summary* summary = tensor.summary()) {
        std::string note = DescribeNonFinite(*summary);
        if (Overflowed(step, *entry)) note += note.empty() ? "overflow" : ", overflow";
        const CollectiveOp* collective = CollectiveOf(step, *entry);
        const std::string spread = collective != nullptr
                                       ? fmt::format("{} {} of group {}", collective->completed ? "from" : "into",
                                                     collective->sequence, collective->group)
                                   : tensor.placement() != nullptr ? tensor.placement()->text()
                                                                   : "";
        note += (note.empty() || spread.empty() ? "" : ", ") + spread;
        row.insert(row.end(), {std::string(Name(tensor.row().dtype)), FormatShape(tensor.shape()),
                               FormatStatistic(*summary, summary->min), FormatStatistic(*summary, summary->max),
                               FormatStatistic(*summary, summary->mean), tensor.is_kept() ? "kept" : "", note});
      } else {
        row.insert(row.end(), {"", "", "", "", "", "", "not recorded: " + tensor.WhyNotRecorded()});
      }
      table.Add(std::move(row));
    }
  }
  if (table.size() <= kScreenful || arguments.all || arguments.pattern != "*") {
    std::move(table).PrintScreenful(arguments.all);
    return PrintThinning(step);
  }
  PrintOutline(step);
  PrintThinning(step);
  PrintLine(
      fmt::format("The step has {} rows. Name a pattern, such as 'gradients' or 'fc*', or add --all.", table.size()));
}

Error NothingMatches(Trace& trace, int64_t number, const Selector& selector) {
  const std::optional<int64_t> elsewhere =
      trace.FindStep([&](const Step& step) { return !Select(step, selector).empty(); });
  if (!elsewhere) return trace.UnknownName(selector.text());
  return MakeError(ErrorCode::kNotRecorded, "nothing in step {} matches '{}'. Try --step {}", FormatStep(number),
                   selector.text(), FormatStep(*elsewhere));
}

Result<Exit> Ls(const LsArguments& arguments) {
  STEPTAPE_ASSIGN(const Selector selector, Selector::Parse(arguments.pattern));
  const auto has_it = [&](Trace& rank) { return rank.Has(selector); };
  STEPTAPE_ASSIGN(Trace trace, OpenRankThat(has_it, arguments));
  const int64_t last = trace.steps().empty() ? kInitialStep : trace.steps().back();
  STEPTAPE_ASSIGN(const int64_t number, arguments.step ? ParseStep(*arguments.step) : last);
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, trace.Load(number));
  const std::vector<Match> matches = Select(*step, selector);
  if (matches.empty() && selector.text() != "*") return NothingMatches(trace, number, selector);
  if (arguments.json) {
    PrintAsJson(*step, matches);
  } else {
    PrintForPeople(*step, matches, arguments);
  }
  if (step->incomplete.empty()) return Exit::kClean;
  Warn("part of this step is missing: " + step->incomplete);
  return Exit::kNotRecorded;
}

}  // namespace

Command LsCommand() {
  Command command = {.name = "ls",
                     .purpose = "List a step's ops and tensors, in execution order",
                     .examples =
                         "  steptape ls run\n"
                         "  steptape ls run 'blocks.0.*' --step 120\n"
                         "  steptape ls run gradients"};
  auto& to = command.Runs(Ls);
  AddTrace(command, to);
  command.Add("PATTERN", to.pattern, "A glob or a kind: parameters, gradients, inputs, outputs, state, logged");
  command.Add("--step STEP", to.step, "A number, or initial").ByDefault("the last");
  command.Add("--all", to.all, "List every row, and not only a screenful");
  return command;
}

}  // namespace steptape::cli
