#include "tape.h"

#include <ATen/record_function.h>

#include <algorithm>

#include "recipe_builder.h"
#include "tensors.h"

namespace steptape::probe {

// The memories of steps that have ended.
class Tape::Spares {
 public:
  static Spares& Get() {
    static auto* spares = new Spares;  // Threads may outlive static destructors.
    return *spares;
  }

  std::unique_ptr<Memory> Take(int64_t owner) {
    const std::lock_guard lock(mutex_);
    const auto found = std::ranges::find(memories_, owner, &Memory::owner);
    if (found == memories_.end()) return std::make_unique<Memory>();
    std::unique_ptr<Memory> memory = std::move(*found);
    memories_.erase(found);
    return memory;
  }

  void Give(std::unique_ptr<Memory> memory) {
    memory->writers.Clear();
    memory->outside_modules.clear();
    memory->gradients.clear();
    std::erase_if(memory->forwards, [](const auto& thread) { return thread.second.empty(); });
    for (auto& [thread, forwards] : memory->forwards) forwards.clear();
    // Names that never come again would pile up.
    if (memory->names.size() > 4 * std::exchange(memory->entries, 0) + kSpareNames) return;
    const std::lock_guard lock(mutex_);
    if (memories_.size() == kMost) memories_.erase(memories_.begin());
    memories_.push_back(std::move(memory));
  }

 private:
  static constexpr size_t kMost = 8;
  static constexpr size_t kSpareNames = 1 << 16;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Memory>> memories_;
};

Tape::Tape(const Host& host, const StepSettings& settings)
    : host_(host), settings_(settings), memory_(Spares::Get().Take(settings.owner)) {
  memory_->owner = settings.owner;
  memory_->last = {};
  memory_->first_trusted_row = 0;
  memory_->names.BeginStep();
}

Tape::~Tape() = default;

Tape::Lock::~Lock() {
  lock_.unlock();
  for (const auto& [tensor, receipt] : deferred_) tape_.host_.defer(tape_.settings_.owner, tensor, receipt);
}

void Tape::Lock::Declare(const Member& member) {
  const auto* tensor = static_cast<const c10::TensorImpl*>(member.tensor);
  Name& name = names().Get(member.name, member.scope);
  if (member.kind == STEPTAPE_PARAMETER) tape_.memory_->gradients.emplace(tensor, &names().GradientOf(name));
  if (WhyUnreadable(*tensor) == nullptr) writers().Note(*tensor, {.name = &name});
}

void Tape::Lock::BeginRecipe(std::span<const Member> members, const StateRequest& request) {
  std::unique_ptr<RecipeBuilder>& builder = tape_.memory_->recipe;
  if (builder == nullptr) builder = std::make_unique<RecipeBuilder>(tape_.host_, tape_.settings_.recorder);
  tape_.recipe_settings_ = request.settings;
  tape_.rerunnable_ = true;
  builder->BeginWith(*this, members, request);
}

void Tape::Lock::Distrust() {
  tape_.memory_->first_trusted_row = static_cast<int32_t>(tape_.memory_->last.row) + 1;
  if (recipe() != nullptr) recipe()->Distrust();
}

Name* Tape::Lock::GradientOf(const c10::TensorImpl* parameter) const {
  const auto found = tape_.memory_->gradients.find(parameter);
  return found == tape_.memory_->gradients.end() ? nullptr : found->second;
}

int32_t Tape::Lock::CallOf(const Producer& producer) {
  return producer.call + 1 == names().CallsOf(*producer.name) ? STEPTAPE_NONE : producer.call;
}

Producer Tape::Lock::Record(const Entry& entry, std::span<Output> outputs) {
  c10::SmallVector<const char*, 8> inputs;
  c10::SmallVector<int32_t, 8> calls;
  for (const Producer& input : entry.inputs) {
    inputs.push_back(Names::WithSlot(*input.name, input.slot));
    calls.push_back(CallOf(input));
  }

  std::vector<Bytes> copies;
  c10::SmallVector<steptape_tensor, 4> views;
  c10::SmallVector<steptape_receipt, 4> receipts(outputs.size(), steptape_receipt{STEPTAPE_NONE, 0, 0, 0});
  std::string device;
  steptape_origin origin = {entry.name->scope.c_str(), entry.source, entry.graph, "", nullptr};
  steptape_op_record op = STEPTAPE_OP_INIT;
  for (const auto& [tensor, skipped, fingerprint, placing] : outputs) {
    steptape_tensor& view = views.emplace_back();
    view.skipped = skipped;
    if (skipped == nullptr) view = ViewOf(*tensor, tape_.settings_.defer_cpu_tensors, copies);
    view.placement = placing.placement;
    view.whole_shape = placing.whole_shape;
    if (view.deferred != 0 && device.empty()) {
      device = tensor->device().str();
      origin.device = device.c_str();
      op.stream = StreamOf(tensor->device());
    } else if (view.data != nullptr && device.empty()) {
      origin.device = "cpu";
    }
  }

  op.name = entry.name->text.c_str();
  op.type = entry.type;
  op.kind = entry.kind;
  op.phase = entry.phase;
  op.origin = &origin;
  op.inputs = inputs.data();
  op.input_calls = calls.data();
  op.input_count = inputs.size();
  op.outputs = views.data();
  op.output_count = views.size();
  op.receipts = receipts.data();
  op.arguments = entry.arguments;
  op.keep = entry.keep ? 1 : 0;
  op.collective = entry.collective;
  Memory& memory = *tape_.memory_;
  steptape_receipt same_as = memory.last;
  if (entry.unchanged && views.size() == 1 && views[0].data != nullptr) {
    const int32_t row = writers().RowOf(*outputs[0].tensor);
    same_as.row = row;
    if (row >= memory.first_trusted_row) op.same_as = &same_as;
  }
  if (entry.forward.name != nullptr) {
    op.forward = entry.forward.name->text.c_str();
    op.forward_call = CallOf(entry.forward);
  }
  Check(tape_.host_.op(tape_.settings_.recorder, &op));
  for (size_t slot = 0; slot < receipts.size(); ++slot) {
    if (receipts[slot].owed != STEPTAPE_OWES_NOTHING) deferred_.emplace_back(outputs[slot].tensor, receipts[slot]);
    if (receipts[slot].step != STEPTAPE_NONE && views[slot].data != nullptr)
      outputs[slot].fingerprint = receipts[slot].fingerprint;
  }
  ++memory.entries;
  const bool has_rows = !receipts.empty() && receipts[0].step != STEPTAPE_NONE;
  if (has_rows) memory.last = receipts.back();
  return {.name = entry.name,
          .source = entry.source,
          .call = names().CallsOf(*entry.name)++,
          .phase = entry.phase,
          .row = has_rows ? static_cast<int32_t>(receipts[0].row) : -1};
}

Producer Tape::Lock::Show(const Entry& entry, std::span<Output> outputs) {
  const Producer recorded = Record(entry, outputs);
  if (recipe() != nullptr) recipe()->Confirm(*this, entry, recorded, outputs);
  return recorded;
}

void Tape::Lock::NoteWrites(Producer producer, std::span<const Output> outputs) {
  for (const auto& [tensor, skipped, fingerprint, placing] : outputs) {
    const bool written = skipped == nullptr || skipped == kWorkspace;
    if (WhyUnreadable(*tensor) == nullptr) writers().Note(*tensor, written ? producer : Producer());
    ++producer.slot;
    if (producer.row >= 0) ++producer.row;
  }
}

void Tape::Lock::RecordGradient(const c10::TensorImpl& parameter, const char* graph, bool unchanged) {
  Entry entry = {.name = GradientOf(&parameter),
                 .graph = graph,
                 .kind = STEPTAPE_GRADIENT,
                 .phase = STEPTAPE_BACKWARD,
                 .unchanged = unchanged};
  if (entry.name == nullptr || !parameter.grad().defined()) return;
  Output gradient[] = {{parameter.grad().unsafeGetTensorImpl()}};
  CompleteFor(*gradient->tensor);
  if (WhyUnreadable(*gradient->tensor) == nullptr) writers().Find(*gradient->tensor, entry.inputs);
  if (!entry.inputs.empty()) entry.source = entry.inputs.front().source;
  NoteWrites(Show(entry, gradient), gradient);
}

void Tape::Lock::NoteForward(uint64_t first, uint64_t end, const Producer& op) {
  if (first == end) return;
  auto& threads = tape_.memory_->forwards;
  const uint64_t id = at::RecordFunction::currentThreadId();
  auto thread = std::ranges::find_if(threads, [id](const auto& known) { return known.first == id; });
  if (thread == threads.end()) thread = threads.insert(thread, {id, {}});
  thread->second.push_back({first, end, op});
}

const Producer* Tape::Lock::ForwardOf(uint64_t thread, uint64_t node) const {
  for (const auto& [id, forwards] : tape_.memory_->forwards) {
    if (id != thread) continue;
    const auto found = std::ranges::upper_bound(forwards, node, {}, &Forward::end_node);
    if (found != forwards.end() && found->first_node <= node) return &found->op;
  }
  return nullptr;
}

void Tape::Lock::ReportFault(const char* message) {
  Check(tape_.host_.report_fault(tape_.settings_.recorder, message));
}

void Tape::Lock::Check(steptape_status status) {
  if (status != STEPTAPE_OK && tape_.error_.empty()) tape_.error_ = tape_.host_.last_error();
}

const char* Tape::Lock::End() {
  tape_.Listen(false);
  CompleteAll();
  if (tape_.rerunnable_.exchange(false)) Check(tape_.memory_->recipe->Submit(tape_.recipe_settings_.c_str()));
  Spares::Get().Give(std::move(tape_.memory_));
  return tape_.error_.empty() ? nullptr : tape_.error_.c_str();
}

}  // namespace steptape::probe
