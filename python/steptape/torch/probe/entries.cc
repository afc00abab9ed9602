#include "entries.h"

#include <algorithm>
#include <limits>

namespace steptape::probe {
namespace {

// An entry whose edges keep changing, as in a loop that reads its first iteration, is described in full each time.
constexpr size_t kMostNodesOfName = 4;

}  // namespace

Outputs OutputsOf(TensorHandles tensors) {
  Outputs outputs;
  for (const GivenTensor& given : std::span(tensors.data, tensors.size)) outputs.push_back(OutputOf(given));
  return outputs;
}

// What an op's record points to.
struct Entries::Prepared {
  NodeKey key;
  c10::SmallVector<steptape_tensor, 2> views;
  c10::SmallVector<steptape_device, 2> devices;
  c10::SmallVector<steptape_receipt, 2> receipts;
  std::vector<Bytes> copies;
  steptape_receipt same_as;

  struct InFull {
    std::vector<const char*> inputs;
    std::vector<int32_t> calls;
    std::string device;
    steptape_lines lines;
    steptape_origin origin;
  };
  std::unique_ptr<InFull> in_full;
};

void Entries::BeginStep(const StepSettings& settings) {
  settings_ = settings;
  count_ = 0;
  last_ = {};
  first_trusted_row_ = 0;
  captured_.clear();
  Unmark();
  error_.clear();
}

NodeKey::Edge Entries::EdgeTo(const Producer& producer) {
  if (producer.name == nullptr) return {};
  const bool is_latest = producer.call + 1 == names_.CallsOf(*producer.name);
  return {producer.name, producer.slot, is_latest ? STEPTAPE_NONE : producer.call};
}

void Entries::ViewOutput(const Entry& entry, const Output& output, Prepared& prepared, steptape_op_record& op) const {
  const c10::TensorImpl& tensor = *(output.stand_in != nullptr ? output.stand_in : output.tensor);
  steptape_tensor& view = prepared.views.emplace_back();
  view.skipped = output.skipped;
  if (view.skipped == nullptr) view = ViewOf(tensor);
  view.placement = output.placing.placement;
  view.whole_shape = output.placing.whole_shape;
  if (view.data == nullptr) return;

  const int32_t summarizer = SummarizerOf(tensor, settings_.summarizers);
  if (summarizer < 0) {
    view.skipped = "level 'ops' cannot summarise on such a device";
  } else if (summarizer == 0) {
    if (!prepared.key.device) prepared.key.device = c10::Device(c10::kCPU);
    if (tensor.is_conj() || tensor.is_neg()) view.data = prepared.copies.emplace_back(WithSignsResolved(tensor)).data();
  } else {
    const c10::Device device = tensor.device();
    const bool is_given = entry.stream && entry.stream->device() == device;
    const c10::Stream stream = is_given ? *entry.stream : CurrentStream(device);
    void* handle = summarizer == STEPTAPE_DEVICE_CUDA ? HandleOf(stream) : nullptr;
    view.extension = &prepared.devices.emplace_back(steptape_device{
        summarizer, std::max<int32_t>(device.index(), 0), handle, tensor.is_conj(), tensor.is_neg(), nullptr});
    if (op.stream != STEPTAPE_NONE) return;
    prepared.key.device = device;
    // The id of an external stream is an address.
    op.stream = static_cast<int32_t>(stream.id() & std::numeric_limits<int32_t>::max());
  }
}

void Entries::Identify(const Entry& entry, Prepared& prepared, steptape_op_record& op) {
  const NodeKey& key = prepared.key;
  std::vector<Name::Node>& nodes = entry.name->nodes;
  const auto known =
      std::ranges::find_if(nodes, [&](const Name::Node& node) { return node.key == key && node.type == entry.type; });
  if (known != nodes.end() && known->id != 0) {
    op.node = known->id;
    return;
  }
  Prepared::InFull& full = *(prepared.in_full = std::make_unique<Prepared::InFull>());
  for (size_t i = 0; i < key.inputs.size(); ++i) {
    full.inputs.push_back(Names::WithSlot(*entry.inputs[i].name, key.inputs[i].slot));
    full.calls.push_back(key.inputs[i].call);
  }
  full.device = key.device ? key.device->str() : "";
  const steptape_lines* lines = host_.lines_of(entry.source);
  full.lines = lines != nullptr ? *lines : steptape_lines();
  constexpr uint32_t kOfKernel = STEPTAPE_EFFECT_COMPILED | STEPTAPE_EFFECT_PRIMITIVE;
  if ((entry.meaning.effects & kOfKernel) != kOfKernel) full.lines.fused = nullptr;  // It borrows a kernel's line.
  full.origin = {entry.name->scope.c_str(), entry.source, entry.graph, full.device.c_str(), &full.lines};
  op.meaning = &entry.meaning;
  op.name = entry.name->text.c_str();
  op.type = entry.type;
  op.kind = entry.kind;
  op.phase = entry.phase;
  op.origin = &full.origin;
  op.inputs = full.inputs.data();
  op.input_calls = full.calls.data();
  op.input_count = full.inputs.size();
  op.forward = entry.forward.name != nullptr ? entry.forward.name->text.c_str() : nullptr;
  op.forward_call = key.forward.call;
  // The recorder keeps a registered node for good, so one that comes only once is not registered.
  if (known != nodes.end()) {
    op.node = known->id = host_.register_op(settings_.recorder, &op);
  } else if (nodes.size() < kMostNodesOfName) {
    nodes.push_back({key, entry.type});
  }
}

void Entries::Prepare(const Entry& entry, std::span<Output> outputs, Prepared& prepared, steptape_op_record& op) {
  NodeKey& key = prepared.key;
  key.source = entry.source;
  key.graph = entry.graph;
  key.kind = entry.kind;
  key.phase = entry.phase;
  key.effects = entry.meaning.effects;
  key.facts = {entry.meaning.role, entry.meaning.trainable, entry.meaning.training, entry.meaning.optimizer,
               entry.meaning.group};
  key.outputs = outputs.size();
  key.forward = EdgeTo(entry.forward);
  for (const Producer& input : entry.inputs) key.inputs.push_back(EdgeTo(input));

  prepared.devices.reserve(outputs.size());
  prepared.receipts.assign(outputs.size(), steptape_receipt{STEPTAPE_NONE, 0, 0, 0});
  for (const Output& output : outputs) ViewOutput(entry, output, prepared, op);
  op.outputs = prepared.views.data();
  op.output_count = outputs.size();
  op.receipts = prepared.receipts.data();
  op.arguments = entry.arguments;
  op.keep = entry.keep ? 1 : 0;
  op.collective = entry.collective;
  if (entry.unchanged && outputs.size() == 1 && prepared.views[0].data != nullptr) {
    const int32_t row = writers_.RowOf(*outputs[0].tensor);
    prepared.same_as = {last_.step, static_cast<uint32_t>(row), 0, 0};
    if (row >= first_trusted_row_) op.same_as = &prepared.same_as;
  }
  Identify(entry, prepared, op);
}

Producer Entries::Conclude(const Entry& entry, std::span<Output> outputs, const Prepared& prepared) {
  const auto& receipts = prepared.receipts;
  for (size_t slot = 0; slot < receipts.size(); ++slot) {
    Output& output = outputs[slot];
    const steptape_tensor& view = prepared.views[slot];
    if (receipts[slot].owed != STEPTAPE_OWES_NOTHING)
      deferred_.emplace_back(output.stand_in != nullptr ? output.stand_in : output.tensor, receipts[slot]);
    if (receipts[slot].step != STEPTAPE_NONE && view.data != nullptr && view.extension == nullptr &&
        view.skipped == nullptr)
      output.fingerprint = receipts[slot].fingerprint;
  }
  ++count_;
  if (mark_) since_mark_.push_back(entry.name);
  if (settings_.is_capture) captured_.push_back(entry.name);
  const bool has_rows = !receipts.empty() && receipts[0].step != STEPTAPE_NONE;
  if (has_rows) last_ = receipts.back();
  return {.name = entry.name,
          .source = entry.source,
          .call = names_.CallsOf(*entry.name)++,
          .phase = entry.phase,
          .row = has_rows ? static_cast<int32_t>(receipts[0].row) : -1};
}

Producer Entries::Record(const Entry& entry, std::span<Output> outputs) {
  Prepared prepared;
  steptape_op_record op = STEPTAPE_OP_INIT;
  Prepare(entry, outputs, prepared, op);
  Check(host_.ops(settings_.recorder, &op, 1));
  return Conclude(entry, outputs, prepared);
}

Producer Entries::RecordText(Name& name, std::string_view text) {
  const Entry entry = {.name = &name, .kind = STEPTAPE_RERUN, .keep = true};
  const int64_t size = std::ssize(text);
  steptape_tensor bytes = {};
  bytes.data = text.data();
  bytes.dtype = STEPTAPE_UINT8;
  bytes.ndim = 1;
  bytes.shape = &size;
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = name.text.c_str();
  op.kind = entry.kind;
  op.outputs = &bytes;
  op.output_count = 1;
  op.keep = 1;
  Check(host_.ops(settings_.recorder, &op, 1));
  return Conclude(entry, {}, Prepared());
}

std::vector<Producer> Entries::RecordTogether(std::span<const Entry> entries, std::span<Output> outputs) {
  const auto prepared = std::make_unique_for_overwrite<Prepared[]>(entries.size());
  std::vector<steptape_op_record> ops(entries.size(), STEPTAPE_OP_INIT);
  for (size_t i = 0; i < ops.size(); ++i) Prepare(entries[i], outputs.subspan(i, 1), prepared[i], ops[i]);
  Check(host_.ops(settings_.recorder, ops.data(), ops.size()));
  std::vector<Producer> recorded;
  recorded.reserve(ops.size());
  for (size_t i = 0; i < ops.size(); ++i) recorded.push_back(Conclude(entries[i], outputs.subspan(i, 1), prepared[i]));
  return recorded;
}

void Entries::Rewind() {
  if (!mark_) return;
  for (Name* name : since_mark_) --names_.CallsOf(*name);
  std::tie(count_, last_) = *mark_;
  Unmark();
  Distrust();
}

void Entries::Check(steptape_status status) {
  if (status != STEPTAPE_OK && error_.empty()) error_ = host_.last_error();
}

}  // namespace steptape::probe
