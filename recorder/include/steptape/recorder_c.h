/* The recorder for C, and for code built with another C++ compiler. It mirrors steptape/recorder.h, which has the full
 * contracts.
 *
 * Strings are NUL-terminated, and NULL means empty. A call keeps none of your pointers, but for the callbacks and the
 * `context` of the options. A NULL recorder is a disabled one. Recording calls return STEPTAPE_OK unless the recorder
 * is strict.
 *
 * Start a struct that has a `size` from its INIT macro, and any other from zeros. Later versions add fields after the
 * last of the former, and behind the `extension` of the latter, so a program that was built with this header goes on
 * working. */
#ifndef STEPTAPE_RECORDER_C_H
#define STEPTAPE_RECORDER_C_H

/* NOLINTBEGIN(modernize-*): this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef STEPTAPE_API
#define STEPTAPE_API __attribute__((visibility("default")))
#endif

typedef struct steptape_recorder steptape_recorder;

/* Later versions may add other failures. */
typedef enum {
  STEPTAPE_OK = 0,
  STEPTAPE_INVALID_ARGUMENT = 1,
  STEPTAPE_ALREADY_EXISTS = 2,
  STEPTAPE_IO_ERROR = 3,
  STEPTAPE_NOT_FOUND = 4,
  STEPTAPE_UNSUPPORTED = 5,
  STEPTAPE_NO_SPACE = 6
} steptape_status;

enum {
  STEPTAPE_BOOL = 1,
  STEPTAPE_INT8 = 2,
  STEPTAPE_INT16 = 3,
  STEPTAPE_INT32 = 4,
  STEPTAPE_INT64 = 5,
  STEPTAPE_UINT8 = 6,
  STEPTAPE_UINT16 = 7,
  STEPTAPE_UINT32 = 8,
  STEPTAPE_UINT64 = 9,
  STEPTAPE_FLOAT16 = 10,
  STEPTAPE_FLOAT32 = 11,
  STEPTAPE_FLOAT64 = 12,
  STEPTAPE_BFLOAT16 = 13,
  STEPTAPE_FLOAT8_E4M3FN = 14,
  STEPTAPE_FLOAT8_E5M2 = 15,
  STEPTAPE_COMPLEX64 = 16,
  STEPTAPE_COMPLEX128 = 17,
  STEPTAPE_FLOAT8_E4M3FNUZ = 18,
  STEPTAPE_FLOAT8_E5M2FNUZ = 19,
  STEPTAPE_FLOAT8_E8M0FNU = 20,
  STEPTAPE_FLOAT4_E2M1FN = 21,
  STEPTAPE_FLOAT4_E2M1FN_X2 = 22
};
enum { STEPTAPE_FORWARD = 0, STEPTAPE_BACKWARD = 1, STEPTAPE_RECOMPUTE = 2, STEPTAPE_OPTIMIZER = 3 };
enum {
  STEPTAPE_OUTPUT = 0,
  STEPTAPE_PARAMETER = 1,
  STEPTAPE_GRADIENT = 2,
  STEPTAPE_INPUT = 3,
  STEPTAPE_STATE = 4,
  STEPTAPE_LOGGED = 5,
  STEPTAPE_BEFORE = 6,
  STEPTAPE_RERUN = 7,
  STEPTAPE_SAVED = 8
};
enum { STEPTAPE_OWES_NOTHING = 0, STEPTAPE_OWES_SUMMARY = 1, STEPTAPE_OWES_VALUES = 2 };
enum { STEPTAPE_IF_EXISTS_APPEND = 0, STEPTAPE_IF_EXISTS_ERROR = 1 };
/* In place of a stream, task, call, rank, world size, step number or time. */
enum { STEPTAPE_NONE = -1 };

enum { STEPTAPE_DEVICE_CUDA = 1, STEPTAPE_DEVICE_OTHER = 2 };

/* Which device a tensor lies on, and the stream on which it has been written. */
typedef struct {
  int32_t api;
  int32_t index;
  void* stream; /* A cudaStream_t or CUstream. */
  int32_t conjugated;
  int32_t negated;
  const void* extension; /* NULL. */
} steptape_device;

typedef struct {
  const void* data;
  int32_t dtype;
  int32_t ndim;
  const int64_t* shape;
  const int64_t* strides;     /* In elements. NULL means row-major. */
  const char* skipped;        /* Why the tensor cannot be read, if it cannot. */
  int32_t deferred;           /* Only its dtype and shape are given now. See steptape_supply_summary. */
  const char* placement;      /* For a part of a larger tensor. */
  const int64_t* whole_shape; /* NULL, or `ndim` sizes. */
  const void* extension;      /* NULL for host memory, or a steptape_device. */
} steptape_tensor;

typedef struct {
  int64_t step;
  uint32_t row;
  int32_t owed;
  uint64_t fingerprint;
} steptape_receipt;

typedef struct {
  uint64_t count, nan, positive_inf, negative_inf, zero, negative;
  double min, max, mean, abs_mean, deviation;
  uint64_t fingerprint;            /* A slice's is keyed by index in the whole tensor. See steptape_slice_of. */
  const uint64_t* own_fingerprint; /* NULL, or a slice's as if it stood alone, which a rerun needs. */
  const void* extension;           /* NULL. */
} steptape_summary;

typedef struct {
  const char* key;
  const char* value;
} steptape_tag;

/* A rule that has fired. It and its strings last for the call that it is passed to. */
typedef struct {
  const char* reason;
  int64_t step;
  const char* tensor;
  const char* op_type;
  const char* source;
} steptape_trigger_info;

typedef enum { STEPTAPE_END_EXCEPTION = 1, STEPTAPE_END_INTERRUPT = 2, STEPTAPE_END_EXIT = 3 } steptape_end_cause;

/* For max_stall_ms and close_timeout_ms. */
#define STEPTAPE_FOREVER INT64_MAX

typedef struct {
  size_t size;

  const char* const* keep;
  size_t keep_count;
  const char* keep_steps; /* NULL means all. */
  const char* dump_config;
  const char* const* include;
  size_t include_count;
  const char* const* exclude;
  size_t exclude_count;
  int64_t every;
  int64_t start_step;
  int32_t if_exists;

  int32_t rank;
  int32_t world_size;
  const char* run_id; /* NULL means the launcher's. */
  const steptape_tag* environment;
  size_t environment_count;

  uint64_t queue_bytes;
  int64_t max_stall_ms;
  uint64_t shadow_bytes;
  uint64_t segment_bytes;
  uint64_t budget_bytes;
  uint64_t snapshot_bytes;
  int32_t sync;
  int64_t close_timeout_ms;

  const char* const* trigger;
  size_t trigger_count;
  void (*on_trigger)(void* context, const steptape_trigger_info* trigger);
  int64_t pin_before;
  int64_t pin_after;
  int64_t trigger_cooldown;

  int32_t strict;
  void (*log)(void* context, const char* message);
  /* Calls task(task_context, i) for each i below count, on any threads, and returns when all have finished. */
  void (*parallel_for)(void* context, size_t count, void (*task)(void* task_context, size_t i), void* task_context);
  void* context; /* For the three callbacks, until steptape_close returns. */
} steptape_options;

/* A line for each group of fields. */
/* clang-format off */
#define STEPTAPE_OPTIONS_INIT {                                                           \
    sizeof(steptape_options),                                                             \
    NULL, 0, NULL, NULL, NULL, 0, NULL, 0, 1, 0, STEPTAPE_IF_EXISTS_APPEND,               \
    STEPTAPE_NONE, STEPTAPE_NONE, NULL, NULL, 0,                                          \
    256ULL << 20, 2000, 256ULL << 20, 256ULL << 20, 4ULL << 30, 0, 0, 30000,              \
    NULL, 0, NULL, 10, 10, 100,                                                           \
    0, NULL, NULL, NULL}
/* clang-format on */

typedef struct {
  size_t size;
  int64_t number; /* STEPTAPE_NONE means the next. */
  const steptape_tag* tags;
  size_t tag_count;
  /* For a step that is not happening now, both: nanoseconds since the Unix epoch. */
  int64_t begin_ns;
  int64_t end_ns;
} steptape_step_options;

#define STEPTAPE_STEP_INIT \
  { sizeof(steptape_step_options), STEPTAPE_NONE, NULL, 0, STEPTAPE_NONE, STEPTAPE_NONE }

typedef struct {
  const char* source_text;
  const char* user_source;
  const char* user_text;
  const char* fused;     /* See steptape::Origin. */
  const void* extension; /* NULL. */
} steptape_lines;

/* The bits that a front end is likely to state. steptape/meaning.h has all, and the recorder implies the others. */
enum {
  STEPTAPE_EFFECT_PRIMITIVE = 1 << 0,
  STEPTAPE_EFFECT_VIEW = 1 << 1,
  STEPTAPE_EFFECT_COPY = 1 << 2,
  STEPTAPE_EFFECT_FILL = 1 << 3,
  STEPTAPE_EFFECT_RANDOM = 1 << 4,
  STEPTAPE_EFFECT_IN_PLACE = 1 << 5,
  STEPTAPE_EFFECT_UPDATE = 1 << 6,
  STEPTAPE_EFFECT_MODULE = 1 << 7,
  STEPTAPE_EFFECT_COMPILED = 1 << 8,
  STEPTAPE_EFFECT_NO_GRAD = 1 << 26
};
enum {
  STEPTAPE_ROLE_MASTER_WEIGHT = 6,
  STEPTAPE_ROLE_APPLIED_GRADIENT = 8,
  STEPTAPE_ROLE_OPTIMIZER_STATE = 9,
  STEPTAPE_ROLE_LATER_WRITE = 10,
  STEPTAPE_ROLE_MODEL_OUTPUT = 12,
  STEPTAPE_ROLE_CARRIED_GRADIENT = 13
};
enum { STEPTAPE_UNKNOWN = 0, STEPTAPE_NO = 1, STEPTAPE_YES = 2 };

typedef struct {
  uint32_t effects;
  int32_t role;
  int32_t trainable;
  int32_t training;
  int32_t optimizer; /* Its number plus 1, or 0 for none. */
  int32_t group;     /* The parameter's group in that optimizer. */
  const char* owner;
  const void* extension; /* NULL. */
} steptape_meaning;

typedef struct {
  const char* scope;
  const char* source;
  const char* graph;
  const char* device;
  const void* extension; /* NULL, or a steptape_lines. */
} steptape_origin;

typedef struct {
  const char* group;
  const char* ranks;
  int64_t sequence;
  int32_t completed;
  const void* extension; /* NULL. */
} steptape_collective;

typedef struct {
  size_t size;
  const char* name;
  const char* type;
  const char* const* inputs;
  const int32_t* input_calls; /* NULL means the latest call of each input. */
  size_t input_count;
  const steptape_tensor* outputs;
  size_t output_count;
  int32_t stream;
  int32_t phase;
  int64_t task;
  const char* forward;
  int32_t forward_call;
  const steptape_origin* origin;
  int32_t kind;
  steptape_receipt* receipts; /* NULL, or room for an entry per output. An inactive recorder leaves them alone. */
  const steptape_receipt* same_as;
  const char* arguments;
  int32_t keep;
  const steptape_collective* collective;
  uint64_t node; /* 0, or what steptape_register gave. */
  const steptape_meaning* meaning;
} steptape_op_record;

#define STEPTAPE_OP_INIT                                                                                            \
  {                                                                                                                 \
    sizeof(steptape_op_record), NULL, NULL, NULL, NULL, 0, NULL, 0, STEPTAPE_NONE, STEPTAPE_FORWARD, STEPTAPE_NONE, \
        NULL, STEPTAPE_NONE, NULL, STEPTAPE_OUTPUT, NULL, NULL, NULL, 0, NULL, 0, NULL                              \
  }

typedef struct {
  uint64_t attempt;
  uint64_t steps_written;
  uint64_t bytes_written;
  uint64_t faults;
  uint64_t steps_dropped;
  uint64_t values_dropped;
  uint64_t summaries_dropped;
  uint64_t triggers;
} steptape_stats;

/* The library's, as in "0.1.0". */
STEPTAPE_API const char* steptape_version(void);
/* The message of the calling thread's last failed call. It lasts until the next one. */
STEPTAPE_API const char* steptape_last_error(void);

/* `options` may be NULL. On failure *recorder is NULL. */
STEPTAPE_API steptape_status steptape_open(const char* path, const steptape_options* options,
                                           steptape_recorder** recorder);
/* Frees the recorder, which no other thread may be using. Returns the first fault there was, strict or not. */
STEPTAPE_API steptape_status steptape_close(steptape_recorder* recorder);

/* `options` may be NULL. *step, if `step` is not NULL, gets the number to end it by, whatever the call returns. */
STEPTAPE_API steptape_status steptape_begin_step(steptape_recorder* recorder, const steptape_step_options* options,
                                                 int64_t* step);
STEPTAPE_API steptape_status steptape_end_step(steptape_recorder* recorder, int64_t step);
STEPTAPE_API void steptape_interrupt_step(steptape_recorder* recorder, int64_t step);

STEPTAPE_API steptape_status steptape_begin_op(steptape_recorder* recorder, const char* name, const char* type,
                                               int32_t phase, const char* source);
STEPTAPE_API steptape_status steptape_end_op(steptape_recorder* recorder, const char* name, const char* type,
                                             int32_t phase, const char* source);
STEPTAPE_API steptape_status steptape_begin_collective(steptape_recorder* recorder, const char* type, int32_t phase,
                                                       const char* source, const steptape_collective* collective);
STEPTAPE_API steptape_status steptape_op(steptape_recorder* recorder, const steptape_op_record* op);
/* The ops' tensors on a GPU share a launch. */
STEPTAPE_API steptape_status steptape_ops(steptape_recorder* recorder, const steptape_op_record* ops, size_t count);
/* Gives the op's `node`, or 0 if it cannot be registered. Of its outputs only `output_count` is read. */
STEPTAPE_API uint64_t steptape_register(steptape_recorder* recorder, const steptape_op_record* op);
/* `origin` may be NULL. */
STEPTAPE_API steptape_status steptape_parameter(steptape_recorder* recorder, const char* name,
                                                const steptape_tensor* value, const steptape_origin* origin);
STEPTAPE_API steptape_status steptape_state(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                                            const steptape_origin* origin);
STEPTAPE_API steptape_status steptape_gradient(steptape_recorder* recorder, const char* parameter,
                                               const steptape_tensor* value, const steptape_origin* origin);
STEPTAPE_API steptape_status steptape_input(steptape_recorder* recorder, const char* name, const steptape_tensor* value,
                                            const steptape_origin* origin);
STEPTAPE_API steptape_status steptape_log(steptape_recorder* recorder, const char* name, double value);
STEPTAPE_API steptape_status steptape_log_in_step(steptape_recorder* recorder, const char* name, double value,
                                                  int64_t step);
STEPTAPE_API steptape_status steptape_log_tensor(steptape_recorder* recorder, const char* name,
                                                 const steptape_tensor* value);
/* `names` and `values` have `count` entries, which may be 0. */
STEPTAPE_API steptape_status steptape_checkpoint(steptape_recorder* recorder, const char* path,
                                                 const char* const* names, const steptape_tensor* values, size_t count);
/* `step` is STEPTAPE_NONE for the current one. */
STEPTAPE_API steptape_status steptape_overflow(steptape_recorder* recorder, int32_t stream, int64_t task, int64_t step);
STEPTAPE_API steptape_status steptape_await_devices(steptape_recorder* recorder);
/* *dropped, if `dropped` is not NULL, gets whether the ops since steptape_begin_tentative were taken out of the step.
 */
STEPTAPE_API steptape_status steptape_begin_tentative(steptape_recorder* recorder);
STEPTAPE_API steptape_status steptape_drop_tentative(steptape_recorder* recorder, const char* graph, uint64_t calls,
                                                     int* dropped);
STEPTAPE_API steptape_status steptape_keep_tentative(steptape_recorder* recorder);

/* Call the first two around the capture of a CUDA graph, and the next two around each launch of it. */
STEPTAPE_API steptape_status steptape_begin_capture(steptape_recorder* recorder);
STEPTAPE_API steptape_status steptape_end_capture(steptape_recorder* recorder, uint64_t* graph);
STEPTAPE_API steptape_status steptape_begin_replay(steptape_recorder* recorder, uint64_t graph, void* stream);
STEPTAPE_API steptape_status steptape_end_replay(steptape_recorder* recorder, uint64_t graph, int launched);
STEPTAPE_API steptape_status steptape_drop_graph(steptape_recorder* recorder, uint64_t graph);
/* Each gives what is owed for a tensor that is deferred, or lies on a STEPTAPE_DEVICE_OTHER. */
STEPTAPE_API steptape_status steptape_supply_summary(steptape_recorder* recorder, steptape_receipt receipt,
                                                     const steptape_summary* summary);
STEPTAPE_API steptape_status steptape_supply_values(steptape_recorder* recorder, steptape_receipt receipt,
                                                    const steptape_tensor* value);
/* Whether the deferred tensor is a slice of a whole, and has `ndim` dimensions. If so each array gets `ndim` entries.
 */
STEPTAPE_API int steptape_slice_of(const steptape_recorder* recorder, steptape_receipt receipt, int32_t ndim,
                                   int64_t* whole_shape, int64_t* offset);
STEPTAPE_API steptape_status steptape_report_fault(steptape_recorder* recorder, const char* message);

/* *fired, if `fired` is not NULL, gets 0 if this reason is cooling down. */
STEPTAPE_API steptape_status steptape_trigger(steptape_recorder* recorder, const char* reason, int* fired);
STEPTAPE_API int steptape_wants_parameters_before(const steptape_recorder* recorder);
STEPTAPE_API steptape_status steptape_parameter_before(steptape_recorder* recorder, const char* name,
                                                       const steptape_tensor* value, const steptape_origin* origin);

STEPTAPE_API int steptape_active(const steptape_recorder* recorder);
STEPTAPE_API steptape_status steptape_pause(steptape_recorder* recorder);
STEPTAPE_API steptape_status steptape_resume(steptape_recorder* recorder);
/* Stores why the run is about to end. `cause` is a steptape_end_cause, and `source` is "file:line". Any text may be
 * NULL. An error is charged to the op that has begun and not ended, if there is one. Call it before steptape_close. */
STEPTAPE_API steptape_status steptape_note_early_end(steptape_recorder* recorder, int32_t cause, const char* type,
                                                     const char* message, const char* source);
STEPTAPE_API steptape_status steptape_flush(steptape_recorder* recorder);
/* `size` is sizeof(steptape_stats). Counts that this library does not know are 0. */
STEPTAPE_API void steptape_get_stats(const steptape_recorder* recorder, steptape_stats* stats, size_t size);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
