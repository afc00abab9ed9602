#include "tools/convert/import/step_plan.h"

#include <algorithm>

#include "core/strided.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/naming.h"

namespace steptape::convert {
namespace {

bool FetchesData(std::string_view type) { return type == "GetNext" || type == "InitDataSetQueue"; }

bool IsNumbered(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return NumberAfter(prefix, name).has_value(); });
}

Planned PlanParameter(DumpedOp dumped, const Catalog& catalog) {
  if (IsNumbered(dumped.name, {"Default_data-", "Default--data-"})) dumped.name.erase(0, dumped.name.rfind("data-"));
  const Catalog::Item* item = catalog.Find(dumped.graph, dumped.name, /*is_op=*/false);
  std::string name = item != nullptr ? item->name : dumped.name;
  if (IsNumbered(dumped.name, {"data-", "cst"})) {
    dumped.type = kConstantType;
    return {Catalog::NameOfConstant(dumped.graph, dumped.name), Kind::kState, std::move(dumped), nullptr};
  }
  // Without a graph, a name of one word is taken for an argument of the network.
  const bool fed = IsNumbered(name, {"inputs", "args", "input_"}) ||
                   (item == nullptr && name.find_first_of("._") == std::string::npos && !IsOptimizerState(name));
  const Kind kind = fed ? Kind::kInput : item != nullptr ? item->kind : KindOfHeld(name);
  dumped.type.clear();
  return {std::move(name), kind, std::move(dumped), item};
}

Planned PlanOp(DumpedOp dumped, const Catalog& catalog) {
  std::string name = dumped.exact_name.empty() ? dumped.name : dumped.exact_name;
  const Catalog::Item* item = catalog.Find(dumped.graph, name, /*is_op=*/true);
  if (item != nullptr) name = item->name;
  if (item != nullptr && dumped.graph.empty()) dumped.graph = item->graph;
  return {std::move(name), Kind::kOutput, std::move(dumped), item};
}

std::string WithoutNumber(std::string_view op) { return Flattened(op.substr(0, op.rfind("-op"))); }

// MindSpore 2.10 gives some ops another number in their files than in their graph. Those of one scope and type pair off
// in order, if there are as many of each.
void PairRenumbered(const std::string& graph, const Catalog& catalog, std::vector<Planned>& ops) {
  struct Alike {
    std::vector<std::string> in_files;
    std::vector<const Catalog::Item*> in_graph;
  };
  std::map<std::string, Alike> groups;
  std::set<const Catalog::Item*> dumped;
  const auto is_stranger = [&](const Planned& op) { return op.item == nullptr && op.dumped.graph == graph; };
  for (const Planned& op : ops) {
    dumped.insert(op.item);
    if (is_stranger(op) && op.dumped.call == 0) groups[WithoutNumber(op.name)].in_files.push_back(op.name);
  }
  for (const Catalog::Item* item : catalog.OrderOf(graph)) {
    if (!dumped.contains(item)) groups[WithoutNumber(item->name)].in_graph.push_back(item);
  }
  for (Planned& op : ops) {
    if (!is_stranger(op)) continue;
    const auto& [in_files, in_graph] = groups[WithoutNumber(op.name)];
    const size_t index = std::ranges::find(in_files, op.name) - in_files.begin();
    if (in_files.size() != in_graph.size() || index == in_files.size()) continue;
    op.item = in_graph[index];
    op.name = op.item->name;
  }
}

// The ops that ran and left no files keep their place, so that nothing is taken for clean that was not seen.
void AddUndumped(const std::string& graph, const Catalog& catalog, std::vector<Planned>& ops) {
  std::set<const Catalog::Item*> dumped;
  for (const Planned& op : ops) dumped.insert(op.item);
  for (const Catalog::Item* item : catalog.OrderOf(graph)) {
    if (!dumped.contains(item)) ops.push_back({item->name, Kind::kOutput, {item->type, item->name, "", graph}, item});
  }
}

// Graphs go by their first file. Within one the execution order counts, which unlike the clock is the same in each
// step.
void Order(std::vector<Planned>& ops) {
  std::map<std::string, int64_t> began;
  for (const Planned& op : ops) {
    const int64_t time = op.dumped.time_us > 0 ? op.dumped.time_us : std::numeric_limits<int64_t>::max();
    int64_t& earliest = began.try_emplace(op.dumped.graph, time).first->second;
    earliest = std::min(earliest, time);
  }
  const auto key = [&](const Planned& op) {
    const size_t position = op.item != nullptr ? op.item->position : Catalog::kUnordered;
    const bool unordered = position == Catalog::kUnordered;
    // MindSpore 1.2 has no times, but numbers its ops.
    const std::string_view name = op.name;
    const int64_t number = op.dumped.time_us > 0 ? 0 : NumberAfter("op", name.substr(name.rfind('-') + 1)).value_or(0);
    return std::tuple(op.kind != Kind::kInput, !FetchesData(op.dumped.type), began[op.dumped.graph],
                      std::string_view(op.dumped.graph), unordered, unordered ? 0 : op.dumped.call, position,
                      op.dumped.time_us, number);
  };
  std::ranges::stable_sort(ops, {}, key);
}

// With input_output 1, an op's output is only in the files of those that read it, which are written after
// they have run.
void LendInputsToProducers(std::vector<Planned>& ops) {
  std::map<const Catalog::Item*, Planned*> by_item;
  for (Planned& op : ops) {
    if (op.item == nullptr || op.kind != Kind::kOutput) continue;
    for (const auto& [slot, input] : op.dumped.inputs) {
      if (slot >= op.item->inputs.size() || (slot == 0 && op.dumped.writes_first_input())) continue;
      const Catalog::Edge& edge = op.item->inputs[slot];
      const auto producer = by_item.find(edge.item);
      if (producer != by_item.end() && producer->second->dumped.damage.empty() &&
          op.dumped.inputs.rbegin()->first < op.item->inputs.size())
        producer->second->dumped.outputs.emplace(edge.slot, input);
    }
    by_item[op.item] = &op;
  }
}

// Nor are parameters dumped then. But an optimizer's inputs are dumped after it has written to them.
void TakeHeldFromUpdates(StepPlan& plan) {
  std::set<std::string_view> dumped;
  for (const Planned& held : plan.held) dumped.insert(held.name);
  std::vector<Planned> taken;
  for (const Planned& op : plan.ops) {
    if (op.item == nullptr || PhaseOfOp(op.name) != Phase::kOptimizer || op.dumped.inputs.size() < 3) continue;
    for (const auto& [slot, input] : op.dumped.inputs) {
      const Catalog::Item* read = slot < op.item->inputs.size() ? op.item->inputs[slot].item : nullptr;
      if (read == nullptr || !IsHeld(read->kind) || read->type == kConstantType || dumped.contains(read->name))
        continue;
      DumpedOp held = {.type = "",
                       .name = read->name,
                       .exact_name = "",
                       .graph = op.dumped.graph,
                       .time_us = op.dumped.time_us,
                       .outputs = {{0, input}}};
      taken.push_back({read->name, read->kind, std::move(held), read});
    }
  }
  std::ranges::move(taken, std::back_inserter(plan.held));
}

// The CPU gives every op the ids 0 and 0.
void ForgetEmptyIds(StepPlan& plan) {
  const auto has_ids = [](const Planned& op) { return op.dumped.stream > 0 || op.dumped.task > 0; };
  const bool real = !plan.overflows.empty() || std::ranges::any_of(plan.ops, has_ids);
  for (Planned& op : plan.ops) {
    if (!real || op.kind != Kind::kOutput) std::tie(op.dumped.stream, op.dumped.task) = std::pair(kNoId, kNoId);
  }
  // The oldest names have no stream.
  for (OverflowReport& report : plan.overflows) {
    const auto is = [&](int32_t stream) {
      return std::ranges::any_of(
          plan.ops, [&](const Planned& op) { return op.dumped.task == report.task && op.dumped.stream == stream; });
    };
    if (!is(report.stream) && is(kNoId)) report.stream = kNoId;
  }
}

// What a dataset's graph fetches enters the step as its batch, in the graph that reads it.
void AbsorbDatasetGraphs(StepPlan& plan) {
  const auto computes = [](const Planned& op) { return op.kind == Kind::kOutput && !FetchesData(op.dumped.type); };
  const auto fetches = [](const Planned& op) { return FetchesData(op.dumped.type); };
  const auto first = std::ranges::find_if(plan.ops, computes);
  plan.only_feeds = first == plan.ops.end() && std::ranges::any_of(plan.ops, fetches) && plan.held.empty();
  const std::string graph = first != plan.ops.end() ? first->dumped.graph : "";
  std::erase_if(plan.ops, [&](const Planned& op) {
    return op.dumped.type == "InitDataSetQueue" ||
           (fetches(op) && op.dumped.outputs.empty() && op.dumped.damage.empty());
  });
  for (Planned& op : plan.ops) {
    if (!fetches(op)) continue;
    op.kind = Kind::kInput;
    op.dumped.graph = graph;
    op.dumped.type.clear();
  }
}

}  // namespace

const std::vector<int64_t>* ShapeOf(const Catalog::Edge& edge) {
  const bool known = edge.item != nullptr && edge.slot < edge.item->outputs.size() &&
                     ElementCount(edge.item->outputs[edge.slot].shape).has_value();
  return known ? &edge.item->outputs[edge.slot].shape : nullptr;
}

const std::vector<int64_t>* Planned::ShapeOfOutput(uint32_t slot) const { return ShapeOf({item, slot}); }

uint32_t Planned::OutputCount() const {
  const uint32_t in_files = dumped.outputs.empty() ? 0 : dumped.outputs.rbegin()->first + 1;
  uint32_t in_graph = item != nullptr ? item->outputs.size() : 0;
  while (in_graph > 0 && item->outputs[in_graph - 1].dtype == DType::kUnknown) --in_graph;
  const bool described = item != nullptr && !item->outputs.empty();
  return std::max({in_files, in_graph, described ? 0U : 1U});
}

StepPlan PlanStep(std::vector<GraphFolder> folders, const std::vector<DumpedOp>& constants, const Catalog& catalog) {
  StepPlan plan;
  std::set<std::string> graphs;
  const auto add = [&](DumpedOp dumped) {
    Planned planned =
        dumped.is_parameter() ? PlanParameter(std::move(dumped), catalog) : PlanOp(std::move(dumped), catalog);
    (IsHeld(planned.kind) ? plan.held : plan.ops).push_back(std::move(planned));
  };
  for (auto& [graph, contents] : folders) {
    graphs.insert(graph);
    for (DumpedOp& dumped : contents.ops) add(std::move(dumped));
    plan.overflows.insert(plan.overflows.end(), contents.overflows.begin(), contents.overflows.end());
    if (contents.first_us > 0 && (plan.first_us == 0 || contents.first_us < plan.first_us))
      plan.first_us = contents.first_us;
    plan.last_us = std::max(plan.last_us, contents.last_us);
  }
  if (plan.ops.empty() && plan.held.empty() && plan.overflows.empty()) return plan;
  for (const std::string& graph : graphs) {
    PairRenumbered(graph, catalog, plan.ops);
    AddUndumped(graph, catalog, plan.ops);
  }
  Order(plan.ops);
  LendInputsToProducers(plan.ops);
  TakeHeldFromUpdates(plan);
  AbsorbDatasetGraphs(plan);
  ForgetEmptyIds(plan);
  for (const DumpedOp& constant : constants) {
    if (graphs.contains(constant.graph)) add(constant);
  }
  // Each graph dumps the parameters that it uses, and the latest counts.
  std::ranges::stable_sort(plan.held, [](const Planned& a, const Planned& b) {
    return a.name != b.name ? NaturallyBefore(a.name, b.name) : a.dumped.time_us > b.dumped.time_us;
  });
  const auto same_name = [](const Planned& a, const Planned& b) { return a.name == b.name; };
  plan.held.erase(std::unique(plan.held.begin(), plan.held.end(), same_name), plan.held.end());
  return plan;
}

}  // namespace steptape::convert
