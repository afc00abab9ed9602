#include "steptape/recorder_c.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <map>
#include <mutex>

#include "core/errors.h"
#include "recorder/base/environment.h"
#include "recorder/c_structs.h"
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
               sizeof(steptape_origin) == 40 && sizeof(steptape_collective) == 40 && sizeof(steptape_device) == 32));
static_assert(sizeof(steptape_options) == offsetof(steptape_options, context) + sizeof(void*));
static_assert(sizeof(steptape_step_options) == offsetof(steptape_step_options, end_ns) + sizeof(int64_t));
static_assert(sizeof(steptape_op_record) == offsetof(steptape_op_record, meaning) + sizeof(void*));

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

steptape_status RecordOps(Recorder& recorder, const steptape_op_record* ops, size_t count) noexcept {
  thread_local std::unique_ptr<OpConverter> spare;
  std::unique_ptr<OpConverter> converter =
      std::move(spare);  // A callback may record another op on this thread meanwhile.
  bool converted = false;
  const steptape_status status = Catching([&] {
    if (ops == nullptr || ops->size == 0)
      return recorder.ReportFault("an op is not recorded: it was not initialised with STEPTAPE_OP_INIT");
    if (converter == nullptr) converter = std::make_unique<OpConverter>();
    const Span<OpRecord> records = converter->Convert(ops, count);
    converted = true;
    recorder.Ops(records);
  });
  if (converted) converter->CopyReceiptsBack();  // Also after a failure, which may be an earlier fault of the writer's.
  spare = std::move(converter);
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
  return steptape_ops(recorder, op, 1);
}

steptape_status steptape_ops(steptape_recorder* recorder, const steptape_op_record* ops, size_t count) {
  return steptape_active(recorder) != 0 && count > 0 ? RecordOps(recorder->recorder, ops, count) : STEPTAPE_OK;
}

uint64_t steptape_register(steptape_recorder* recorder, const steptape_op_record* op) {
  uint64_t node = 0;
  if (op == nullptr || op->size == 0) return node;
  IfOpen(recorder, [&](Recorder& to) { node = to.Register(OpConverter().Convert(op, 1, /*reads_outputs=*/false)[0]); });
  return node;
}

steptape_status steptape_await_devices(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.AwaitDevices(); });
}

steptape_status steptape_begin_tentative(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.BeginTentative(); });
}

steptape_status steptape_drop_tentative(steptape_recorder* recorder, const char* graph, uint64_t calls, int* dropped) {
  if (dropped != nullptr) *dropped = 0;
  return IfOpen(recorder, [&](Recorder& to) {
    if (to.DropTentative(Text(graph), calls) && dropped != nullptr) *dropped = 1;
  });
}

steptape_status steptape_keep_tentative(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.KeepTentative(); });
}

steptape_status steptape_begin_capture(steptape_recorder* recorder) {
  return IfOpen(recorder, [](Recorder& to) { to.BeginCapture(); });
}

steptape_status steptape_end_capture(steptape_recorder* recorder, uint64_t* graph) {
  uint64_t captured = 0;
  const steptape_status status = IfOpen(recorder, [&](Recorder& to) { captured = to.EndCapture(); });
  if (graph != nullptr) *graph = captured;
  return status;
}

steptape_status steptape_begin_replay(steptape_recorder* recorder, uint64_t graph, void* stream) {
  return IfOpen(recorder, [&](Recorder& to) { to.BeginReplay(graph, stream); });
}

steptape_status steptape_end_replay(steptape_recorder* recorder, uint64_t graph, int launched) {
  return IfOpen(recorder, [&](Recorder& to) { to.EndReplay(graph, launched != 0); });
}

steptape_status steptape_drop_graph(steptape_recorder* recorder, uint64_t graph) {
  return IfOpen(recorder, [&](Recorder& to) { to.DropGraph(graph); });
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
