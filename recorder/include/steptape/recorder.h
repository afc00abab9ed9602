#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "steptape/api.h"
#include "steptape/kinds.h"
#include "steptape/meaning.h"
#include "steptape/parallel_for.h"
#include "steptape/result.h"
#include "steptape/run_facts.h"
#include "steptape/summary.h"
#include "steptape/tensor_view.h"

struct steptape_recorder;

namespace steptape {

class FileSystem;
class Recording;

using Tags = std::vector<std::pair<std::string, std::string>>;

// What to do when the trace already holds this rank. Neither choice overwrites anything.
enum class IfExists { kAppend, kError };

// A rule that has fired, and the first tensor of the step on which it did.
struct Trigger {
  std::string reason;  // The rule, as it was written.
  int64_t step = kInitialStep;
  std::string tensor = {};
  std::string op_type = {};
  std::string source = {};
};

// For `max_stall` and `close_timeout`.
inline constexpr std::chrono::milliseconds kForever = std::chrono::milliseconds::max();

struct RecorderOptions {
  // Every tensor gets a summary. These patterns pick those whose values are kept too: globs such as "*.weight", kinds
  // such as "gradients", or both, as in "gradients:fc*".
  std::vector<std::string> keep = {};
  // The steps in which they are kept: "all", "0|5-8", "100-", "every 50".
  std::string keep_steps = "all";
  // The path of a MindSpore dump configuration, in place of those two. What it would dump is kept.
  std::string dump_config = {};
  // Patterns like those of `keep`. Only tensors that match `include`, if it is given, and not `exclude` are read. The
  // others keep their place in the order, and are marked as skipped. Logged values are always read.
  std::vector<std::string> include = {};
  std::vector<std::string> exclude = {};
  // Only steps whose number is a multiple of this are recorded at all.
  int64_t every = 1;
  int64_t start_step = 0;
  IfExists if_exists = IfExists::kAppend;

  // By default these come from the launcher's environment variables.
  std::optional<uint32_t> rank = {};
  std::optional<uint32_t> world_size = {};
  std::optional<std::string> run_id = {};
  // Stored with the trace: the framework's version, flags that affect results.
  Tags environment = {};

  // What may wait in memory for the writer thread.
  uint64_t queue_bytes = uint64_t{256} << 20;
  // How long a slow disk may hold up the run at a stretch. After that values are dropped, then summaries, and the order
  // of ops last. The trace says so.
  std::chrono::milliseconds max_stall{2000};
  // Memory for copies of the parameters, from which each step's change is measured. A copy lies on its parameter's
  // device. The change of a parameter that does not fit is estimated from a sample, unless this is 0. Kept parameters
  // may take as much again, to be stored as differences.
  uint64_t shadow_bytes = uint64_t{256} << 20;
  // A new segment starts when the files of the current one reach this size, or 1/16 of the budget.
  uint64_t segment_bytes = uint64_t{256} << 20;
  // The most that this rank's files may take, over all its attempts. Old values go first, then old steps, then
  // roll-ups.
  uint64_t budget_bytes = uint64_t{4} << 30;
  // For an adapter that makes steps rerunnable: the size of a snapshot. The budget must hold two, and the ring then
  // removes old steps before it leaves values less room than that.
  uint64_t snapshot_bytes = 0;
  // Makes written steps survive a power cut too: several times a second, and before Flush and Close return.
  bool sync = false;
  // How long Flush and Close wait for the disk, and for a device. Other calls wait for a device 20 times as long.
  std::chrono::milliseconds close_timeout{30'000};

  // Rules, as `steptape check` takes them, to evaluate on every tensor as it is recorded. One that fires pins the steps
  // around it against the budget, keeps the tensors that it hit and the parameters, and logs a line.
  std::vector<std::string> trigger = {};
  // Called when one fires, on the thread that recorded the tensor. For a tensor on a device, any thread may call it
  // when the summary arrives. It may use the recorder.
  std::function<void(const Trigger&)> on_trigger = {};
  // How many recorded steps are pinned on each side of a trigger's.
  int64_t pin_before = 10;
  int64_t pin_after = 10;
  // For how many steps a rule then rests. That doubles for as long as it keeps hitting.
  int64_t trigger_cooldown = 100;

  // Throw RecordingError on a fault, instead of logging it and going on.
  bool strict = false;
  // Gets each kind of fault once, and a line for each trigger, on any thread. By default they go to standard error.
  std::function<void(std::string_view message)> log = {};
  // Large tensors are summarised on the calling thread alone unless this is set.
  ParallelFor parallel_for = {};
  // The attempt of this rank that the run resumes, if the caller knows it. Otherwise a `start_step` above 0 resumes the
  // latest attempt that had the same model.
  std::optional<uint32_t> resumes_attempt = {};

  // For Steptape's own tests.
  FileSystem* file_system = nullptr;
};

// A tensor recorded earlier, as NAME or NAME:SLOT. `call` picks among repeats of NAME within the step.
struct TensorRef {
  constexpr TensorRef() = default;
  constexpr TensorRef(std::string_view name, int32_t repeat = kLatestCall) : tensor(name), call(repeat) {}
  constexpr TensorRef(const char* name) : tensor(name) {}
  TensorRef(const std::string& name) : tensor(name) {}

  std::string_view tensor = {};
  int32_t call = kLatestCall;
};

// Where and when something ran. All of it is optional.
struct Origin {
  std::string_view scope = {};   // The path of the module that it belongs to.
  std::string_view source = {};  // "file:line".
  std::string_view graph = {};   // For steps that run several graphs.
  std::string_view device = {};
  std::string_view source_text = {};  // The code on that line.
  std::string_view user_source = {};  // The nearest "file:line" outside installed packages.
  std::string_view user_text = {};
  // For a fused kernel, a line for each op in it: its type, scope, "file:line" and code, with tabs between them.
  std::string_view fused = {};
};

// Where a tensor went, and what the recorder still needs of it if it was deferred.
struct Receipt {
  enum class Owed : int32_t { kNothing = 0, kSummary = 1, kValues = 2 };
  int64_t step = kInitialStep;
  uint32_t row = 0;
  Owed owed = Owed::kNothing;
  uint64_t fingerprint = 0;  // Unless it is deferred or skipped. A part's is keyed as if it stood alone.
};

// An exchange between ranks is two ops. The first comes before it starts, and its outputs are what this rank sends. The
// second comes once it has completed, and its outputs are what this rank received.
struct Collective {
  std::string_view group;  // A name that its ranks agree on.
  std::string_view ranks;  // Those of the group, as in "0-3".
  int64_t sequence = 0;    // Counts the group's collectives, alike on all its ranks.
  bool completed = false;
};

// Where a part lies in its whole tensor.
struct Slice {
  std::vector<int64_t> whole_shape;
  std::vector<int64_t> offset;
};

// What Recorder::Register and Recorder::EndCapture give. Neither is ever 0.
using NodeId = uint64_t;
using GraphId = uint64_t;

// An op that has just finished.
struct OpRecord {
  std::string_view name = {};
  std::string_view type = {};
  Span<TensorRef> inputs = {};
  Span<TensorView> outputs = {};
  // What an overflow report names this op by. Ops of one stream keep their order; streams may interleave.
  int32_t stream = kNoId;
  int64_t task = kNoId;
  Phase phase = Phase::kForward;
  TensorRef forward = {};  // For a backward op, the op that it differentiates.
  Origin origin = {};
  // With another kind this records one parameter, gradient or the like, under exactly this name and with these edges.
  Kind kind = Kind::kOutput;
  // Room for an entry per output, which the call fills in unless the recorder is inactive. Deferred outputs need it.
  std::span<Receipt> receipts = {};
  // A promise that the only output holds the same elements as this earlier tensor of the step, which spares reading it.
  const Receipt* same_as = nullptr;
  // What else the result depends on, as in "dim=1, eps=1e-05". `diff` compares it. The first 256 bytes are stored.
  std::string_view arguments = {};
  // Keeps the outputs' values, whatever the options select.
  bool keep = false;
  const Collective* collective = nullptr;
  // A registered node, in place of `name`, `type`, `inputs`, `phase`, `forward`, `origin`, `kind`, `meaning` and
  // `owner`.
  NodeId node = 0;
  Meaning meaning = {};
  std::string_view owner = {};  // The parameter that it belongs to. "P.grad" and "P.opt.NAME" imply P.
};

struct NamedTensor {
  std::string_view name;
  TensorView value;
};

// An op that is about to run.
struct OpStart {
  std::string_view name;
  std::string_view type = {};
  Phase phase = Phase::kForward;
  std::string_view source = {};
};

struct StepOptions {
  // By default one more than the last. Numbers must rise.
  std::optional<int64_t> number = {};
  Tags tags = {};
  // For a step that is not happening now: when it began and ended, in nanoseconds since the Unix epoch.
  std::optional<std::pair<int64_t, int64_t>> times_ns = {};
};

// Why a run ends before its work is done.
struct EarlyEnd {
  enum class Cause { kException = 1, kInterrupt = 2, kExit = 3 };

  Cause cause = Cause::kException;
  std::string type = {};  // The exception's class.
  std::string message = {};
  std::string source = {};       // The "file:line" that raised it.
  bool inside_op = true;         // If false, it was not raised by an op that BeginOp announced.
  bool follows_peer = false;     // It only reports that another rank has gone.
  std::string source_text = {};  // These three are as in Origin.
  std::string user_source = {};
  std::string user_text = {};
};

struct RecorderStats {
  uint64_t steps_written = 0;
  uint64_t bytes_written = 0;
  uint64_t faults = 0;
  uint64_t steps_dropped = 0;
  uint64_t values_dropped = 0;
  uint64_t summaries_dropped = 0;  // In steps.
  uint64_t triggers = 0;
};

// Thrown by a strict recorder, and by no other.
class STEPTAPE_API RecordingError : public std::runtime_error {
 public:
  explicit RecordingError(const Error& error) : std::runtime_error(error.message), code_(error.code) {}
  ErrorCode code() const { return code_; }

 private:
  ErrorCode code_;
};

// Writes one rank's attempt at a run into a trace.
//
// Every method but the move operations is thread-safe. Recording calls read their arguments before they return, but
// for a GPU's memory, and leave compression and I/O to a background thread. They belong to the newest open step that
// the calling thread began, or else to the newest open step. Calls before the first step make up the initial state. In
// a forked child the recorder does nothing.
class STEPTAPE_API Recorder {
 public:
  // Ends its step when it goes out of scope. It may outlive the recorder.
  class STEPTAPE_API Step {
   public:
    Step() = default;
    Step(Step&&) noexcept = default;
    Step& operator=(Step&& other) noexcept;
    ~Step();

    int64_t number() const { return number_; }
    // False if `every` or a pause leaves it out.
    bool recorded() const { return recorded_; }
    void End();
    // Ends a step that an error cut short, as leaving its scope by an exception does. What it holds is kept.
    void Interrupt() noexcept;

   private:
    friend class Recorder;
    Step(std::shared_ptr<Recording> recording, int64_t number, bool recorded);
    void Finish(bool interrupted) noexcept;

    std::shared_ptr<Recording> recording_;
    int64_t number_ = kInitialStep;
    bool recorded_ = false;
    int exceptions_at_start_ = 0;
  };

  // A recorder that records nothing, at the cost of one load and branch a call.
  Recorder() = default;
  // Creates the directory if need be. Fails on a wrong option, if this rank is being recorded there already, or if
  // the directory cannot hold a trace, and has then changed nothing. A full disk is a fault, and no failure.
  static Result<Recorder> Open(const std::string& path, const RecorderOptions& options = {});
  // Fails where Open would, as far as that is known without taking a rank. It leaves nothing behind.
  static Status CheckOpen(const std::string& path, const RecorderOptions& options = {});

  Recorder(Recorder&& other) noexcept;
  Recorder& operator=(Recorder&& other) noexcept;
  // Closes the recorder, after firing a trigger if an exception is leaving its scope.
  ~Recorder();

  // False while calls would be ignored: disabled, paused, closed, or in a step that `every` leaves out.
  bool active() const { return active_ != nullptr && active_->load(std::memory_order_relaxed); }

  [[nodiscard]] Step BeginStep(StepOptions options = {});

  // Optional. If the process hangs or dies before the op is recorded, the trace names it.
  void BeginOp(const OpStart& op) {
    if (active()) NotePosition(op, /*ended=*/false);
  }
  // For an op that BeginOp announced, and that has ended without a record.
  void EndOp(const OpStart& op) {
    if (active()) NotePosition(op, /*ended=*/true);
  }
  // For a collective that gets no record, as between steps. If the job hangs, the trace can then still name it.
  void BeginCollective(const OpStart& op, const Collective& collective);
  void Op(const OpRecord& op) {
    // Passing a copy lets the compiler build the record inside the branch.
    if (active()) Record(OpRecord(op));
  }
  // Like Op for each, but their tensors on a GPU share a launch. So none may have changed since its op wrote it.
  void Ops(Span<OpRecord> ops);
  // Stores all that repeats about an op from step to step, and the number of its outputs. A program that is registered
  // op by op is then recorded by `node`, which compares and copies no text. It gives 0 if the op cannot be registered,
  // as when there are too many. Such an op can still be recorded in full.
  NodeId Register(const OpRecord& op);
  // A parameter's value at the end of the step. A later call in the same step replaces an earlier one.
  void Parameter(std::string_view name, const TensorView& value, const Origin& origin = {}) {
    if (active()) RecordTensor(Kind::kParameter, name, value, origin);
  }
  // Likewise, for what lives across steps untrained: buffers, optimizer state.
  void State(std::string_view name, const TensorView& value, const Origin& origin = {}) {
    if (active()) RecordTensor(Kind::kState, name, value, origin);
  }
  // Recorded as "<parameter>.grad".
  void Gradient(std::string_view parameter, const TensorView& value, const Origin& origin = {}) {
    if (active()) RecordTensor(Kind::kGradient, parameter, value, origin);
  }
  // Something that enters the step from outside, such as the batch.
  void Input(std::string_view name, const TensorView& value, const Origin& origin = {}) {
    if (active()) RecordTensor(Kind::kInput, name, value, origin);
  }
  // A logged tensor's values are always kept. A tag after the name says how to show it: "weights[:Histogram]", or
  // [:Image], [:Tensor] or [:Scalar]. Images are NCHW, CHW or HW, with 1, 3 or 4 channels.
  void Log(std::string_view name, const TensorView& value) {
    if (active()) RecordTensor(Kind::kLogged, name, value, {});
  }
  // Notes that the step saved a checkpoint, and keeps these tensors with that, but for those whose names end in
  // "_temp". Without any, a replay hands over the step's parameters and state, as far as they are kept.
  void Checkpoint(std::string_view path, Span<NamedTensor> tensors = {}) {
    if (active()) RecordCheckpoint(path, tensors);
  }
  // This and Overflow may also come between steps, and then belong to the step that ended last, or to `step`.
  void Log(std::string_view name, double value, std::optional<int64_t> step = {}) {
    if (active() || step) RecordScalar(name, value, step);
  }
  // The device's report that the op with these ids overflowed. It may arrive before that op is recorded. A device
  // that reports after the next step has begun names the `step` that it means.
  void Overflow(int32_t stream, int64_t task, std::optional<int64_t> step = {}) {
    if (active() || step) RecordOverflow(stream, task, step);
  }

  // Facts about the current step, from which `steptape check` finds memory that grows and batches that repeat.
  void Note(const MemoryUse& memory);
  void Note(const HeldGraph& held);
  void Note(const LoaderProgress& loader);

  // Waits until the devices have delivered all summaries so far, so that every trigger on them has fired.
  void AwaitDevices();

  // These two bound the cost of a long rollout or evaluation. The ops between them are summarised as usual. The second
  // then takes them out of the step again, unless they show a NaN or Inf that is new to the step, or a trigger has kept
  // their values. The trace says that `calls` calls of the pass `graph` were left out. It returns whether they were.
  // Tensors on a GPU need AwaitDevices first.
  void BeginTentative();
  bool DropTentative(std::string_view graph, uint64_t calls);
  // In place of DropTentative, it leaves them in the step.
  void KeepTentative();

  // Call these around the capture of a CUDA graph. Meanwhile, ops on the streams that are being captured go into the
  // graph, together with the launches that summarise them, and not into a step.
  void BeginCapture();
  GraphId EndCapture();
  // Call these around each launch of that graph on `stream`. They record its ops in the current step. A launch without
  // them summarises nothing.
  void BeginReplay(GraphId graph, void* stream);
  void EndReplay(GraphId graph, bool launched = true);
  // For a graph that has been destroyed, and whose last replay has finished.
  void DropGraph(GraphId graph);

  // Gives what is owed: the summary that a device computed, the tensor in host memory, or a skipped view. For a
  // `deferred` tensor, keep its step open until then: what is still owed when the step ends is marked as skipped. For
  // one with DeviceMemory::Api::kOther, the recorder holds the ended step back until then.
  void Supply(const Receipt& receipt, const Summary& summary, std::optional<uint64_t> own_fingerprint = {});
  void Supply(const Receipt& receipt, const TensorView& value);
  // If the deferred tensor is a slice of a whole, its summary's fingerprint must be keyed by index in that. A rerun
  // also needs `own_fingerprint`, which is keyed as if it stood alone.
  std::optional<Slice> SliceOf(const Receipt& receipt) const;

  // Acts as a rule that fires now would, but calls no `on_trigger`. False if this reason is cooling down.
  bool Trigger(std::string_view reason);
  // Whether a trigger has fired in the current step, whose parameters have not been recorded yet. It has kept those
  // that fit the `shadow` memory. To keep the others, pass them all to ParameterBefore ahead of the update.
  bool WantsParametersBefore() const;
  // Recorded as "<name>.before", and also readable as the values of `name` in the step before.
  void ParameterBefore(std::string_view name, const TensorView& value, const Origin& origin = {}) {
    if (active()) RecordTensor(Kind::kBefore, name, value, origin);
  }

  // While paused, calls are ignored. Steps that begin are counted, but not recorded, and a step that is open is
  // marked as incomplete.
  void Pause();
  void Resume();

  // Stores why the run is about to end. `steptape check` reports an exception as a finding. Call it before Close.
  void NoteEarlyEnd(const EarlyEnd& end);

  // Waits until all ended steps have their summaries and are written, after which they survive the death of the
  // process.
  void Flush();
  // Ends open steps, writes everything and stops the writer. Returns the first fault there was, strict or not.
  Status Close();

  // For adapters: treats a failure of their own as a fault that cost the current step a record.
  void ReportFault(std::string_view message);

  // Another owner of this recording, for a plug-in that uses the C API. It must be passed to steptape_close, which
  // closes the recording for both.
  steptape_recorder* NewCHandle() const;

  uint32_t attempt() const;
  RecorderStats stats() const;

 private:
  explicit Recorder(std::shared_ptr<Recording> recording);
  void NotePosition(const OpStart& op, bool ended);
  void Record(const OpRecord& op);
  void RecordTensor(Kind kind, std::string_view name, const TensorView& value, const Origin& origin);
  void RecordScalar(std::string_view name, double value, std::optional<int64_t> step);
  void RecordCheckpoint(std::string_view path, Span<NamedTensor> tensors);
  void RecordOverflow(int32_t stream, int64_t task, std::optional<int64_t> step);

  std::shared_ptr<Recording> recording_;
  const std::atomic<bool>* active_ = nullptr;
  int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace steptape
