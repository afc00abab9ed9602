// The public face of Recording. It keeps exceptions from the run, and stays away from the state in a forked child.
#include "steptape/recorder.h"

#include "core/errors.h"
#include "recorder/base/environment.h"
#include "recorder/disk/directory_check.h"
#include "recorder/option_limits.h"
#include "recorder/recording.h"
#include "schema/run_facts.h"

namespace steptape {
namespace {

bool IsUsable(const std::shared_ptr<Recording>& recording) {
  return recording != nullptr && !recording->in_forked_child();
}

void LoseTo(Recording& recording, const char* cause) noexcept try {
  recording.book().Lose("exception", MakeError(ErrorCode::kIo, "a record was lost: {}", cause));
} catch (const std::bad_alloc&) {
  // No memory even to say so.
}

template <typename Call>
void Contain(Recording& recording, const Call& call) noexcept {
  try {
    call();
  } catch (const std::exception& exception) {
    LoseTo(recording, exception.what());
  } catch (...) {
    LoseTo(recording, "parallel_for threw an exception");
  }
}

template <typename Call>
void Guarded(const std::shared_ptr<Recording>& recording, const Call& call) {
  if (!IsUsable(recording)) return;
  Contain(*recording, call);
  recording->faults().ThrowIfStrict();
}

}  // namespace

Recorder::Step::Step(std::shared_ptr<Recording> recording, int64_t number, bool recorded)
    : recording_(std::move(recording)),
      number_(number),
      recorded_(recorded),
      exceptions_at_start_(std::uncaught_exceptions()) {}

Recorder::Step& Recorder::Step::operator=(Step&& other) noexcept {
  if (this == &other) return *this;
  Finish(/*interrupted=*/false);
  recording_ = std::move(other.recording_);
  number_ = other.number_;
  recorded_ = other.recorded_;
  exceptions_at_start_ = other.exceptions_at_start_;
  return *this;
}

Recorder::Step::~Step() { Finish(std::uncaught_exceptions() > exceptions_at_start_); }

void Recorder::Step::End() {
  const std::shared_ptr<Recording> recording = std::move(recording_);
  Guarded(recording, [&] { recording->EndStep(number_, /*interrupted=*/false); });
}

void Recorder::Step::Interrupt() noexcept { Finish(/*interrupted=*/true); }

void Recorder::Step::Finish(bool interrupted) noexcept {
  const std::shared_ptr<Recording> recording = std::move(recording_);
  if (IsUsable(recording)) Contain(*recording, [&] { recording->EndStep(number_, interrupted); });
}

Result<Recorder> Recorder::Open(const std::string& path, const RecorderOptions& options) try {
  STEPTAPE_TRY(CheckLimits(options));
  STEPTAPE_ASSIGN(CapturePolicy policy, CapturePolicy::Make(options));
  Result<std::unique_ptr<TraceWriter>> writer = TraceWriter::Create(path, options);
  if (!writer.ok() && writer.error().code == ErrorCode::kNoSpace && !options.strict) {
    FaultLog(options).Warn(writer.error().message + ". The run goes on, and is not recorded");
    return Recorder();
  }
  STEPTAPE_TRY(writer);
  const auto destroy_in_parent_only = [](Recording* recording) {
    if (!recording->in_forked_child()) delete recording;
  };
  return Recorder({new Recording(options, std::move(policy), *std::move(writer)), destroy_in_parent_only});
} catch (const std::exception& exception) {
  return MakeError(ErrorCode::kIo, "cannot start recording to '{}': {}", path, exception.what());
}

Status Recorder::CheckOpen(const std::string& path, const RecorderOptions& options) {
  STEPTAPE_TRY(CheckLimits(options));
  STEPTAPE_TRY(CapturePolicy::Make(options));
  STEPTAPE_TRY(DescribeRun(options));
  return CheckDirectory(options.file_system != nullptr ? *options.file_system : LocalFileSystem(), path);
}

Recorder::Recorder(std::shared_ptr<Recording> recording)
    : recording_(std::move(recording)), active_(&recording_->book().active()) {}

Recorder::Recorder(Recorder&& other) noexcept
    : recording_(std::move(other.recording_)), active_(std::exchange(other.active_, nullptr)) {}

Recorder& Recorder::operator=(Recorder&& other) noexcept {
  Recorder taken(std::move(other));
  std::swap(recording_, taken.recording_);
  std::swap(active_, taken.active_);
  return *this;
}

Recorder::~Recorder() {
  if (std::uncaught_exceptions() > exceptions_at_start_ && IsUsable(recording_)) {
    Contain(*recording_, [&] {
      recording_->whereabouts().NoteEarlyEnd({.type = "C++ exception"});
      recording_->triggers().Fire("an uncaught exception");
    });
  }
  std::ignore = Close();
}

Recorder::Step Recorder::BeginStep(StepOptions options) {
  Step step;
  Guarded(recording_, [&] {
    const auto [number, recorded] = recording_->flow().Begin(std::move(options));
    step = Step(recording_, number, recorded);
  });
  return step;
}

void Recorder::NotePosition(const OpStart& op, bool ended) {
  Guarded(recording_, [&] { recording_->whereabouts().NotePosition(op, ended); });
}

void Recorder::Record(const OpRecord& op) {
  Guarded(recording_, [&] { recording_->Record({&op, 1}); });
}

void Recorder::Ops(Span<OpRecord> ops) {
  if (active()) Guarded(recording_, [&] { recording_->Record(ops); });
}

NodeId Recorder::Register(const OpRecord& op) {
  NodeId node = 0;
  if (IsUsable(recording_)) Contain(*recording_, [&] { node = recording_->screen().Register(op); });
  return node;
}

void Recorder::AwaitDevices() {
  Guarded(recording_, [&] { recording_->pending().AwaitAll(); });
}

void Recorder::BeginTentative() {
  Guarded(recording_, [&] { recording_->book().WithCurrentStep([](OpenStep& step) { step.BeginTentative(); }); });
}

// A strict recorder throws at the next call instead, so that the caller always learns the outcome.
bool Recorder::DropTentative(std::string_view graph, uint64_t calls) {
  bool dropped = false;
  const auto drop = [&](OpenStep& step) { dropped = step.DropTentative(graph.substr(0, kMaxNameBytes), calls); };
  if (IsUsable(recording_)) Contain(*recording_, [&] { recording_->book().WithCurrentStep(drop); });
  return dropped;
}

void Recorder::KeepTentative() {
  Guarded(recording_, [&] { recording_->book().WithCurrentStep([](OpenStep& step) { step.KeepTentative(); }); });
}

void Recorder::BeginCapture() {
  Guarded(recording_, [&] { recording_->graphs().BeginCapture(); });
}

GraphId Recorder::EndCapture() {
  GraphId graph = 0;
  Guarded(recording_, [&] { graph = recording_->graphs().EndCapture(); });
  return graph;
}

// A strict recorder throws in EndReplay instead, so that the caller always gets there.
void Recorder::BeginReplay(GraphId graph, void* stream) {
  if (active()) Contain(*recording_, [&] { recording_->graphs().BeginReplay(graph, stream); });
}

void Recorder::EndReplay(GraphId graph, bool launched) {
  Guarded(recording_, [&] { recording_->graphs().EndReplay(graph, launched); });
}

void Recorder::DropGraph(GraphId graph) {
  if (IsUsable(recording_)) Contain(*recording_, [&] { recording_->graphs().Drop(graph); });
}

void Recorder::RecordTensor(Kind kind, std::string_view name, const TensorView& value, const Origin& origin) {
  OpRecord op = {.name = name, .outputs = {&value, 1}, .origin = origin, .kind = kind};
  if (kind == Kind::kParameter) op.phase = Phase::kOptimizer;
  if ((kind != Kind::kGradient && kind != Kind::kBefore) || name.empty()) return Record(op);
  Guarded(recording_, [&] {
    const std::string full_name = std::string(name).append(kind == Kind::kGradient ? ".grad" : kBeforeSuffix);
    const TensorRef parameter(name);
    op.name = full_name;
    if (kind == Kind::kGradient) {
      op.inputs = {&parameter, 1};
      op.phase = Phase::kBackward;
      op.forward = origin.scope;  // A module is recorded under its path, and lends its source line.
    }
    recording_->Record({&op, 1});
  });
}

void Recorder::RecordScalar(std::string_view name, double value, std::optional<int64_t> step) {
  const TaggedName tagged = SplitTag(name);
  if (tagged.tag.value_or(LoggedAs::kScalar) != LoggedAs::kScalar && !step) return Log(name, ViewOf(&value, {}));
  Guarded(recording_, [&] {
    recording_->events().Record({.kind = EventKind::kScalar, .name = std::string(tagged.name), .value = value}, step);
  });
}

void Recorder::RecordCheckpoint(std::string_view path, Span<NamedTensor> tensors) {
  Guarded(recording_, [&] { recording_->RecordCheckpoint(path, tensors); });
}

void Recorder::RecordOverflow(int32_t stream, int64_t task, std::optional<int64_t> step) {
  Guarded(recording_,
          [&] { recording_->events().Record({.kind = EventKind::kOverflow, .stream = stream, .task = task}, step); });
}

void Recorder::Note(const MemoryUse& memory) {
  if (active()) Guarded(recording_, [&] { recording_->events().Record(EventOf(memory)); });
}

void Recorder::Note(const HeldGraph& held) {
  if (active()) Guarded(recording_, [&] { recording_->events().Record(EventOf(held)); });
}

void Recorder::Note(const LoaderProgress& loader) {
  if (active()) Guarded(recording_, [&] { recording_->events().Record(EventOf(loader)); });
}

void Recorder::Supply(const Receipt& receipt, const Summary& summary, std::optional<uint64_t> own_fingerprint) {
  const TensorRow result = {
      .summary = summary, .change = {}, .own_fingerprint = own_fingerprint.value_or(summary.fingerprint)};
  Guarded(recording_, [&] { recording_->pending().Supply(receipt, result, nullptr); });
}

std::optional<Slice> Recorder::SliceOf(const Receipt& receipt) const {
  std::optional<Box> box;
  if (IsUsable(recording_)) Contain(*recording_, [&] { box = recording_->SliceOf(receipt); });
  return box ? std::optional(Slice{std::move(box->whole_shape), std::move(box->offset)}) : std::nullopt;
}

void Recorder::BeginCollective(const OpStart& op, const Collective& collective) {
  Guarded(recording_, [&] { recording_->whereabouts().BeginCollective(op, collective); });
}

void Recorder::Supply(const Receipt& receipt, const TensorView& value) {
  Guarded(recording_, [&] { recording_->Supply(receipt, value); });
}

bool Recorder::Trigger(std::string_view reason) {
  bool fired = false;
  Guarded(recording_, [&] { fired = recording_->triggers().Fire(reason); });
  return fired;
}

bool Recorder::WantsParametersBefore() const {
  return IsUsable(recording_) && recording_->triggers().WantsParametersBefore();
}

void Recorder::Pause() {
  Guarded(recording_, [&] { recording_->book().SetPaused(true); });
}

void Recorder::Resume() {
  Guarded(recording_, [&] { recording_->book().SetPaused(false); });
}

void Recorder::NoteEarlyEnd(const EarlyEnd& end) {
  if (IsUsable(recording_)) Contain(*recording_, [&] { recording_->whereabouts().NoteEarlyEnd(end); });
}

void Recorder::Flush() {
  Guarded(recording_, [&] { recording_->Flush(); });
}

void Recorder::ReportFault(std::string_view message) {
  Guarded(recording_, [&] { recording_->book().Lose(message, Invalid("{}", message)); });
}

Status Recorder::Close() {
  if (!IsUsable(recording_)) return {};
  Contain(*recording_, [&] { recording_->Close(); });
  return recording_->faults().first();
}

uint32_t Recorder::attempt() const { return recording_ == nullptr ? 0 : recording_->attempt(); }

RecorderStats Recorder::stats() const { return IsUsable(recording_) ? recording_->stats() : RecorderStats(); }

}  // namespace steptape
