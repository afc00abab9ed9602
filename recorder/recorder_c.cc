#include "steptape/recorder_c.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "core/errors.h"
#include "recorder/environment.h"
#include "steptape/recorder.h"

struct steptape_recorder {
  steptape::Recorder recorder;
  std::mutex mutex;
  std::map<int64_t, steptape::Recorder::Step> open_steps;
};

namespace steptape {
namespace {

static_assert(STEPTAPE_FLOAT4_E2M1FN_X2 == static_cast<int>(kLastDType) &&
              STEPTAPE_OPTIMIZER == static_cast<int>(kLastPhase) && STEPTAPE_SAVED == static_cast<int>(kLastKind));

// Programs have these layouts built in. A `size` that took in padding could not tell whether a later field is there.
static_assert(sizeof(void*) != 8 ||
              (sizeof(steptape_tensor) == 72 && sizeof(steptape_receipt) == 24 && sizeof(steptape_summary) == 112 &&
               sizeof(steptape_origin) == 40 && sizeof(steptape_collective) == 40));
static_assert(sizeof(steptape_options) == offsetof(steptape_options, context) + sizeof(void*));
static_assert(sizeof(steptape_step_options) == offsetof(steptape_step_options, end_ns) + sizeof(int64_t));
static_assert(sizeof(steptape_op_record) == offsetof(steptape_op_record, collective) + sizeof(void*));

std::string& LastError() {
  thread_local std::string message;
  return message;
}

steptape_status Fail(ErrorCode code, std::string_view message) noexcept {
  try {
    LastError() = message;
  } catch (const std::bad_alloc&) {
    LastError().clear();
  }
  switch (code) {
    case ErrorCode::kInvalidArgument:
      return STEPTAPE_INVALID_ARGUMENT;
    case ErrorCode::kAlreadyExists:
      return STEPTAPE_ALREADY_EXISTS;
    case ErrorCode::kNotFound:
      return STEPTAPE_NOT_FOUND;
    case ErrorCode::kUnsupported:
      return STEPTAPE_UNSUPPORTED;
    case ErrorCode::kNoSpace:
      return STEPTAPE_NO_SPACE;
    default:
      return STEPTAPE_IO_ERROR;
  }
}

template <typename Call>
steptape_status Catching(const Call& call) noexcept {
  try {
    call();
    return STEPTAPE_OK;
  } catch (const RecordingError& error) {
    return Fail(error.code(), error.what());
  } catch (const std::exception& error) {
    return Fail(ErrorCode::kIo, error.what());
  }
}

template <typename Call>
steptape_status IfOpen(steptape_recorder* handle, const Call& call) noexcept {
  return handle == nullptr ? STEPTAPE_OK : Catching([&] { call(handle->recorder); });
}

template <typename Call>
steptape_status IfActive(steptape_recorder* handle, const Call& call) noexcept {
  return steptape_active(handle) != 0 ? IfOpen(handle, call) : STEPTAPE_OK;
}

std::string_view Text(const char* text) { return text == nullptr ? "" : text; }

std::optional<int64_t> UnlessNone(int64_t number) {
  return number == STEPTAPE_NONE ? std::nullopt : std::optional(number);
}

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

Phase ToPhase(int32_t phase) { return static_cast<Phase>(std::min<uint32_t>(phase, 255)); }

Origin ToOrigin(const steptape_origin* origin) {
  if (origin == nullptr) return {};
  return {Text(origin->scope), Text(origin->source), Text(origin->graph), Text(origin->device)};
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
          {tensor->whole_shape, tensor->whole_shape == nullptr ? 0 : rank}};
}

Summary ToSummary(const steptape_summary& from) {
  return {from.count, from.nan, from.positive_inf, from.negative_inf, from.zero,      from.negative,
          from.min,   from.max, from.mean,         from.abs_mean,     from.deviation, from.fingerprint};
}

Collective ToCollective(const steptape_collective* from) {
  return from == nullptr ? Collective()
                         : Collective{Text(from->group), Text(from->ranks), from->sequence, from->completed != 0};
}

// `defaults`, overlaid with as much of `given` as its caller knew about.
template <typename Struct>
Struct Completed(const Struct* given, Struct defaults) {
  if (given == nullptr) return defaults;
  std::memcpy(&defaults, given, std::min(given->size, sizeof(Struct)));
  defaults.size = given->size;
  return defaults;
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

struct OpBuffers {
  std::vector<TensorRef> inputs;
  std::vector<TensorView> outputs;
  std::vector<Receipt> receipts;
};

void RecordOp(Recorder& recorder, const steptape_op_record& op, OpBuffers& buffers) {
  if (op.size == 0) return recorder.ReportFault("an op is not recorded: it was not initialised with STEPTAPE_OP_INIT");
  auto& [inputs, outputs, receipts] = buffers;
  for (size_t i = 0; op.inputs != nullptr && i < op.input_count; ++i) {
    inputs.emplace_back(Text(op.inputs[i]), op.input_calls == nullptr ? kLatestCall : op.input_calls[i]);
  }
  for (size_t i = 0; op.outputs != nullptr && i < op.output_count; ++i) outputs.push_back(ToView(&op.outputs[i]));
  receipts.resize(op.receipts == nullptr ? 0 : outputs.size());
  const Receipt same_as = op.same_as == nullptr ? Receipt() : std::bit_cast<Receipt>(*op.same_as);
  const Collective collective = ToCollective(op.collective);
  recorder.Op({.name = Text(op.name),
               .type = Text(op.type),
               .inputs = inputs,
               .outputs = outputs,
               .stream = op.stream,
               .task = op.task,
               .phase = ToPhase(op.phase),
               .forward = {Text(op.forward), op.forward_call},
               .origin = ToOrigin(op.origin),
               .kind = static_cast<Kind>(std::min<uint32_t>(op.kind, 255)),
               .receipts = receipts,
               .same_as = op.same_as == nullptr ? nullptr : &same_as,
               .arguments = Text(op.arguments),
               .keep = op.keep != 0,
               .collective = op.collective == nullptr ? nullptr : &collective});
}

// Allocates nothing once the thread's buffers have grown.
steptape_status RecordOp(Recorder& recorder, const steptape_op_record& op) noexcept {
  thread_local OpBuffers spare;
  OpBuffers buffers = std::move(spare);  // A callback may record another op on this thread meanwhile.
  buffers.inputs.clear();
  buffers.outputs.clear();
  buffers.receipts.clear();
  const steptape_status status = Catching([&] { RecordOp(recorder, op, buffers); });
  // Also after a failure, which may be an earlier fault of the writer's.
  std::ranges::transform(buffers.receipts, op.receipts,
                         [](const Receipt& receipt) { return std::bit_cast<steptape_receipt>(receipt); });
  spare = std::move(buffers);
  return status;
}

Recorder::Step TakeStep(steptape_recorder& handle, int64_t number) {
  const std::lock_guard lock(handle.mutex);
  auto entry = handle.open_steps.extract(number);
  return entry.empty() ? Recorder::Step() : std::move(entry.mapped());
}

}  // namespace

steptape_recorder* Recorder::NewCHandle() const {
  return recording_ == nullptr ? nullptr : new steptape_recorder{Recorder(recording_), {}, {}};
}

}  // namespace steptape

using namespace steptape;

const char* steptape_version() { return Version(); }

const char* steptape_last_error() { return LastError().c_str(); }

steptape_status steptape_open(const char* path, const steptape_options* options, steptape_recorder** recorder) {
  if (recorder == nullptr) return Fail(ErrorCode::kInvalidArgument, "steptape_open has nowhere to put the recorder");
  *recorder = nullptr;
  return Catching([&] {
    const Result<RecorderOptions> chosen = ToOptions(Completed(options, STEPTAPE_OPTIONS_INIT));
    Result<Recorder> opened = chosen.ok() ? Recorder::Open(std::string(Text(path)), *chosen) : chosen.error();
    if (!opened.ok()) throw RecordingError(opened.error());
    *recorder = new steptape_recorder{*std::move(opened), {}, {}};
  });
}

steptape_status steptape_close(steptape_recorder* recorder) {
  const std::unique_ptr<steptape_recorder> owned(recorder);
  const Status status = owned == nullptr ? Status() : owned->recorder.Close();
  return status.ok() ? STEPTAPE_OK : Fail(status.error().code, status.error().message);
}

steptape_status steptape_begin_step(steptape_recorder* recorder, const steptape_step_options* options, int64_t* step) {
  if (step != nullptr) *step = STEPTAPE_NONE;
  return IfOpen(recorder, [&](Recorder& to) {
    if (options != nullptr && options->size == 0) {
      to.ReportFault("a step's options are ignored: they were not initialised with STEPTAPE_STEP_INIT");
    }
    Recorder::Step begun = to.BeginStep(ToStepOptions(Completed(options, STEPTAPE_STEP_INIT)));
    if (begun.number() == kInitialStep) return;  // In a forked child, where the lock may be held for good.
    if (step != nullptr) *step = begun.number();
    const std::lock_guard lock(recorder->mutex);
    recorder->open_steps.emplace(begun.number(), std::move(begun));
  });
}

steptape_status steptape_end_step(steptape_recorder* recorder, int64_t step) {
  return step == STEPTAPE_NONE ? STEPTAPE_OK : IfOpen(recorder, [&](Recorder&) { TakeStep(*recorder, step).End(); });
}

void steptape_interrupt_step(steptape_recorder* recorder, int64_t step) {
  if (step != STEPTAPE_NONE) IfOpen(recorder, [&](Recorder&) { TakeStep(*recorder, step).Interrupt(); });
}

steptape_status steptape_begin_op(steptape_recorder* recorder, const char* name, const char* type, int32_t phase,
                                  const char* source) {
  return IfActive(recorder, [&](Recorder& to) { to.BeginOp({Text(name), Text(type), ToPhase(phase), Text(source)}); });
}

steptape_status steptape_end_op(steptape_recorder* recorder, const char* name, const char* type, int32_t phase,
                                const char* source) {
  return IfActive(recorder, [&](Recorder& to) { to.EndOp({Text(name), Text(type), ToPhase(phase), Text(source)}); });
}

steptape_status steptape_begin_collective(steptape_recorder* recorder, const char* type, int32_t phase,
                                          const char* source, const steptape_collective* collective) {
  return IfOpen(recorder, [&](Recorder& open) {
    open.BeginCollective({"", Text(type), ToPhase(phase), Text(source)}, ToCollective(collective));
  });
}

steptape_status steptape_op(steptape_recorder* recorder, const steptape_op_record* op) {
  return steptape_active(recorder) != 0 ? RecordOp(recorder->recorder, Completed(op, STEPTAPE_OP_INIT)) : STEPTAPE_OK;
}

steptape_status steptape_parameter(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                                   const steptape_origin* origin) {
  return IfActive(recorder, [&](Recorder& to) { to.Parameter(Text(name), ToView(value), ToOrigin(origin)); });
}

steptape_status steptape_state(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                               const steptape_origin* origin) {
  return IfActive(recorder, [&](Recorder& to) { to.State(Text(name), ToView(value), ToOrigin(origin)); });
}

steptape_status steptape_gradient(steptape_recorder* recorder, const char* parameter, const steptape_tensor* value,
                                  const steptape_origin* origin) {
  return IfActive(recorder, [&](Recorder& to) { to.Gradient(Text(parameter), ToView(value), ToOrigin(origin)); });
}

steptape_status steptape_input(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                               const steptape_origin* origin) {
  return IfActive(recorder, [&](Recorder& to) { to.Input(Text(name), ToView(value), ToOrigin(origin)); });
}

steptape_status steptape_log(steptape_recorder* recorder, const char* name, double value) {
  return IfActive(recorder, [&](Recorder& to) { to.Log(Text(name), value); });
}

steptape_status steptape_log_in_step(steptape_recorder* recorder, const char* name, double value, int64_t step) {
  return IfOpen(recorder, [&](Recorder& to) { to.Log(Text(name), value, UnlessNone(step)); });
}

steptape_status steptape_log_tensor(steptape_recorder* recorder, const char* name, const steptape_tensor* value) {
  return IfActive(recorder, [&](Recorder& to) { to.Log(Text(name), ToView(value)); });
}

steptape_status steptape_checkpoint(steptape_recorder* recorder, const char* path, const char* const* names,
                                    const steptape_tensor* values, size_t count) {
  return IfActive(recorder, [&](Recorder& to) {
    std::vector<NamedTensor> tensors;
    for (size_t i = 0; names != nullptr && values != nullptr && i < count; ++i)
      tensors.push_back({Text(names[i]), ToView(&values[i])});
    to.Checkpoint(Text(path), tensors);
  });
}

steptape_status steptape_overflow(steptape_recorder* recorder, int32_t stream, int64_t task, int64_t step) {
  return IfOpen(recorder, [&](Recorder& to) { to.Overflow(stream, task, UnlessNone(step)); });
}

steptape_status steptape_supply_summary(steptape_recorder* recorder, steptape_receipt receipt,
                                        const steptape_summary* summary) {
  return IfOpen(recorder, [&](Recorder& to) {
    if (summary == nullptr) return to.ReportFault("the summary that was supplied is NULL");
    const uint64_t own_fingerprint =
        summary->own_fingerprint == nullptr ? summary->fingerprint : *summary->own_fingerprint;
    to.Supply(std::bit_cast<Receipt>(receipt), ToSummary(*summary), own_fingerprint);
  });
}

steptape_status steptape_supply_values(steptape_recorder* recorder, steptape_receipt receipt,
                                       const steptape_tensor* value) {
  return IfOpen(recorder, [&](Recorder& to) { to.Supply(std::bit_cast<Receipt>(receipt), ToView(value)); });
}

int steptape_slice_of(const steptape_recorder* recorder, steptape_receipt receipt, int32_t ndim, int64_t* whole_shape,
                      int64_t* offset) {
  if (recorder == nullptr || whole_shape == nullptr || offset == nullptr) return 0;
  const std::optional<Slice> slice = recorder->recorder.SliceOf(std::bit_cast<Receipt>(receipt));
  if (!slice || std::ssize(slice->offset) != ndim) return 0;
  std::ranges::copy(slice->whole_shape, whole_shape);
  std::ranges::copy(slice->offset, offset);
  return 1;
}

steptape_status steptape_report_fault(steptape_recorder* recorder, const char* message) {
  return IfOpen(recorder, [&](Recorder& to) { to.ReportFault(Text(message)); });
}

steptape_status steptape_trigger(steptape_recorder* recorder, const char* reason, int* fired) {
  bool has_fired = false;
  const steptape_status status = IfOpen(recorder, [&](Recorder& to) { has_fired = to.Trigger(Text(reason)); });
  if (fired != nullptr) *fired = has_fired ? 1 : 0;
  return status;
}

int steptape_wants_parameters_before(const steptape_recorder* recorder) {
  return recorder != nullptr && recorder->recorder.WantsParametersBefore() ? 1 : 0;
}

steptape_status steptape_parameter_before(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                                          const steptape_origin* origin) {
  return IfActive(recorder, [&](Recorder& to) { to.ParameterBefore(Text(name), ToView(value), ToOrigin(origin)); });
}

int steptape_active(const steptape_recorder* recorder) {
  return recorder != nullptr && recorder->recorder.active() ? 1 : 0;
}

steptape_status steptape_pause(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.Pause(); });
}

steptape_status steptape_resume(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.Resume(); });
}

steptape_status steptape_note_early_end(steptape_recorder* recorder, int32_t cause, const char* type,
                                        const char* message, const char* source) {
  return IfOpen(recorder, [&](Recorder& to) {
    if (cause < STEPTAPE_END_EXCEPTION || cause > STEPTAPE_END_EXIT)
      return to.ReportFault("the cause of an early end must be a steptape_end_cause");
    to.NoteEarlyEnd({static_cast<EarlyEnd::Cause>(cause), std::string(Text(type)), std::string(Text(message)),
                     std::string(Text(source))});
  });
}

steptape_status steptape_flush(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.Flush(); });
}

void steptape_get_stats(const steptape_recorder* recorder, steptape_stats* stats, size_t size) {
  steptape_stats all = {};
  if (recorder != nullptr) {
    const RecorderStats from = recorder->recorder.stats();
    all = {recorder->recorder.attempt(), from.steps_written,  from.bytes_written,     from.faults,
           from.steps_dropped,           from.values_dropped, from.summaries_dropped, from.triggers};
  }
  if (stats == nullptr) return;
  std::memset(stats, 0, size);
  std::memcpy(stats, &all, std::min(size, sizeof(all)));
}
