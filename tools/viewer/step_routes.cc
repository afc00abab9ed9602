#include <algorithm>

#include "core/text.h"
#include "replayer/overview/grid.h"
#include "replayer/timeline/navigator.h"
#include "replayer/timeline/visible.h"
#include "tools/present/words.h"
#include "tools/viewer/routes.h"

namespace steptape::viewer {
namespace {

// Most of a step's types, scopes, source lines and shapes repeat, so each is sent once.
class TextTable {
 public:
  size_t IndexOf(const std::string& text) {
    const auto [entry, added] = indexes_.try_emplace(text, texts_.size());
    if (added) texts_.push_back(text);
    return entry->second;
  }
  const std::vector<std::string>& texts() const { return texts_; }

 private:
  StringMap<size_t> indexes_;
  std::vector<std::string> texts_;
};

Reading ReadOutputs(const Step& step, const Entry& entry, uint32_t first_slot, uint32_t slots) {
  Extent extent;
  for (uint32_t slot = first_slot; slot < first_slot + slots; ++slot) {
    const Tensor tensor(step, entry, slot);
    if (tensor.summary() != nullptr) extent.Add(*tensor.summary(), step.number, slot);
    if (tensor.summary() == nullptr) ++extent.skipped;
  }
  return slots == 0 ? Reading{Summary::kNothing, 0, {}} : Read(extent, Statistic::kLargest);
}

std::string ShapeText(const Step& step, const Entry& entry) {
  if (entry.node->outputs == 0) return "";
  const Tensor first(step, entry, 0);
  if (first.summary() == nullptr) return "";
  return fmt::format("{} {}{}", Name(first.row().dtype), FormatShape(first.shape()),
                     entry.node->outputs > 1 ? fmt::format(" +{}", entry.node->outputs - 1) : "");
}

// Arrays with an item for each entry.
Json EntriesJson(const Step& step) {
  TextTable table;
  Json::array_t names, largest;
  std::vector<int64_t> calls, kinds, phases, types, scopes, sources, shapes, streams, flags;
  for (const Entry& entry : step.layout->entries()) {
    const Node& node = *entry.node;
    const Reading reading = ReadOutputs(step, entry, 0, node.outputs);
    names.emplace_back(node.name);
    largest.push_back(RoundedJson(reading.value));
    flags.push_back(reading.flags);
    calls.push_back(entry.call);
    streams.push_back(node.stream);
    kinds.push_back(table.IndexOf(std::string(Name(node.kind))));
    phases.push_back(table.IndexOf(IsHeld(node.kind) ? "held" : std::string(Name(node.phase))));
    types.push_back(table.IndexOf(node.type));
    scopes.push_back(table.IndexOf(node.scope));
    sources.push_back(table.IndexOf(step.layout->SourceOf(entry)));
    shapes.push_back(table.IndexOf(ShapeText(step, entry)));
  }
  return {{"texts", table.texts()},
          {"name", std::move(names)},
          {"largest", std::move(largest)},
          {"flags", flags},
          {"call", calls},
          {"stream", streams},
          {"kind", kinds},
          {"phase", phases},
          {"type", types},
          {"scope", scopes},
          {"source", sources},
          {"shape", shapes}};
}

std::optional<int64_t> StepBefore(const Trace& trace, int64_t step) {
  const auto here = std::ranges::lower_bound(trace.steps(), step);
  if (here != trace.steps().begin()) return *(here - 1);
  return trace.has_initial() && step != kInitialStep ? std::optional(kInitialStep) : std::nullopt;
}

Status Arm(Navigator& navigator, const std::vector<std::string>& rules) {
  for (const std::string& rule : rules) STEPTAPE_TRY(navigator.Watch(rule));
  return {};
}

Json HitsJson(const Navigator& navigator, const std::vector<Hit>& hits) {
  Json json = Json::array();
  for (const Hit& hit : hits) {
    const Rule& rule = std::get<Rule>(navigator.breakpoints().at(hit.watchpoint).what);
    json.push_back({{"position", hit.tensor.entry().position},
                    {"rule", rule.text},
                    {"evidence", DescribeHit(rule, hit.verdict, hit.tensor.row().summary)}});
  }
  return json;
}

Json NeighboursJson(const Step& step, const std::vector<Neighbour>& neighbours) {
  constexpr size_t kMostListed = 100;
  Json listed = Json::array();
  for (const auto& [name, entry, value] : std::span(neighbours).first(std::min(kMostListed, neighbours.size()))) {
    const Tensor* tensor = value ? &value->tensor : nullptr;
    listed.push_back(
        {{"name", name},
         {"place", tensor != nullptr  ? PlaceJson(tensor->place())
                   : entry != nullptr ? PlaceJson(Tensor(step, *entry, 0).place())
                                      : Json()},
         {"brief", tensor != nullptr                               ? Brief(*tensor)
                   : entry != nullptr && entry->node->outputs == 0 ? "no output"
                                                                   : "not recorded"},
         {"flags", tensor != nullptr ? ReadOutputs(tensor->step(), tensor->entry(), tensor->slot(), 1).flags : 0}});
  }
  return {{"count", neighbours.size()}, {"listed", listed}};
}

}  // namespace

Result<std::shared_ptr<const Step>> StepAsked(Trace& trace, const Address& address) {
  return trace.Load(address.step.value_or(trace.steps().empty() ? kInitialStep : trace.steps().back()));
}

Json AdjacentJson(const Trace& trace, int64_t step) {
  const std::optional<int64_t> previous = StepBefore(trace, step);
  const auto next = std::ranges::upper_bound(trace.steps(), step);
  return {{"previous", previous ? StepJson(*previous) : Json()},
          {"next", next != trace.steps().end() ? Json(*next) : Json()}};
}

Result<Json> AnswerStep(const Request& request) {
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.Borrow());
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, StepAsked(*trace, request.question));
  Navigator navigator(*trace);
  std::vector<std::string> notes;
  for (const std::string& rule : request.question.rules) {
    if (const Result<int> id = navigator.Watch(rule); !id.ok()) notes.push_back(id.error().message);
  }
  STEPTAPE_TRY(navigator.GoTo({step->number}));
  const Stop found = navigator.StepSoFar();
  notes.insert(notes.end(), found.not_recorded.begin(), found.not_recorded.end());
  if (step->facts.interrupted) notes.emplace_back("an error cut this step short");
  Json json = {{"step", StepJson(step->number)},
               {"seconds", static_cast<double>(step->facts.end_ns - step->facts.begin_ns) / 1e9},
               {"tags", KeyValuesJson(step->facts.tags)},
               {"notes", notes},
               {"hits", HitsJson(navigator, found.hits)},
               {"entries", EntriesJson(*step)}};
  json.update(AdjacentJson(*trace, step->number));
  return json;
}

Result<Json> AnswerOp(const Request& request) {
  constexpr uint32_t kMostOutputs = 64;
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.Borrow());
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> loaded, StepAsked(*trace, request.question));
  Timeline timeline(*trace, PreviousValues::kAllTensors);
  STEPTAPE_TRY(timeline.Seek({loaded->number}));
  const Step& step = *timeline.step();
  STEPTAPE_ASSIGN(const Entry* entry, EntryOf(*trace, timeline, {request.question.tensor, request.question.call}));
  const Subject subject = {entry->node->name, entry->call};
  STEPTAPE_ASSIGN(const std::vector<Neighbour> inputs, InputsOf(*trace, timeline, subject));
  STEPTAPE_ASSIGN(const std::vector<Neighbour> users, UsersOf(*trace, timeline, subject));
  std::vector<Neighbour> outputs;
  for (uint32_t slot = 0; slot < std::min(entry->node->outputs, kMostOutputs); ++slot) {
    const Tensor output(step, *entry, slot);
    outputs.push_back({output.name(), entry, OwnedTensor{timeline.step(), output}});
  }
  const Entry* forward = step.layout->Resolve(entry->node->forward, *entry);
  return Json{{"place", PlaceJson(Tensor(step, *entry, 0).place())},
              {"name", entry->node->name},
              {"kind", Name(entry->node->kind)},
              {"calls", step.layout->Calls(entry->node->name).size()},
              {"arguments", ArgumentsOf(step, *entry)},
              {"forward", forward != nullptr ? PlaceJson(Tensor(step, *forward, 0).place()) : Json()},
              {"inputs", NeighboursJson(step, inputs)},
              {"outputs", NeighboursJson(step, outputs)},
              {"users", NeighboursJson(step, users)}};
}

// From the op that is named, or else from the near end of the step.
Result<Json> AnswerNextHit(const Request& request) {
  const Question& question = request.question;
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.Borrow());
  STEPTAPE_ASSIGN(const std::shared_ptr<const Step> step, StepAsked(*trace, question));
  Navigator navigator(*trace, [&](uint64_t done, uint64_t total) {
    request.progress(done, total);
    return true;
  });
  STEPTAPE_TRY(Arm(navigator, question.rules));
  Moment from = {question.backward ? step->number : StepBefore(*trace, step->number).value_or(kInitialStep)};
  const std::span<const Entry* const> calls = step->layout->CallsAndSlot(question.tensor).first;
  if (!calls.empty())
    from = MomentAfter(step->number, *calls[std::min<size_t>(question.call.value_or(0), calls.size() - 1)]);
  STEPTAPE_TRY(navigator.GoTo(from));
  const Stop stop = navigator.Continue(question.backward ? Direction::kBackward : Direction::kForward);
  const bool found = !stop.hits.empty() && navigator.timeline().now() != from;
  return Json{{"place", found ? PlaceJson(stop.hits.front().tensor.place()) : Json()},
              {"not_recorded", stop.not_recorded}};
}

}  // namespace steptape::viewer
