#include "steptape/recorder.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <deque>
#include <mutex>

#include "core/errors.h"
#include "core/launcher.h"
#include "core/machine.h"
#include "core/posix/process.h"
#include "core/strided.h"
#include "core/summary/summary.h"
#include "core/text.h"
#include "core/watch/rule.h"
#include "python/bindings/bindings.h"
#include "python/bindings/late_exit.h"
#include "python/bindings/torch_threads.h"
#include "schema/files.h"

namespace steptape::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// _arrays.Device: the summarizer, the device's index, its stream, and whether the tensor is conjugated, and negated.
using DeviceFields = std::tuple<uint8_t, int32_t, uintptr_t, bool, bool>;
// _arrays.Memory: address, dtype, shape, strides, why it is skipped, what owns the bytes, for a part its placement and
// whole shape, and its device.
using Memory = std::tuple<uintptr_t, uint8_t, std::vector<int64_t>, std::vector<int64_t>, std::string_view, nb::handle,
                          std::string_view, std::vector<int64_t>, std::optional<DeviceFields>>;
// Group, ranks, sequence, and whether it has completed.
using CollectiveFields = std::tuple<std::string_view, std::string_view, int64_t, bool>;
// Scope, source, graph and device.
using Where = std::tuple<std::string_view, std::string_view, std::string_view, std::string_view>;
// The effects, role, trainable, training, optimizer, group and owner.
using Meant = std::tuple<uint32_t, uint8_t, uint8_t, uint8_t, int32_t, int32_t, std::string_view>;
// The source's text, the user's line, and its text.
using Lines = std::tuple<std::string_view, std::string_view, std::string_view>;
using Reference = std::pair<std::string_view, int32_t>;
using ReceiptFields = std::tuple<int64_t, uint32_t, int32_t>;

void* ToPointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): frameworks give addresses as integers.
}

TensorView ToView(const Memory& memory) {
  const auto& [address, dtype, shape, strides, skipped, owner, placement, whole_shape, device_fields] = memory;
  const auto [api, index, stream, conjugated, negated] = device_fields.value_or(DeviceFields());
  const DeviceMemory device = {static_cast<DeviceMemory::Api>(api), conjugated, negated, index, ToPointer(stream)};
  return {
      ToPointer(address), static_cast<DType>(dtype), shape, strides, skipped, false, placement, whole_shape, device};
}

Origin ToOrigin(const Where& where) {
  const auto& [scope, source, graph, device] = where;
  return {scope, source, graph, device};
}

Receipt ToReceipt(const ReceiptFields& fields) {
  const auto& [step, row, owed] = fields;
  return {step, row, static_cast<Receipt::Owed>(owed)};
}

Phase PhaseOf(std::string_view name) {
  const std::optional<Phase> phase = PhaseNamed(name);
  if (!phase) throw Failure{Invalid("its phase is '{}', not forward, backward, recompute or optimizer", name)};
  return *phase;
}

// Returns a receipt for each output, if any is for the portable summarizer.
std::vector<ReceiptFields> RecordOp(Recorder& recorder, std::string_view name, std::string_view type,
                                    const std::vector<Reference>& inputs, const std::vector<Memory>& outputs,
                                    int32_t stream, int64_t task, std::string_view phase, const Reference& forward,
                                    const Where& where, uint8_t kind, std::string_view arguments,
                                    const std::optional<CollectiveFields>& exchange, bool keep,
                                    const std::optional<Meant>& meant, const std::optional<Lines>& lines) {
  const auto [effects, role, trainable, training, optimizer, parameter_group, owner] =
      meant.value_or(Meant(0, 0, 0, 0, -1, 0, ""));
  Meaning meaning = {{},
                     static_cast<TensorRole>(role),
                     static_cast<Flag>(trainable),
                     static_cast<Flag>(training),
                     optimizer,
                     parameter_group};
  meaning.effects.bits = effects;
  Origin origin = ToOrigin(where);
  std::tie(origin.source_text, origin.user_source, origin.user_text) = lines.value_or(Lines());
  const auto [group, ranks, sequence, completed] = exchange.value_or(CollectiveFields());
  const Collective collective = {group, ranks, sequence, completed};
  std::vector<TensorRef> references;
  std::vector<TensorView> views;
  references.reserve(inputs.size());
  views.reserve(outputs.size());
  for (const auto& [tensor, call] : inputs) references.emplace_back(tensor, call);
  for (const Memory& output : outputs) views.push_back(ToView(output));
  const auto is_portable = [](const TensorView& view) { return view.device.api == DeviceMemory::Api::kOther; };
  std::vector<Receipt> receipts(std::ranges::any_of(views, is_portable) ? views.size() : 0);
  recorder.Op({name,
               type,
               references,
               views,
               stream,
               task,
               PhaseOf(phase),
               {forward.first, forward.second},
               origin,
               static_cast<Kind>(kind),
               receipts,
               /*same_as=*/nullptr,
               arguments,
               keep,
               exchange ? &collective : nullptr,
               /*node=*/0,
               meaning,
               owner});
  std::vector<ReceiptFields> fields;
  fields.reserve(receipts.size());
  for (const Receipt& receipt : receipts)
    fields.emplace_back(receipt.step, receipt.row, static_cast<int32_t>(receipt.owed));
  return fields;
}

void SupplySummary(Recorder& recorder, const ReceiptFields& receipt, const std::array<uint64_t, 7>& counts,
                   const std::array<double, 5>& moments, std::optional<uint64_t> share) {
  const auto& [count, nan, positive_inf, negative_inf, zero, negative, fingerprint] = counts;
  const auto& [min, max, mean, abs_mean, deviation] = moments;
  recorder.Supply(ToReceipt(receipt),
                  Summary{count, nan, positive_inf, negative_inf, zero, negative, min, max, mean, abs_mean, deviation,
                          share.value_or(fingerprint)},
                  fingerprint);
}

void RecordCheckpoint(Recorder& recorder, std::string_view path,
                      const std::vector<std::pair<std::string_view, Memory>>& tensors) {
  std::vector<NamedTensor> named;
  named.reserve(tensors.size());
  for (const auto& [name, memory] : tensors) named.push_back({name, ToView(memory)});
  recorder.Checkpoint(path, named);
}

template <void (Recorder::*kMethod)(std::string_view, const TensorView&, const Origin&)>
void RecordTensor(Recorder& recorder, std::string_view name, const Memory& value, const Where& where) {
  (recorder.*kMethod)(name, ToView(value), ToOrigin(where));
}

// Triggers fire inside ops, on any thread, where Python code must neither run nor raise. They wait here for a safe
// point.
class TriggerInbox {
 public:
  void Put(const Trigger& trigger) {
    constexpr size_t kMostWaiting = 1024;
    const std::lock_guard lock(mutex_);
    if (waiting_.size() < kMostWaiting) waiting_.push_back(trigger);
  }
  // The first that fired before this step, or None.
  nb::object Take(int64_t before) {
    std::unique_lock lock(mutex_);
    const auto found = std::ranges::find_if(waiting_, [&](const Trigger& trigger) { return trigger.step < before; });
    if (found == waiting_.end()) return nb::none();
    const Trigger first = std::move(*found);
    waiting_.erase(found);
    lock.unlock();
    return nb::make_tuple(ValidUtf8(first.reason), first.step, ValidUtf8(first.tensor), ValidUtf8(first.op_type),
                          ValidUtf8(first.source));
  }

 private:
  std::mutex mutex_;
  std::deque<Trigger> waiting_;
};

std::chrono::milliseconds Duration(std::optional<int64_t> ms) { return ms ? std::chrono::milliseconds(*ms) : kForever; }

void BindOptions(nb::module_& module) {
  nb::class_<TriggerInbox>(module, "TriggerInbox").def("take", &TriggerInbox::Take);
  using Options = RecorderOptions;
  nb::class_<Options>(module, "RecorderOptions")
      .def(nb::init<>())
      .def_rw("keep", &Options::keep)
      .def_rw("keep_steps", &Options::keep_steps)
      .def("set_dump_config",
           [](Options& options, const nb::bytes& path) { options.dump_config.assign(path.c_str(), path.size()); })
      .def_rw("include", &Options::include)
      .def_rw("exclude", &Options::exclude)
      .def_rw("every", &Options::every)
      .def_rw("start_step", &Options::start_step)
      .def_rw("resumes_attempt", &Options::resumes_attempt, "value"_a.none())
      .def_rw("rank", &Options::rank, "value"_a.none())
      .def_rw("world_size", &Options::world_size, "value"_a.none())
      .def_rw("run_id", &Options::run_id, "value"_a.none())
      .def_rw("environment", &Options::environment)
      .def_rw("queue_bytes", &Options::queue_bytes)
      .def_rw("shadow_bytes", &Options::shadow_bytes)
      .def_rw("segment_bytes", &Options::segment_bytes)
      .def_rw("strict", &Options::strict)
      .def_rw("budget_bytes", &Options::budget_bytes)
      .def_rw("snapshot_bytes", &Options::snapshot_bytes)
      .def_rw("sync", &Options::sync)
      .def_rw("trigger", &Options::trigger)
      .def_rw("pin_before", &Options::pin_before)
      .def_rw("pin_after", &Options::pin_after)
      .def_rw("trigger_cooldown", &Options::trigger_cooldown)
      .def(
          "set_max_stall_ms", [](Options& options, std::optional<int64_t> ms) { options.max_stall = Duration(ms); },
          "ms"_a.none())
      .def(
          "set_close_timeout_ms",
          [](Options& options, std::optional<int64_t> ms) { options.close_timeout = Duration(ms); }, "ms"_a.none())
      .def("collect_triggers",
           [](Options& options) {
             auto inbox = std::make_shared<TriggerInbox>();
             options.on_trigger = [inbox](const Trigger& trigger) { inbox->Put(trigger); };
             return inbox;
           })
      .def("refuse_existing", [](Options& options) { options.if_exists = IfExists::kError; })
      .def("use_torch_threads", [](Options& options) { options.parallel_for = TorchThreads(); });
}

}  // namespace

void BindRecorder(nb::module_& module) {
  BindOptions(module);
  module.def("fingerprint", [](const Memory& memory) {
    static const ParallelFor threads = TorchThreads();
    ValueOf(Validate(ToView(memory)));
    return FingerprintOf(ToView(memory), &threads);
  });
  module.def("check_open", [](const nb::bytes& path, const RecorderOptions& options) {
    if (const Status usable = Recorder::CheckOpen({path.c_str(), path.size()}, options); !usable.ok())
      throw Failure{usable.error()};
  });
  module.def("launcher_rank", [] { return std::pair(RankFromLauncher().rank, RankFromLauncher().world_size); });
  module.def("launcher_run_id", [] { return ValidUtf8(RunIdFromLauncher()); });
  module.attr("UNRECORDED_COMMAND") = std::string(kUnrecordedCommandName);
  module.def("note_exit_status_later",
             [](const nb::bytes& directory, uint32_t rank, uint32_t attempt, bool replaces_ending) {
               NoteExitStatusLater(std::string(directory.c_str(), directory.size()), rank, attempt, replaces_ending);
             });
  module.def("starter_name", [] { return ValidUtf8(FindStarter("").name); });
  module.def("process_identity", ProcessIdentity);
  module.def("process_is_alive", [](std::string_view identity) {
    const ProcessState state = StateOfProcess(identity);
    return state == ProcessState::kOnAnotherMachine ? std::nullopt : std::optional(state == ProcessState::kAlive);
  });
  module.def("describe_machine", DescribeMachine);
  module.def("check_rule", [](std::string_view text) { ValueOf(ParseRule(text)); });
  nb::class_<Recorder::Step>(module, "OpenStep")
      .def_prop_ro("number", &Recorder::Step::number)
      .def_prop_ro("recorded", &Recorder::Step::recorded)
      .def("end", &Recorder::Step::End, WithoutGil())
      .def("interrupt", &Recorder::Step::Interrupt, WithoutGil());

  nb::class_<Recorder>(module, "Recorder")
      .def(nb::init<>())
      .def_static("open",
                  [](const nb::bytes& path, const RecorderOptions& options) {
                    return ValueOf(Recorder::Open({path.c_str(), path.size()}, options));
                  })
      .def_prop_ro("active", &Recorder::active)
      .def_prop_ro("attempt", &Recorder::attempt)
      .def(
          "begin_step",
          [](Recorder& recorder, std::optional<int64_t> number, Tags tags) {
            return recorder.BeginStep({number, std::move(tags)});
          },
          "number"_a.none(), "tags"_a, WithoutGil())
      .def("begin_op",
           [](Recorder& recorder, std::string_view name, std::string_view type, std::string_view phase,
              std::string_view source) {
             recorder.BeginOp({name, type, PhaseOf(phase), source});
           })
      .def("end_op",
           [](Recorder& recorder, std::string_view name, std::string_view type, std::string_view phase) {
             recorder.EndOp({name, type, PhaseOf(phase)});
           })
      .def("op", RecordOp, "name"_a, "type"_a = "", "inputs"_a = nb::tuple(), "outputs"_a = nb::tuple(),
           "stream"_a = kNoId, "task"_a = kNoId, "phase"_a = "forward", "forward"_a = nb::make_tuple("", kLatestCall),
           "where"_a = nb::make_tuple("", "", "", ""), "kind"_a = static_cast<int>(Kind::kOutput), "arguments"_a = "",
           "collective"_a = nb::none(), "keep"_a = false, "meaning"_a = nb::none(), "lines"_a = nb::none(),
           WithoutGil())
      .def(
          "note_early_end",
          [](Recorder& recorder, int cause, std::string type, std::string message, std::string source, bool inside_op,
             bool follows_peer, const std::array<std::string, 3>& lines) {
            recorder.NoteEarlyEnd({static_cast<EarlyEnd::Cause>(cause), std::move(type), std::move(message),
                                   std::move(source), inside_op, follows_peer, lines[0], lines[1], lines[2]});
          },
          "cause"_a, "type"_a, "message"_a, "source"_a, "inside_op"_a, "follows_peer"_a, "lines"_a, WithoutGil())
      .def("fire", &Recorder::Trigger, WithoutGil())
      .def_prop_ro("wants_parameters_before", &Recorder::WantsParametersBefore)
      .def("parameter_before", RecordTensor<&Recorder::ParameterBefore>, WithoutGil())
      .def("parameter", RecordTensor<&Recorder::Parameter>, WithoutGil())
      .def("state", RecordTensor<&Recorder::State>, WithoutGil())
      .def("gradient", RecordTensor<&Recorder::Gradient>, WithoutGil())
      .def("input", RecordTensor<&Recorder::Input>, WithoutGil())
      .def(
          "log",
          [](Recorder& recorder, std::string_view name, const Memory& value) { recorder.Log(name, ToView(value)); },
          WithoutGil())
      .def(
          "log_scalar",
          [](Recorder& recorder, std::string_view name, double value, std::optional<int64_t> step) {
            recorder.Log(name, value, step);
          },
          "name"_a, "value"_a, "step"_a = nb::none(), WithoutGil())
      .def(
          "note_memory",
          [](Recorder& recorder, uint64_t host, uint64_t device) {
            recorder.Note(MemoryUse{host, device});
          },
          WithoutGil())
      .def(
          "note_held_graph",
          [](Recorder& recorder, const std::string& name, const std::string& kind) {
            recorder.Note(HeldGraph{name, kind});
          },
          WithoutGil())
      .def(
          "note_loader",
          [](Recorder& recorder, int64_t position, int32_t fetched, int64_t length, bool shuffles,
             const std::string& takes_first_at) {
            recorder.Note(LoaderProgress{position, fetched, length, shuffles, takes_first_at});
          },
          WithoutGil())
      .def("checkpoint", RecordCheckpoint, WithoutGil())
      .def("supply_summary", SupplySummary, "receipt"_a, "counts"_a, "moments"_a, "share"_a = nb::none(), WithoutGil())
      .def(
          "slice_of",
          [](const Recorder& recorder, const ReceiptFields& receipt) {
            const std::optional<Slice> slice = recorder.SliceOf(ToReceipt(receipt));
            return slice ? std::optional(std::pair(slice->whole_shape, slice->offset)) : std::nullopt;
          },
          WithoutGil())
      .def(
          "supply_values",
          [](Recorder& recorder, const ReceiptFields& receipt, const Memory& value) {
            recorder.Supply(ToReceipt(receipt), ToView(value));
          },
          WithoutGil())
      .def("await_devices", &Recorder::AwaitDevices, WithoutGil())
      .def("begin_tentative", &Recorder::BeginTentative, WithoutGil())
      .def("drop_tentative", &Recorder::DropTentative, WithoutGil())
      .def("keep_tentative", &Recorder::KeepTentative, WithoutGil())
      .def("begin_capture", &Recorder::BeginCapture, WithoutGil())
      .def("end_capture", &Recorder::EndCapture, WithoutGil())
      .def(
          "begin_replay",
          [](Recorder& recorder, GraphId graph, uintptr_t stream) { recorder.BeginReplay(graph, ToPointer(stream)); },
          WithoutGil())
      .def("end_replay", &Recorder::EndReplay, WithoutGil())
      .def("drop_graph", &Recorder::DropGraph, WithoutGil())
      .def("overflow", &Recorder::Overflow, "stream"_a, "task"_a, "step"_a.none(), WithoutGil())
      .def("report_fault", &Recorder::ReportFault, WithoutGil())
      .def("pause", &Recorder::Pause)
      .def("resume", &Recorder::Resume)
      .def("flush", &Recorder::Flush, WithoutGil())
      .def(
          "close", [](Recorder& recorder) { std::ignore = recorder.Close(); }, WithoutGil())
      .def("stats", [](const Recorder& recorder) {
        const RecorderStats stats = recorder.stats();
        return std::tuple(stats.steps_written, stats.bytes_written, stats.faults, stats.steps_dropped,
                          stats.values_dropped, stats.summaries_dropped, stats.triggers);
      });
}

}  // namespace steptape::python
