#include "tools/terminal/outline.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>

#include "core/magnitude.h"
#include "core/text.h"
#include "schema/run_facts.h"
#include "tools/present/words.h"
#include "tools/terminal/terminal.h"

namespace steptape::cli {
namespace {

constexpr size_t kMostParts = 10;
constexpr size_t kMostLayers = 16;
constexpr size_t kMostScalars = 12, kScalarsInALine = 4;
constexpr size_t kWidestLabel = 70;

// Some of a step's tensors, taken together.
struct Tally {
  std::string label;
  uint64_t tensors = 0;
  uint64_t non_finite = 0;
  double largest = 0;

  void Add(const Step& step, const Entry& entry) {
    tensors += entry.node->outputs;
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      const Summary* summary = Tensor(step, entry, slot).summary();
      if (summary == nullptr) continue;
      non_finite += summary->all_finite() ? 0 : 1;
      const bool is_counter = summary->count == 1 && entry.node->Is(TensorRole::kOptimizerState);
      if (summary->finite() > 0 && !is_counter && IsFloating(Tensor(step, entry, slot).row().dtype))
        largest = std::max(largest, AbsMax(*summary));
    }
  }
};

void PrintTallies(std::string heading, std::span<const Tally> tallies) {
  Table table({std::move(heading), ">TENSORS", ">LARGEST", ">NOT FINITE"});
  for (const auto& [label, tensors, non_finite, largest] : tallies) {
    table.Add({label.size() > kWidestLabel ? "..." + ValidUtf8(label.substr(label.size() - kWidestLabel)) : label,
               std::to_string(tensors), FormatNumber(largest), non_finite > 0 ? std::to_string(non_finite) : ""});
  }
  PrintLine();
  table.Print();
}

std::string PartOf(const Entry& entry) {
  const Node& node = *entry.node;
  if (node.kind == Kind::kParameter) return "parameters";
  if (node.kind == Kind::kGradient) return "gradients";
  if (IsHeld(node.kind)) return "state";
  return IsSidePass(*entry.graph) ? *entry.graph : std::string(Name(node.phase));
}

void PrintParts(const Step& step) {
  std::vector<Tally> parts;
  for (const Entry& entry : step.layout->entries()) {
    if (entry.node->kind == Kind::kLogged || entry.node->outputs == 0) continue;
    const std::string label = PartOf(entry);
    auto part = std::ranges::find(parts, label, &Tally::label);
    (part != parts.end() ? *part : parts.emplace_back(Tally{label})).Add(step, entry);
  }
  PrintTallies("PART", std::span(parts).first(std::min(parts.size(), kMostParts)));
}

// "model.layers.3" for "model.layers.3.mlp.up_proj". A path without a number stays whole.
std::string_view LayerOf(std::string_view scope) {
  for (const std::string_view level : Split(scope, ".")) {
    if (ParseInteger(level)) return scope.substr(0, level.data() + level.size() - scope.data());
  }
  return scope;
}

// A layer's row has its ops of all passes and phases, and its parameters. If there are many, neighbours share a row.
void PrintLayers(const Step& step) {
  std::unordered_map<std::string_view, size_t> places;
  std::vector<std::string_view> layers;
  for (const Entry& entry : step.layout->entries()) {
    const std::string_view layer = LayerOf(entry.node->scope);
    if (!layer.empty() && places.try_emplace(layer, layers.size()).second) layers.push_back(layer);
  }
  if (layers.empty()) return;
  const size_t each = DivideRoundingUp(layers.size(), kMostLayers);
  std::vector<Tally> tallies;
  for (size_t first = 0; first < layers.size(); first += each) {
    const size_t others = std::min(each, layers.size() - first) - 1;
    tallies.push_back({std::string(layers[first]) + (others > 0 ? fmt::format(" and {} more", others) : "")});
  }
  for (const Entry& entry : step.layout->entries()) {
    const auto place = places.find(LayerOf(entry.node->scope));
    if (place != places.end()) tallies[place->second / each].Add(step, entry);
  }
  PrintTallies("MODULE", tallies);
}

}  // namespace

void PrintOutline(const Step& step) {
  PrintParts(step);
  PrintLayers(step);
  std::vector<std::string> logged;
  for (const Event& event : step.events) {
    if (event.kind == EventKind::kScalar && step.layout->Calls(event.name).size() == 1)
      logged.push_back(event.name + " " + FormatNumber(event.value));
  }
  PrintLine();
  for (size_t first = 0; first < std::min(logged.size(), kMostScalars); first += kScalarsInALine) {
    const auto line = std::span(logged).subspan(first, std::min(kScalarsInALine, logged.size() - first));
    PrintLine("Logged: " + Join(std::vector(line.begin(), line.end()), ", "));
  }
  if (const std::optional<MemoryUse> memory = MemoryIn(step.events)) {
    PrintLine(fmt::format("Memory: {} on the host{}", FormatByteSize(memory->host_bytes),
                          memory->device_bytes > 0 ? ", " + FormatByteSize(memory->device_bytes) + " on devices" : ""));
  }
}

void PrintThinning(const Step& step) {
  for (const auto& [pass, calls] : ThinnedCallsOf(step))
    PrintLine(fmt::format("Left out: {} of the '{}' pass, with no new NaN or Inf.", Counted(calls, "call"), pass));
}

}  // namespace steptape::cli
