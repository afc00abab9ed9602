#include "tools/convert/import/catalog.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "core/errors.h"
#include "core/text.h"
#include "tools/convert/formats/array.h"
#include "tools/convert/formats/dump_name.h"
#include "tools/convert/formats/file_name.h"
#include "tools/convert/formats/naming.h"

namespace steptape::convert {
namespace {

using Edges = std::vector<Catalog::Edge>;

template <size_t N>
bool IsAnyOf(std::string_view type, const std::string_view (&types)[N]) {
  return std::ranges::count(types, type) > 0;
}

bool IsTupleMaker(std::string_view type) { return IsAnyOf(type, {"MakeTuple", "make_tuple", "MakeList"}); }
bool IsTupleItem(std::string_view type) { return IsAnyOf(type, {"TupleGetItem", "tuple_getitem"}); }
bool IsOrdering(std::string_view type) { return IsAnyOf(type, {"UpdateState", "ControlDepend", "Return"}); }
bool IsNeverLaunched(std::string_view type) {
  return IsTupleMaker(type) || IsTupleItem(type) || IsOrdering(type) || IsAnyOf(type, {"Load", "Depend"});
}

// The number in PREFIX<graph>SUFFIX.
std::optional<std::string> GraphOf(const Path& file, std::string_view prefix, std::string_view suffix) {
  const bool fits = file.extension() == suffix && NumberAfter(prefix, file.stem().native());
  return fits ? std::optional(file.stem().native().substr(prefix.size())) : std::nullopt;
}

std::string_view LeafOf(std::string_view name) { return name.substr(name.rfind('/') + 1); }

// One name a line, without quotes unless a spreadsheet has saved it.
Result<std::vector<std::string>> NamesInOrder(std::string_view csv) {
  STEPTAPE_ASSIGN(const std::vector<std::string> lines, DecodeLines(csv));
  std::vector<std::string> names;
  for (const std::string& line : lines) {
    std::string_view name = Trim(line);
    if (name.size() > 1 && name.starts_with('"') && name.ends_with('"')) name = name.substr(1, name.size() - 2);
    if (name.empty() || name.starts_with("sep=") || name == "NodeExecutionOrder-FullNameWithScope") continue;
    names.emplace_back(name);
  }
  return names;
}

// A file does not say which of its parameters are the batch. Weights are read through Load, or by an optimizer.
std::set<std::string> FedParameters(const GraphFile& file) {
  std::set<std::string> fed;
  const bool loads = std::ranges::count(file.nodes, "Load", &GraphFile::Node::type) > 0;
  for (const GraphFile::Parameter& parameter : file.parameters) {
    if (loads && parameter.name.find('.') == std::string::npos && !IsOptimizerState(parameter.name))
      fed.insert(parameter.name);
  }
  for (const GraphFile::Node& node : file.nodes) {
    const bool holds = node.type == "Load" || node.type.starts_with("Assign");
    if (holds && !node.inputs.empty()) fed.erase(node.inputs[0]);
    if (PhaseOfOp(node.name) != Phase::kOptimizer) continue;
    for (const std::string& input : node.inputs) fed.erase(input);
  }
  return fed;
}

// What a node that is not launched stands for.
Edges PassedOn(const GraphFile::Node& node, const StringMap<Edges>& values, const StringMap<int64_t>& integers) {
  const auto value = [&](size_t input) {
    const auto found = input < node.inputs.size() ? values.find(node.inputs[input]) : values.end();
    return found == values.end() ? Edges() : found->second;
  };
  if (IsOrdering(node.type)) return {};
  Edges edges = value(0);
  for (size_t i = 1; IsTupleMaker(node.type) && i < node.inputs.size() && edges.size() < kMostSlots; ++i)
    std::ranges::copy(value(i), std::back_inserter(edges));
  const auto index = IsTupleItem(node.type) && node.inputs.size() > 1 ? integers.find(node.inputs[1]) : integers.end();
  if (index != integers.end() && index->second >= 0 && index->second < std::ssize(edges)) return {edges[index->second]};
  return edges;
}

}  // namespace

Catalog::Catalog(const Path& rank_folder, ImportJob& job) {
  if (rank_folder.empty()) return;
  ReadMetadata(rank_folder / ".dump_metadata", job);
  const auto read = [&](const Path& file, const std::function<Status(std::string_view)>& use) {
    const Result<Blob> contents = Blob::Read(file);
    const Status used = contents.ok() ? use(contents->text()) : contents.error();
    if (!used.ok()) job.Complain(file, used.error().message);
  };
  std::map<std::string, GraphFile> graphs;
  for (const Path& file : FilesIn(rank_folder / "graphs")) {
    const std::optional<std::string> graph = GraphOf(file, "ms_output_trace_code_graph_", ".pb");
    if (!graph) continue;
    read(file, [&](std::string_view bytes) -> Status {
      STEPTAPE_ASSIGN(GraphFile parsed, ParseGraph(bytes));
      graphs[*graph] = std::move(parsed);
      return {};
    });
  }
  for (const Path& file : FilesIn(rank_folder / "execution_order")) {
    const std::optional<std::string> graph = GraphOf(file, "ms_execution_order_graph_", ".csv");
    if (!graph) continue;
    read(file, [&](std::string_view csv) -> Status {
      STEPTAPE_ASSIGN(const std::vector<std::string> names, NamesInOrder(csv));
      const auto described = graphs.find(*graph);
      if (described != graphs.end() && !names.empty() && !csv.ends_with('\n') &&
          std::ranges::count(described->second.nodes, names.back(), &GraphFile::Node::name) == 0)
        return Invalid("it is cut short, so ops go by the times of their files");
      AddOrder(*graph, names);
      return {};
    });
  }
  for (const auto& [graph, file] : graphs) AddGraph(graph, file);
}

void Catalog::ReadMetadata(const Path& folder, ImportJob& job) {
  using Json = nlohmann::json;
  const auto take = [&](const char* name, std::initializer_list<const char*> pointers) {
    std::error_code absent;
    if (!std::filesystem::exists(folder / name, absent)) return;
    const Result<Blob> contents = Blob::Read(folder / name);
    const Result<std::vector<std::string>> lines = contents.ok() ? DecodeLines(contents->text()) : contents.error();
    if (!lines.ok()) return job.Complain(folder / name, lines.error().message);
    const Json json = Json::parse(Join(*lines, "\n"), nullptr, /*allow_exceptions=*/false);
    if (!json.is_object()) return job.Complain(folder / name, "it is cut short, or is no JSON object");
    for (const char* text : pointers) {
      const Json::json_pointer pointer(text);
      if (!json.contains(pointer) || json[pointer].is_structured()) continue;
      const Json& value = json[pointer];
      environment_.emplace_back("mindspore." + pointer.back(),
                                value.is_string() ? value.get<std::string>() : value.dump());
    }
  };
  take("config.json", {"/ms_version", "/device_target"});
  take("data_dump.json",
       {"/common_dump_settings/net_name", "/common_dump_settings/dump_mode", "/common_dump_settings/iteration"});
  take("hccl.json", {"/server_count"});
  const auto version = std::ranges::find(environment_, "mindspore.ms_version", &Tags::value_type::first);
  trusts_means_ = version != environment_.end() && !NaturallyBefore(version->second, "2.4");
}

Catalog::Item& Catalog::Add(Item item, const std::string& dumped_as) {
  Item& added = items_.emplace_back(std::move(item));
  const bool is_op = added.kind == Kind::kOutput;
  const std::string_view leaf = is_op ? LeafOf(dumped_as) : dumped_as;
  for (const std::string& form : std::set{dumped_as, Flattened(dumped_as), std::string(leaf)})
    (is_op ? ops_ : others_)[form].push_back(&added);
  return added;
}

void Catalog::AddOrder(const std::string& graph, const std::vector<std::string>& names) {
  std::vector<const Item*>& order = orders_[graph];
  for (const std::string& name : names) {
    const std::string_view leaf = LeafOf(name);
    const std::string type(leaf.substr(0, leaf.rfind("-op")));
    order.push_back(&Add({.name = name, .graph = graph, .type = type, .position = order.size()}, name));
  }
}

void Catalog::AddGraph(const std::string& graph, const GraphFile& file) {
  StringMap<Edges> values;  // By what inputs call them.
  StringMap<int64_t> integers;
  const std::set<std::string> fed = FedParameters(file);
  for (const auto& [name, type] : file.parameters) {
    const Kind kind = fed.contains(name) ? Kind::kInput : KindOfHeld(name);
    values[name] = {{&Add({.name = name, .graph = graph, .kind = kind, .outputs = {type}}, name)}};
  }
  for (const auto& [key, name, integer] : file.constants) {
    Item constant = {
        .name = NameOfConstant(graph, name), .graph = graph, .kind = Kind::kState, .type = std::string(kConstantType)};
    values[key] = {{&Add(std::move(constant), name)}};
    if (integer) integers[key] = *integer;
  }
  const bool ordered = !OrderOf(graph).empty();
  for (const GraphFile::Node& node : file.nodes) {
    const auto listed = ops_.find(node.name);
    const auto is_it = [&](const Item* item) { return item->graph == graph && item->name == node.name; };
    const auto known =
        listed != ops_.end() ? std::ranges::find_if(listed->second, is_it) : std::vector<Item*>::iterator();
    Item* op = listed != ops_.end() && known != listed->second.end() ? *known : nullptr;
    if (op == nullptr && (ordered || IsNeverLaunched(node.type))) {
      Edges passed = PassedOn(node, values, integers);
      values[node.id] = std::move(passed);
      continue;
    }
    if (op == nullptr) op = &Add({.name = node.name, .graph = graph}, node.name);
    std::tie(op->type, op->source, op->outputs) = std::tie(node.type, node.source, node.outputs);
    op->outputs.resize(std::min<size_t>(op->outputs.size(), kMostSlots));
    for (const std::string& input : node.inputs) {
      const auto found = values.find(input);
      if (found != values.end() && op->inputs.size() < kMostSlots)
        std::ranges::copy(found->second, std::back_inserter(op->inputs));
    }
    Edges& outputs = values[node.id] = {};
    for (uint32_t slot = 0; slot < std::max<size_t>(op->outputs.size(), 1); ++slot) outputs.push_back({op, slot});
  }
}

const Catalog::Item* Catalog::Find(const std::string& graph, const std::string& name, bool is_op) const {
  const StringMap<std::vector<Item*>>& items = is_op ? ops_ : others_;
  const auto found = items.find(name);
  if (found == items.end()) return nullptr;
  std::vector<const Item*> fitting(found->second.begin(), found->second.end());
  if (std::ranges::count(fitting, graph, &Item::graph) > 0)
    std::erase_if(fitting, [&](const Item* item) { return item->graph != graph; });
  if (const auto exact = std::ranges::find(fitting, name, &Item::name); exact != fitting.end()) return *exact;
  // A name that fits several, as a_b does a.b and a/b, is left as it is.
  const bool unique = std::ranges::count(fitting, fitting[0]->name, &Item::name) == std::ssize(fitting);
  return unique ? fitting[0] : nullptr;
}

std::span<const Catalog::Item* const> Catalog::OrderOf(const std::string& graph) const {
  const auto found = orders_.find(graph);
  return found == orders_.end() ? std::span<const Item* const>() : found->second;
}

std::string Catalog::NameOfConstant(const std::string& graph, const std::string& name) {
  return graph.empty() || graph == "0" ? name : fmt::format("graph-{}/{}", graph, name);
}

}  // namespace steptape::convert
