// The part of RecipeBuilder that writes Action::kGraph.
#include "recipe_builder.h"

namespace steptape::probe {
namespace {

c10::TensorImpl* MemoryOf(const GraphValue& value) {
  auto* tensor = static_cast<c10::TensorImpl*>(value.tensor);
  return tensor != nullptr && !IsNoTensor(*tensor) && WhyUnreadable(*tensor) == nullptr ? tensor : nullptr;
}

}  // namespace

PendingGraph RecipeBuilder::BeginGraph(const GraphCall& call, Items<GraphValue> arguments) {
  using recipe::Tag;
  memory_.DropFreed();
  PendingGraph graph;
  graph.ops.resize(call.ops.size);
  graph.description =
      entries_.RecordText(names_.Numbered(names_.Get("rerun", ""), "graph", graphs_++), call.description);
  graph.arguments.push_back({static_cast<int64_t>(arguments.size), Tag::kList});
  for (const GraphValue& argument : std::span(arguments.data, arguments.size)) {
    c10::TensorImpl* tensor = MemoryOf(argument);
    if (tensor != nullptr && HasChanged(*tensor))
      Begin(recipe::Action::kChanged, SharedText("a compiled graph's input"));
    const bool is_saved = tensor != nullptr && call.is_backward && memory_.IsEstimated(*tensor);
    if (tensor != nullptr && !is_saved && !memory_.Covers(*tensor)) Load(*tensor);
    graph.arguments.push_back(tensor != nullptr ? recipe::Operand{ViewNumber(*tensor), Tag::kView} : argument.number);
  }
  return graph;
}

void RecipeBuilder::EndGraph(const PendingGraph& graph, const GraphEnd& end) {
  using recipe::Tag;
  if (end.raised) {
    for (const GraphValue& written : std::span(end.written.data, end.written.size)) {
      if (c10::TensorImpl* tensor = MemoryOf(written)) memory_.Forget(*tensor);
    }
    return Bridge("compiled", "it raised an exception", {}, nullptr);
  }
  struct Kept {
    Output output;
    uint32_t view;
    Producer entry;
  };
  std::vector<Kept> kept;
  std::vector<recipe::Operand> tensors;
  const auto list = [&](const Producer& entry, int64_t slot, int64_t op, int64_t slot_of_op) {
    tensors.insert(tensors.end(), {{5, Tag::kList},
                                   {Text(entry.name->text), Tag::kText},
                                   {entry.call, Tag::kInteger},
                                   {slot, Tag::kInteger},
                                   {op, Tag::kInteger},
                                   {slot_of_op, Tag::kInteger}});
  };
  for (size_t op = 0; op < graph.ops.size(); ++op) {
    for (size_t slot = 0; slot < graph.ops[op].second; ++slot) list(graph.ops[op].first, slot, op, slot);
  }

  for (const auto& [output, op, slot] : graph.aliases) list(output, 0, op, slot);

  Begin(recipe::Action::kGraph, Text(graph.description.name->text));
  operands_.insert(operands_.end(), graph.arguments.begin(), graph.arguments.end());
  int64_t place = 0;
  const auto add = [&](const GraphValue& value, bool is_visible) {
    c10::TensorImpl* tensor = MemoryOf(value);
    ++place;
    if (tensor == nullptr) return Add(Tag::kNone, 0);
    const uint32_t view = ViewNumber(*tensor);
    Add(Tag::kView, view);
    if (!is_visible) return memory_.NoteEstimated(*tensor);
    Kept& result = kept.emplace_back(Kept{{tensor}, view, {}});
    result.entry = KeepValues(result.output);
    list(result.entry, 0, -place, 0);
  };
  Add(Tag::kList, static_cast<int64_t>(end.results.size));
  for (size_t i = 0; i < end.results.size; ++i) add(end.results.data[i], i < end.visible);
  Add(Tag::kList, static_cast<int64_t>(end.written.size));
  for (const GraphValue& written : std::span(end.written.data, end.written.size)) add(written, true);
  Add(Tag::kList, std::ssize(tensors) / 6);
  operands_.insert(operands_.end(), tensors.begin(), tensors.end());

  for (const auto& [output, view, entry] : kept) {
    AddTensor(recipe::Action::kLoad, view, entry, 0);
    memory_.NoteWritten(*output.tensor, view, output.fingerprint);
  }
  generator_states_.clear();  // A rerun draws nothing for the graph.
}

}  // namespace steptape::probe
