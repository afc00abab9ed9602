#include "recorder/c_structs.h"

#include <bit>

#include "core/errors.h"
#include "recorder/base/environment.h"

namespace steptape {
namespace {

Tags ToTags(const steptape_tag* tags, size_t count) {
  Tags out;
  for (size_t i = 0; tags != nullptr && i < count; ++i) out.emplace_back(Text(tags[i].key), Text(tags[i].value));
  return out;
}

std::vector<std::string> ToPatterns(const char* const* patterns, size_t count) {
  std::vector<std::string> out;
  for (size_t i = 0; patterns != nullptr && i < count; ++i) out.emplace_back(Text(patterns[i]));
  return out;
}

DeviceMemory ToDevice(const void* extension) {
  const auto* from = static_cast<const steptape_device*>(extension);
  if (from == nullptr) return {};
  return {static_cast<DeviceMemory::Api>(std::min<uint32_t>(from->api, 255)), from->conjugated != 0, from->negated != 0,
          from->index, from->stream};
}

Meaning ToMeaning(const steptape_meaning& from) {
  const auto known = []<typename Enum>(int32_t number, Enum last) {
    return static_cast<Enum>(number >= 0 && number <= static_cast<int32_t>(last) ? number : 0);
  };
  Meaning meaning = {{},
                     known(from.role, kLastRole),
                     known(from.trainable, Flag::kYes),
                     known(from.training, Flag::kYes),
                     std::max(from.optimizer, 0) - 1,
                     std::max(from.group, 0)};
  meaning.effects.bits = from.effects;
  return meaning;
}

}  // namespace

std::optional<int64_t> UnlessNone(int64_t number) {
  return number == STEPTAPE_NONE ? std::nullopt : std::optional(number);
}

Phase ToPhase(int32_t phase) { return static_cast<Phase>(std::min<uint32_t>(phase, 255)); }

Origin ToOrigin(const steptape_origin* origin) {
  if (origin == nullptr) return {};
  const steptape_lines lines =
      origin->extension != nullptr ? *static_cast<const steptape_lines*>(origin->extension) : steptape_lines();
  return {Text(origin->scope),     Text(origin->source),    Text(origin->graph),   Text(origin->device),
          Text(lines.source_text), Text(lines.user_source), Text(lines.user_text), Text(lines.fused)};
}

// What is malformed gets no dtype, which the recorder reports as a fault.
TensorView ToView(const steptape_tensor* tensor) {
  if (tensor == nullptr || tensor->ndim < 0 || (tensor->ndim > 0 && tensor->shape == nullptr)) return {};
  const auto rank = static_cast<size_t>(tensor->ndim);
  const bool known = tensor->dtype > 0 && tensor->dtype <= static_cast<int>(kLastDType);
  return {tensor->data,
          known ? static_cast<DType>(tensor->dtype) : DType::kUnknown,
          {tensor->shape, rank},
          {tensor->strides, tensor->strides == nullptr ? 0 : rank},
          Text(tensor->skipped),
          tensor->deferred != 0,
          Text(tensor->placement),
          {tensor->whole_shape, tensor->whole_shape == nullptr ? 0 : rank},
          ToDevice(tensor->extension)};
}

Summary ToSummary(const steptape_summary& from) {
  return {from.count, from.nan, from.positive_inf, from.negative_inf, from.zero,      from.negative,
          from.min,   from.max, from.mean,         from.abs_mean,     from.deviation, from.fingerprint};
}

Collective ToCollective(const steptape_collective* from) {
  return from == nullptr ? Collective()
                         : Collective{Text(from->group), Text(from->ranks), from->sequence, from->completed != 0};
}

Result<RecorderOptions> ToOptions(const steptape_options& from) {
  if (from.size == 0) return Invalid("the options were not initialised with STEPTAPE_OPTIONS_INIT");
  if (from.size > sizeof(from)) {  // To pass over an option would be to record something else than was asked for.
    return MakeError(ErrorCode::kUnsupported,
                     "the program was built for a later Steptape than {}. Install that, or build it again", Version());
  }
  if (from.if_exists != STEPTAPE_IF_EXISTS_APPEND && from.if_exists != STEPTAPE_IF_EXISTS_ERROR) {
    return Invalid("if_exists is {}, and must be STEPTAPE_IF_EXISTS_APPEND or STEPTAPE_IF_EXISTS_ERROR",
                   from.if_exists);
  }
  if (from.rank < STEPTAPE_NONE || from.world_size < STEPTAPE_NONE) {
    return Invalid("rank is {} and world_size is {}, and each must be STEPTAPE_NONE or from 0 on", from.rank,
                   from.world_size);
  }
  RecorderOptions options = {
      .keep = ToPatterns(from.keep, from.keep_count),
      .keep_steps = from.keep_steps == nullptr ? "all" : from.keep_steps,
      .dump_config = std::string(Text(from.dump_config)),
      .include = ToPatterns(from.include, from.include_count),
      .exclude = ToPatterns(from.exclude, from.exclude_count),
      .every = from.every,
      .start_step = from.start_step,
      .if_exists = from.if_exists == STEPTAPE_IF_EXISTS_ERROR ? IfExists::kError : IfExists::kAppend,
      .environment = ToTags(from.environment, from.environment_count),
      .queue_bytes = from.queue_bytes,
      .max_stall = std::chrono::milliseconds(from.max_stall_ms),
      .shadow_bytes = from.shadow_bytes,
      .segment_bytes = from.segment_bytes,
      .budget_bytes = from.budget_bytes,
      .snapshot_bytes = from.snapshot_bytes,
      .sync = from.sync != 0,
      .close_timeout = std::chrono::milliseconds(from.close_timeout_ms),
      .trigger = ToPatterns(from.trigger, from.trigger_count),
      .pin_before = from.pin_before,
      .pin_after = from.pin_after,
      .trigger_cooldown = from.trigger_cooldown,
      .strict = from.strict != 0};
  if (from.rank != STEPTAPE_NONE) options.rank = from.rank;
  if (from.world_size != STEPTAPE_NONE) options.world_size = from.world_size;
  if (from.run_id != nullptr) options.run_id = from.run_id;
  if (from.log != nullptr) {
    options.log = [from](std::string_view message) { from.log(from.context, std::string(message).c_str()); };
  }
  if (from.on_trigger != nullptr) {
    options.on_trigger = [from](const Trigger& fired) {
      const steptape_trigger_info trigger = {fired.reason.c_str(), fired.step, fired.tensor.c_str(),
                                             fired.op_type.c_str(), fired.source.c_str()};
      from.on_trigger(from.context, &trigger);
    };
  }
  if (from.parallel_for != nullptr) {
    using Task = std::function<void(size_t)>;
    options.parallel_for = [from](size_t count, const Task& task) {
      const auto run = [](void* context, size_t i) { (*static_cast<const Task*>(context))(i); };
      from.parallel_for(from.context, count, run, const_cast<Task*>(&task));
    };
  }
  return options;
}

StepOptions ToStepOptions(const steptape_step_options& from) {
  StepOptions options = {UnlessNone(from.number), ToTags(from.tags, from.tag_count)};
  if (from.begin_ns != STEPTAPE_NONE && from.end_ns != STEPTAPE_NONE) options.times_ns = {from.begin_ns, from.end_ns};
  return options;
}

Span<OpRecord> OpConverter::Convert(const steptape_op_record* first, size_t count, bool reads_outputs) {
  given_.clear();
  size_t inputs = 0, outputs = 0;
  for (size_t i = 0; i < count; ++i) {
    const auto* place = reinterpret_cast<const char*>(first) + i * first->size;
    steptape_op_record& op =
        given_.emplace_back(Completed(reinterpret_cast<const steptape_op_record*>(place), STEPTAPE_OP_INIT));
    if (op.inputs == nullptr) op.input_count = 0;
    if (op.outputs == nullptr && reads_outputs) op.output_count = 0;
    inputs += op.input_count;
    outputs += op.output_count;
  }
  // The records point into these, so they must not move while they are filled.
  const auto empty_with_room = [](auto& items, size_t room) {
    items.clear();
    items.reserve(room);
  };
  empty_with_room(inputs_, inputs);
  empty_with_room(outputs_, outputs);
  empty_with_room(receipts_, outputs + count);
  empty_with_room(collectives_, count);
  records_.clear();
  for (const steptape_op_record& op : given_) Add(op, reads_outputs);
  return records_;
}

void OpConverter::CopyReceiptsBack() const {
  for (size_t i = 0; i < records_.size(); ++i) {
    std::ranges::transform(records_[i].receipts, given_[i].receipts,
                           [](const Receipt& receipt) { return std::bit_cast<steptape_receipt>(receipt); });
  }
}

void OpConverter::Add(const steptape_op_record& op, bool reads_outputs) {
  OpRecord& record = records_.emplace_back();
  record.inputs = {inputs_.data() + inputs_.size(), op.input_count};
  for (size_t i = 0; i < op.input_count; ++i)
    inputs_.emplace_back(Text(op.inputs[i]), op.input_calls == nullptr ? kLatestCall : op.input_calls[i]);
  record.outputs = {outputs_.data() + outputs_.size(), op.output_count};
  for (size_t i = 0; i < op.output_count; ++i) outputs_.push_back(ToView(reads_outputs ? &op.outputs[i] : nullptr));
  record.receipts = {receipts_.data() + receipts_.size(), op.receipts == nullptr ? 0 : op.output_count};
  receipts_.resize(receipts_.size() + record.receipts.size());
  if (op.same_as != nullptr) record.same_as = &receipts_.emplace_back(std::bit_cast<Receipt>(*op.same_as));
  if (op.collective != nullptr) record.collective = &collectives_.emplace_back(ToCollective(op.collective));
  record.stream = op.stream;
  record.task = op.task;
  record.arguments = Text(op.arguments);
  record.keep = op.keep != 0;
  record.node = op.node;
  if (op.node != 0) return;
  record.name = Text(op.name);
  record.type = Text(op.type);
  record.phase = ToPhase(op.phase);
  record.forward = {Text(op.forward), op.forward_call};
  record.origin = ToOrigin(op.origin);
  record.kind = static_cast<Kind>(std::min<uint32_t>(op.kind, 255));
  if (op.meaning == nullptr) return;
  record.meaning = ToMeaning(*op.meaning);
  record.owner = Text(op.meaning->owner);
}

}  // namespace steptape
