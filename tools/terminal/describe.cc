#include "tools/terminal/describe.h"

#include <algorithm>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "replayer/trace/source_phrase.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

void PrintChain(const std::vector<Link>& chain, bool all) {
  const bool crosses =
      std::ranges::any_of(chain, [&](const Link& link) { return link.place.rank != chain[0].place.rank; });
  const auto row = [&](std::vector<std::string> cells) {
    if (!crosses) cells.erase(cells.begin() + 2);
    return cells;
  };
  Table table(row({"", ">STEP", ">RANK", "TENSOR", "OP", "VALUES", "SOURCE"}));
  size_t hidden = 0;
  for (size_t i = 0; i < chain.size(); ++i) {
    if (!all && !IsTelling(chain, i)) {
      ++hidden;
      continue;
    }
    if (hidden > 0) table.Add(row({"<-", "", "", fmt::format("({} more, see --all)", std::exchange(hidden, 0))}));
    const auto& [place, kind, evidence, inferred, is_copy] = chain[i];
    const char* arrow = inferred ? "<~" : "<-";
    table.Add(
        row({i == 0 ? "" : arrow, FormatStep(place.step), std::to_string(place.rank), place.tensor,
             place.op_type.empty() ? std::string(Name(kind)) : place.op_type, evidence, ShortSource(place.source)}));
  }
  table.Print("  ");
  if (std::ranges::any_of(chain, &Link::inferred))
    PrintLine("  A link with <~ goes by the order of the step: no edge is recorded there.");
}

}  // namespace

std::string TypeAndSource(const Tensor& tensor) {
  const Node& node = tensor.node();
  const std::string& source = tensor.step().layout->SourceOf(tensor.entry());
  return fmt::format("{}{}", node.type.empty() ? Name(node.kind) : node.type, ShortSource(" at ", source));
}

void PrintSummary(const Tensor& tensor) {
  const Summary& summary = *tensor.summary();
  const std::string non_finite = DescribeNonFinite(summary);
  Table table({"", ""});
  table.Add({"tensor", fmt::format("{} {}", Name(tensor.row().dtype), FormatShape(tensor.shape()))});
  if (const Placement* placement = tensor.placement()) {
    table.Add({"placement", placement->text() + (tensor.is_part()    ? fmt::format("; this is rank {}'s part of {}",
                                                                                   tensor.step().segment.rank,
                                                                                   FormatShape(tensor.whole_shape()))
                                                 : tensor.is_whole() ? "; this is the whole"
                                                                     : "")});
  }
  if (const CollectiveOp* op = CollectiveOf(tensor.step(), tensor.entry())) {
    table.Add({op->completed ? "received" : "sent",
               fmt::format("in collective {} of group {}, on ranks {}", op->sequence, op->group, op->ranks)});
  }
  if (!summary.lacks(Summary::kSignCounts)) {
    table.Add({"numbers", fmt::format("{} negative, {} zero, {} positive{}{}", summary.negative, summary.zero,
                                      summary.positive(), non_finite.empty() ? "" : ", ", non_finite)});
  } else {
    table.Add({"numbers", non_finite.empty() ? "all finite" : non_finite});
  }
  if (summary.finite() > 0) {
    const auto text = [&](double value) { return FormatStatistic(summary, value); };
    table.Add({"range", fmt::format("{} to {}", text(summary.min), text(summary.max))});
    table.Add({"mean", fmt::format("{} (std {}, abs mean {}, L2 {})", text(summary.mean), text(summary.deviation),
                                   text(summary.abs_mean), text(summary.l2()))});
  }
  if (const std::optional<Change>& change = tensor.row().change) {
    const std::string mean = FormatNumber(change->abs_mean), most = FormatNumber(change->abs_max);
    table.Add(
        {"change", change->estimated
                       ? fmt::format("about {} on average, estimated from a sample whose largest is {}", mean, most)
                       : fmt::format("{} on average, at most {}", mean, most)});
  }
  std::vector<std::string> inputs;
  for (const Edge& edge : tensor.node().inputs) inputs.push_back(edge.tensor);
  if (const std::string arguments = ArgumentsOf(tensor.step(), tensor.entry()); !arguments.empty())
    table.Add({"arguments", arguments});
  if (!inputs.empty()) table.Add({"inputs", Join(inputs, ", ")});
  if (!summary.lacks(Summary::kFingerprint)) table.Add({"fingerprint", fmt::format("{:016x}", summary.fingerprint)});
  table.Print("  ");
}

std::string NameWithCall(const Step& step, const Entry& entry, std::string name) {
  return step.layout->Calls(entry.node->name).size() > 1 ? fmt::format("{}#{}", name, entry.call) : std::move(name);
}

void PrintPosition(const Timeline& timeline) {
  if (timeline.at_start()) {
    const std::optional<int64_t> first = timeline.next_step();
    return PrintLine(first ? fmt::format("Before step {}", *first) : "Before the first step");
  }
  const Step& step = *timeline.step();
  const Entry* op = timeline.current_op();
  if (op == nullptr)
    return PrintLine(
        fmt::format("End of step {}{}", step.number, step.facts.interrupted ? ", which was cut short" : ""));
  PrintLine(fmt::format("Step {}, op {} of {}: {}", step.number, op->position + 1, step.layout->ops().size(),
                        NameWithCall(step, *op, op->node->name)));
  if (const std::string what = DescribeOp(Tensor(step, *op, 0).place()); !what.empty()) PrintLine("  " + what);
  constexpr uint32_t kMostOutputs = 4;
  const uint32_t outputs = op->node->outputs;
  for (uint32_t slot = 0; slot < std::min(outputs, kMostOutputs); ++slot)
    PrintLine(fmt::format("  {}{}", outputs > 1 ? fmt::format(":{} ", slot) : "", Brief(Tensor(step, *op, slot))));
  if (outputs > kMostOutputs) PrintLine(fmt::format("  and {} more", outputs - kMostOutputs));
}

void PrintExplanation(const Explanation& found, bool all_links) {
  for (const std::string& sentence : found.ending.sentences) PrintLine(sentence);
  PrintLine(Headline(found));
  if (found.chain.empty()) return;
  const Place& origin = found.chain.back().place;
  for (const std::string& line : DescribeOpWithCode(origin)) PrintLine("  " + line);
  PrintLine("  " + found.message);
  if (found.chain.size() == 1) return;
  PrintLine();
  PrintChain(found.chain, all_links);
  if (found.layers.size() < 2) return;
  constexpr size_t kMostLayers = 5;
  PrintLine();
  Table table({">STEP", "LAYERS, AS THEY MOVED", ">TIMES THE USUAL"});
  for (const auto& [name, step, factor] :
       std::span(found.layers).first(all_links ? found.layers.size() : std::min(kMostLayers, found.layers.size())))
    table.Add({FormatStep(step), name, fmt::format("{:.3g}", factor)});
  table.Print("  ");
}

}  // namespace steptape::cli
