#include "replayer/debugger/debuggee.h"

#include "core/errors.h"
#include "core/text.h"

namespace steptape {
namespace {

Result<Evaluator> ToEvaluator(const debugger::WatchCondition& condition) {
  if (condition.condition() < 0 || condition.condition() >= kConditionCount) {
    return Invalid("there is no condition {}", static_cast<int>(condition.condition()));
  }
  std::vector<Parameter> parameters;
  for (const auto& parameter : condition.params())
    parameters.push_back({parameter.name(), parameter.value(), parameter.disabled()});
  return Evaluator::Make(static_cast<Condition>(condition.condition()), std::move(parameters));
}

// The wire nodes that a command watches, each with the name to report it by.
std::map<uint32_t, std::string> WatchedNodes(const debugger::SetCMD& command, const WireGraph& graph) {
  std::map<uint32_t, std::string> names;
  for (const debugger::WatchNode& node : command.watch_nodes()) {
    const std::string& name = node.node_name();
    if (node.node_type() == "scope") {  // MindInsight lists leaves, but the protocol allows this.
      for (uint32_t i = 0; i < graph.nodes().size(); ++i) {
        if (name == "*" || graph.nodes()[i].name.starts_with(name + "/")) names.try_emplace(i, graph.nodes()[i].name);
      }
    } else if (const std::optional<uint32_t> index = graph.IndexOf(name, node.node_type() == "Parameter")) {
      names.try_emplace(*index, name);  // A parameter has a name in each scope that uses it, and is reported once.
    }
  }
  return names;
}

}  // namespace

Debuggee::Debuggee(Trace& trace, const WireGraph& graph, Faults faults, const ReplayOptions& options)
    : trace_(trace),
      graph_(graph),
      options_(options),
      faults_(std::move(faults)),
      timeline_(trace, PreviousValues::kHeldTensors),
      has_pulse_(!faults_.LosesHeartbeatsIn(kInitialStep)) {}

Status Debuggee::StartBefore(int64_t step) {
  STEPTAPE_TRY(timeline_.SeekBefore(step));
  has_pulse_ = !faults_.LosesHeartbeatsIn(timeline_.now().step);
  return {};
}

int32_t Debuggee::wire_step() const {
  return static_cast<int32_t>(timeline_.at_start() ? trace_.steps().front() : timeline_.step()->number + 1);
}

std::string Debuggee::wire_node() const {
  const Entry* op = timeline_.current_op();
  const std::optional<uint32_t> index = op != nullptr ? graph_.IndexOf(*op) : std::nullopt;
  return index ? graph_.nodes()[*index].name : "";
}

void Debuggee::Apply(const debugger::SetCMD& command) {
  timeline_.watchpoints().Remove(command.id());
  watches_.erase(command.id());
  if (command.delete_()) return;
  Result<Evaluator> evaluator = ToEvaluator(command.watch_condition());
  if (!evaluator.ok())
    return options_.notify(fmt::format("watchpoint {} is ignored: {}", command.id(), evaluator.error().message));
  const Watch& watch = watches_[command.id()] = {command.watch_condition(), WatchedNodes(command, graph_), {}};
  timeline_.watchpoints().Set(command.id(), {*std::move(evaluator), [this, &watch](const Entry& entry, uint32_t) {
                                               const std::optional<uint32_t> index = graph_.IndexOf(entry);
                                               return index && watch.names.contains(*index);
                                             }});
}

void Debuggee::ForgetWatchpoints() {
  timeline_.watchpoints().RemoveAll();
  watches_.clear();
}

debugger::WatchpointHit Debuggee::Watch::ToMessage(int id, uint32_t node, uint32_t slot, const Verdict& verdict) const {
  debugger::WatchpointHit message;
  message.set_id(id);
  message.set_error_code(static_cast<int32_t>(verdict.error_code));
  message.mutable_tensor()->set_node_name(names.at(node));
  message.mutable_tensor()->set_slot(std::to_string(slot));
  message.mutable_tensor()->set_finished(true);
  *message.mutable_watch_condition() = condition;
  for (int i = 0; i < condition.params_size(); ++i) {
    auto& parameter = *message.mutable_watch_condition()->mutable_params(i);
    parameter.set_hit(verdict.parameters.at(i).hit);
    parameter.set_actual_value(verdict.parameters.at(i).actual_value);
  }
  return message;
}

Debuggee::Hits Debuggee::ToWire(const std::vector<Hit>& hits) {
  Hits messages;
  size_t not_recorded = 0;
  for (const Hit& hit : hits) {
    Watch& watch = watches_.at(hit.watchpoint);
    const uint32_t index = graph_.IndexOf(hit.tensor.entry()).value();
    if (hit.verdict.error_code == kErrorNotRecorded) {
      if (!watch.told_not_recorded.emplace(index, hit.tensor.slot()).second) continue;
      if (not_recorded++ == 0) options_.notify(DescribeUndecided(hit));
    }
    messages.push_back(watch.ToMessage(hit.watchpoint, index, hit.tensor.slot(), hit.verdict));
  }
  return messages;
}

void Debuggee::ReportLosses(const Step& step, Hits& messages) {
  for (const std::string& loss : LossesOf(step)) options_.notify(fmt::format("step {}: {}", step.number, loss));
  for (const std::string& op : OverflowsWithoutTensor(step))
    options_.notify(fmt::format("step {}: {} overflowed", step.number, op));
  if (step.incomplete.empty()) return;
  // A watched node that an incomplete step lacks may have run all the same.
  for (auto& [id, watch] : watches_) {
    for (const auto& [index, name] : watch.names) {
      if (graph_.EntryOf(index, step) != nullptr || !watch.told_not_recorded.emplace(index, 0).second) continue;
      messages.push_back(watch.ToMessage(id, index, 0, {.error_code = kErrorNotRecorded}));
    }
  }
}

Debuggee::Hits Debuggee::Arrive(const std::vector<Hit>& hits) {
  has_pulse_ = !faults_.LosesHeartbeatsIn(timeline_.now().step);
  Hits messages = ToWire(hits);
  if (timeline_.current_op() == nullptr && !timeline_.at_start()) ReportLosses(*timeline_.step(), messages);
  return messages;
}

bool Debuggee::BeginNextStep() {
  const int64_t step = timeline_.next_step().value();
  breakdown_ = faults_.BreakdownAt(step, nullptr);
  if (!breakdown_) PauseUntil(After(faults_.DurationOf(trace_, step)), options_.stop);
  return !breakdown_;
}

Debuggee::Hits Debuggee::Advance(bool one_op) {
  while (!timeline_.at_end() && (timeline_.current_op() != nullptr || BeginNextStep())) {
    const Result<std::vector<Hit>> hits = one_op ? timeline_.RunOp() : timeline_.RunStep();
    if (hits.ok()) {
      if (const Entry* op = timeline_.current_op()) breakdown_ = faults_.BreakdownAt(timeline_.step()->number, op);
      return Arrive(*hits);
    }
    ++steps_skipped_;
    options_.notify(hits.error().message);
  }
  return {};
}

Debuggee::Hits Debuggee::Run(const debugger::RunCMD& command) {
  breakdown_.reset();
  if (command.run_level() == "recheck") return ToWire(timeline_.Recheck());
  const bool by_node = command.run_level() == "node";
  // On a GPU, MindSpore stops at the first op that hits.
  const bool stops_at_ops = by_node || options_.backend == "GPU";
  const bool one_op = stops_at_ops || faults_.strikes_at_ops();
  Hits hits;
  // MindInsight counts for itself, and asks for one step or one node at a time. The protocol allows more.
  for (int32_t steps_left = std::max(command.run_steps(), 1);;) {
    std::ranges::move(Advance(one_op), std::back_inserter(hits));
    if (breakdown_ || timeline_.at_end()) return hits;
    if (timeline_.current_op() != nullptr && !stops_at_ops) continue;
    const bool arrived = by_node ? command.node_name().empty() || command.node_name() == wire_node()
                                 : timeline_.current_op() == nullptr && --steps_left == 0;
    if (arrived || !hits.empty() || options_.stop.stop_requested()) return hits;
  }
}

Result<Debuggee::Hits> Debuggee::JumpTo(Moment moment) {
  STEPTAPE_ASSIGN(const std::vector<Hit> hits, timeline_.RunUpTo(moment));
  for (auto& [id, watch] : watches_) watch.told_not_recorded.clear();
  return Arrive(hits);
}

Debuggee::Found Debuggee::Find(const debugger::TensorProto& request) {
  const std::optional<Tensor> tensor = Lookup(request);
  const int64_t step = timeline_.now().step;
  if (!tensor || faults_.Hides(step, *tensor)) return {};
  return {tensor, faults_.FalseSizeOf(step, *tensor)};
}

std::optional<Tensor> Debuggee::Lookup(const debugger::TensorProto& request) {
  const std::optional<uint32_t> index = graph_.IndexOf(request.node_name(), /*is_parameter=*/request.truncate());
  const std::optional<int64_t> slot = request.slot().empty() ? 0 : ParseInteger(request.slot());
  if (!index || !slot) return std::nullopt;
  const bool held = graph_.nodes()[*index].is_parameter(), previous = request.iter() == "prev";
  viewed_ = previous ? timeline_.previous_state(held) : held ? timeline_.held_state() : timeline_.step();
  const Entry* entry = viewed_ != nullptr ? graph_.EntryOf(*index, *viewed_) : nullptr;
  if (entry == nullptr || *slot < 0 || *slot >= entry->node->outputs) return std::nullopt;
  if (!held && !previous && !timeline_.HasRun(*entry)) return std::nullopt;
  return Tensor(*viewed_, *entry, *slot);
}

}  // namespace steptape
