#include "tools/convert/import/step_writer.h"

#include <fmt/core.h>

#include <algorithm>

#include "core/selector.h"
#include "core/strided.h"
#include "core/summary/summary.h"
#include "tools/convert/formats/naming.h"

namespace steptape::convert {
namespace {

// Inputs are dumped after their op has run, so those that it writes to are no longer as it read them.
bool MayWriteToInputs(const Planned& op) {
  return PhaseOfOp(op.name) != Phase::kForward || op.dumped.writes_first_input();
}

std::string ScopeOf(const std::string& name) {
  const size_t slash = name.rfind('/');
  return slash == std::string::npos ? "" : name.substr(0, slash);
}

const Catalog::Edge* EdgeOf(const Planned& op, uint32_t slot) {
  return op.item != nullptr && slot < op.item->inputs.size() ? &op.item->inputs[slot] : nullptr;
}

OpRecord HeldRecord(const std::string& name, Kind kind, std::string_view type) {
  const bool trained = kind == Kind::kParameter || IsOptimizerState(name);
  return {.name = name, .type = type, .phase = trained ? Phase::kOptimizer : Phase::kForward, .kind = kind};
}

}  // namespace

StepWriter::Identity StepWriter::Loaded::Identify() const {
  if (!array.skipped.empty()) return std::nullopt;
  const uint64_t contents = stated ? stated->fingerprint : FingerprintOf(array.view());
  return Checksum(BytesOfElements(array.shape), contents + static_cast<uint64_t>(array.dtype));
}

StepWriter::Loaded StepWriter::Load(const DumpedTensor& tensor, const std::vector<int64_t>* host_shape) {
  if (!tensor.stated) {
    Array array = ReadTensor(tensor, host_shape, job_);
    if (!array.skipped.empty() && !array.damaged)
      job_.Note("skipped", fmt::format("{} is not recorded: {}.", tensor.file.native(), array.skipped));
    return {std::move(array)};
  }
  const StatedTensor& stated = *tensor.stated;
  if (IsBlocked(stated.name.format))
    job_.Note("padding",
              fmt::format("The statistics of {} are of the device's layout, with its padding.", stated.name.op));
  return {{.dtype = stated.name.dtype, .shape = stated.name.shape, .skipped = stated.skipped}, stated.summary};
}

StepWriter::Loaded StepWriter::LoadOutput(const Planned& op, uint32_t slot) {
  const std::vector<int64_t>* shape = op.ShapeOfOutput(slot);
  if (const auto found = op.dumped.outputs.find(slot); found != op.dumped.outputs.end())
    return Load(found->second, shape);
  // An empty tensor has no file.
  const DType dtype = shape != nullptr ? op.item->outputs[slot].dtype : DType::kUnknown;
  if (dtype != DType::kUnknown && ElementCount(*shape) == 0) return {{.dtype = dtype, .shape = *shape}};
  return {Array::Skipped(op.dumped.damage.empty() ? "the dump does not have it" : op.dumped.damage)};
}

void StepWriter::Record(OpRecord record, const std::vector<Loaded>& tensors) {
  std::vector<TensorView> views;
  for (const Loaded& tensor : tensors) {
    views.emplace_back(tensor.array.view()).deferred = tensor.stated && tensor.array.skipped.empty();
    job_.report().tensors += tensor.array.skipped.empty() ? 1 : 0;
  }
  std::vector<Receipt> receipts(views.size());
  record.outputs = views;
  record.receipts = receipts;
  recorder_.Op(record);
  for (size_t i = 0; i < receipts.size(); ++i) {
    if (receipts[i].owed != Receipt::Owed::kNothing) recorder_.Supply(receipts[i], *tensors[i].stated);
  }
}

void StepWriter::Remember(const std::string& tensor, const Known& known) {
  known_.insert_or_assign(tensor, known);
  if (known.identity) by_identity_[*known.identity] = tensor;
}

bool StepWriter::Holds(const std::string& tensor, uint64_t identity) const {
  const auto now = known_.find(tensor);
  const auto before = began_with_.find(tensor);
  return now != known_.end() &&
         (now->second.identity == identity || (before != began_with_.end() && before->second == identity));
}

std::string StepWriter::NameOf(const Catalog::Edge& edge) const {
  const auto count = output_counts_.find(edge.item->name);
  return TensorName(edge.item->name, edge.slot, count != output_counts_.end() ? count->second : edge.slot + 1);
}

void StepWriter::WriteInitialState(const StepPlan& first) {
  std::set<std::string_view> wanted;
  for (const Planned& held : first.held) {
    if (held.kind == Kind::kParameter) wanted.insert(held.name);
  }
  for (const Planned& op : first.ops) {
    for (const auto& [slot, input] : op.dumped.inputs) {
      const Catalog::Edge* edge = EdgeOf(op, slot);
      if (edge == nullptr || wanted.erase(edge->item->name) == 0 || MayWriteToInputs(op)) continue;
      const Loaded loaded = Load(input, ShapeOf(*edge));
      const Identity identity = loaded.Identify();
      if (!identity || ShapeOf(*edge) == nullptr || loaded.array.shape != *ShapeOf(*edge)) continue;
      Record(HeldRecord(edge->item->name, Kind::kParameter, ""), {loaded});
      ended_with_[edge->item->name] = *identity;
    }
  }
}

void StepWriter::Write(int64_t number, const StepPlan& plan) {
  StepOptions options = {.number = number};
  if (plan.first_us > 0) options.times_ns = {plan.first_us * 1000, plan.last_us * 1000};
  const Recorder::Step step = job_.BeginStep(recorder_, std::move(options));
  const bool follows = last_number_ == kInitialStep || last_number_ == number - 1;
  began_with_ = follows ? std::move(ended_with_) : StringMap<uint64_t>();
  last_number_ = number;
  ended_with_.clear();
  known_.clear();
  by_identity_.clear();
  output_counts_.clear();

  for (const Planned& held : plan.held) WriteHeld(held);
  WriteMissingHeld(plan);
  for (const Planned& op : plan.ops) {
    output_counts_[op.name] = op.OutputCount();
    if (op.kind == Kind::kInput) {
      WriteBatch(op);
    } else {
      WriteOp(op);
    }
  }
  for (const auto& [stream, task] : plan.overflows) recorder_.Overflow(stream, task);
  job_.MarkLosses(recorder_);
  job_.report().overflows += plan.overflows.size();
}

void StepWriter::WriteHeld(const Planned& held) {
  const Loaded loaded = LoadOutput(held, 0);
  Record(HeldRecord(held.name, held.kind, held.dumped.type), {loaded});
  const Identity identity = loaded.Identify();
  Remember(held.name, {identity, &held});
  if (identity) ended_with_[held.name] = *identity;
  if (const auto before = began_with_.find(held.name); before != began_with_.end())
    by_identity_[before->second] = held.name;
}

// A graph dumps the same parameters each time, unless it was killed.
void StepWriter::WriteMissingHeld(const StepPlan& plan) {
  std::set<std::string_view> graphs;
  for (const Planned& op : plan.ops) graphs.insert(op.dumped.graph);
  for (const Planned& held : plan.held) {
    graphs.insert(held.dumped.graph);
    if (held.dumped.type != kConstantType) held_so_far_[held.name] = {held.kind, held.dumped.graph};
  }
  for (const auto& [name, facts] : held_so_far_) {
    if (!known_.contains(name) && graphs.contains(facts.second))
      Record(HeldRecord(name, facts.first, ""), {{Array::Skipped("the dump does not have it")}});
  }
}

void StepWriter::WriteBatch(const Planned& batch) {
  for (uint32_t slot = 0; slot < batch.OutputCount(); ++slot) {
    const std::string name = TensorName(batch.name, slot, batch.OutputCount());
    const Loaded loaded = LoadOutput(batch, slot);
    Record({.name = name, .origin = {.graph = batch.dumped.graph}, .kind = Kind::kInput}, {loaded});
    Remember(name, {loaded.Identify(), &batch, slot});
  }
}

std::string StepWriter::WriteInput(const Planned& op, uint32_t slot, const Catalog::Edge* edge) {
  const Loaded loaded = Load(op.dumped.inputs.at(slot), edge != nullptr ? ShapeOf(*edge) : nullptr);
  const Identity identity = loaded.Identify();
  std::string expected = edge != nullptr ? NameOf(*edge) : "";
  if (identity && Holds(expected, *identity)) return expected;
  const auto equal = identity && edge == nullptr ? by_identity_.find(*identity) : by_identity_.end();
  if (equal != by_identity_.end() && Holds(equal->second, *identity)) return equal->second;

  // This file may be all that the dump has of a constant, or of the batch.
  const bool unseen = edge != nullptr && !known_.contains(expected);
  const bool constant = unseen && edge->item->type == kConstantType;
  std::string name =
      constant || (unseen && edge->item->kind == Kind::kInput) ? expected : fmt::format("{}/input-{}", op.name, slot);
  const std::string scope = ScopeOf(op.name);
  const TensorRef source(expected);
  OpRecord record = {.name = name,
                     .phase = PhaseOfOp(op.name),
                     .origin = {.scope = scope, .graph = op.dumped.graph},
                     .kind = Kind::kInput};
  if (edge != nullptr && !unseen)
    std::tie(record.kind, record.type, record.inputs) =
        std::tuple(Kind::kOutput, "Identity", Span<TensorRef>(&source, 1));
  Record(constant ? HeldRecord(name, Kind::kState, kConstantType) : record, {loaded});
  Remember(name, {identity});
  return name;
}

std::vector<std::string> StepWriter::WriteInputs(const Planned& op) {
  const size_t in_files = op.dumped.inputs.empty() ? 0 : op.dumped.inputs.rbegin()->first + 1;
  std::vector<std::string> inputs;
  for (uint32_t slot = 0; slot < in_files || EdgeOf(op, slot) != nullptr; ++slot) {
    const Catalog::Edge* edge = EdgeOf(op, slot);
    if (op.dumped.inputs.contains(slot)) {
      inputs.push_back(WriteInput(op, slot, edge));
    } else if (edge == nullptr) {
      inputs.push_back(fmt::format("{}/input-{}", op.name, slot));  // It keeps the later ones at their numbers.
    } else if (slot < in_files || edge->item->type != kConstantType || known_.contains(NameOf(*edge))) {
      inputs.push_back(NameOf(*edge));
    }
  }
  return inputs;
}

// An optimizer's op reads its parameter first. The gradient is its only other input of that shape that an op made.
void StepWriter::WriteGradient(const Planned& update, const std::vector<std::string>& inputs) {
  const Catalog::Edge* parameter = EdgeOf(update, 0);
  if (parameter == nullptr || parameter->item->kind != Kind::kParameter || ShapeOf(*parameter) == nullptr ||
      update.dumped.type.starts_with("Assign") || update.item->inputs.size() < 3)
    return;
  const auto could_be = [&](const Catalog::Edge& edge) {
    return edge.item->kind == Kind::kOutput && ShapeOf(edge) != nullptr && *ShapeOf(edge) == *ShapeOf(*parameter);
  };
  if (std::ranges::count_if(update.item->inputs, could_be) != 1) return;
  const std::string source = NameOf(*std::ranges::find_if(update.item->inputs, could_be));
  const auto known = known_.find(source);
  if (known == known_.end() || !known->second.identity || known->second.planned == nullptr ||
      std::ranges::count(inputs, source) == 0)
    return;
  const std::string name = parameter->item->name + ".grad";
  Record({.name = name,
          .inputs = {source},
          .phase = Phase::kBackward,
          .origin = {.graph = update.dumped.graph},
          .kind = Kind::kGradient},
         {LoadOutput(*known->second.planned, known->second.slot)});
}

void StepWriter::WriteOp(const Planned& op) {
  const std::vector<std::string> inputs = WriteInputs(op);
  const Phase phase = PhaseOfOp(op.name);
  if (phase == Phase::kOptimizer) WriteGradient(op, inputs);
  std::vector<Loaded> outputs;
  for (uint32_t slot = 0; slot < op.OutputCount(); ++slot) {
    outputs.push_back(LoadOutput(op, slot));
    Remember(TensorName(op.name, slot, op.OutputCount()), {outputs.back().Identify(), &op, slot});
  }
  const std::vector<TensorRef> edges(inputs.begin(), inputs.end());
  const std::string scope = ScopeOf(op.name);
  Record({.name = op.name,
          .type = op.dumped.type,
          .inputs = edges,
          .stream = op.dumped.stream,
          .task = op.dumped.task,
          .phase = phase,
          .origin = {.scope = scope,
                     .source = op.item != nullptr ? std::string_view(op.item->source) : "",
                     .graph = op.dumped.graph}},
         outputs);
}

}  // namespace steptape::convert
