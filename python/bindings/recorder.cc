#include "steptape/recorder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "core/errors.h"
#include "python/bindings/bindings.h"
#include "python/bindings/torch_threads.h"

namespace steptape::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// _arrays.Memory: address, dtype, shape, strides, why it is skipped, and the object that owns the bytes.
using Memory = std::tuple<uintptr_t, uint8_t, std::vector<int64_t>, std::vector<int64_t>, std::string_view, nb::handle>;
// Scope, source, graph and device.
using Where = std::tuple<std::string_view, std::string_view, std::string_view, std::string_view>;
using Reference = std::pair<std::string_view, int32_t>;

TensorView ToView(const Memory& memory) {
  const auto& [address, dtype, shape, strides, skipped, owner] = memory;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): frameworks give addresses as integers.
  return {reinterpret_cast<const void*>(address), static_cast<DType>(dtype), shape, strides, skipped};
}

Origin ToOrigin(const Where& where) {
  const auto& [scope, source, graph, device] = where;
  return {scope, source, graph, device};
}

void RecordOp(Recorder& recorder, std::string_view name, std::string_view type, const std::vector<Reference>& inputs,
              const std::vector<Memory>& outputs, int32_t stream, int64_t task, std::string_view phase_name,
              const Reference& forward, const Where& where) {
  const std::optional<Phase> phase = PhaseNamed(phase_name);
  if (!phase) throw Failure{Invalid("its phase is '{}', not forward, backward, recompute or optimizer", phase_name)};
  std::vector<TensorRef> references;
  std::vector<TensorView> views;
  references.reserve(inputs.size());
  views.reserve(outputs.size());
  for (const auto& [tensor, call] : inputs) references.emplace_back(tensor, call);
  for (const Memory& output : outputs) views.push_back(ToView(output));
  recorder.Op({name, type, references, views, stream, task, *phase, {forward.first, forward.second}, ToOrigin(where)});
}

template <void (Recorder::*kMethod)(std::string_view, const TensorView&, const Origin&)>
void RecordTensor(Recorder& recorder, std::string_view name, const Memory& value, const Where& where) {
  (recorder.*kMethod)(name, ToView(value), ToOrigin(where));
}

void BindOptions(nb::module_& module) {
  using Options = RecorderOptions;
  nb::class_<Options>(module, "RecorderOptions")
      .def(nb::init<>())
      .def_rw("keep", &Options::keep)
      .def_rw("keep_steps", &Options::keep_steps)
      .def_rw("every", &Options::every)
      .def_rw("start_step", &Options::start_step)
      .def_rw("rank", &Options::rank, "value"_a.none())
      .def_rw("world_size", &Options::world_size, "value"_a.none())
      .def_rw("run_id", &Options::run_id, "value"_a.none())
      .def_rw("environment", &Options::environment)
      .def_rw("queue_bytes", &Options::queue_bytes)
      .def_rw("shadow_bytes", &Options::shadow_bytes)
      .def_rw("segment_bytes", &Options::segment_bytes)
      .def_rw("strict", &Options::strict)
      .def("set_max_stall_ms", [](Options& options, int64_t ms) { options.max_stall = std::chrono::milliseconds(ms); })
      .def("refuse_existing", [](Options& options) { options.if_exists = IfExists::kError; })
      .def("use_torch_threads", [](Options& options) { options.parallel_for = TorchThreads(); });
}

}  // namespace

void BindRecorder(nb::module_& module) {
  BindOptions(module);
  nb::class_<Recorder::Step>(module, "OpenStep")
      .def_prop_ro("number", &Recorder::Step::number)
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
      .def("op", RecordOp, WithoutGil())
      .def("parameter", RecordTensor<&Recorder::Parameter>, WithoutGil())
      .def("state", RecordTensor<&Recorder::State>, WithoutGil())
      .def("gradient", RecordTensor<&Recorder::Gradient>, WithoutGil())
      .def("input", RecordTensor<&Recorder::Input>, WithoutGil())
      .def(
          "log",
          [](Recorder& recorder, std::string_view name, const Memory& value) { recorder.Log(name, ToView(value)); },
          WithoutGil())
      .def(
          "log_scalar", [](Recorder& recorder, std::string_view name, double value) { recorder.Log(name, value); },
          WithoutGil())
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
                          stats.values_dropped);
      });
}

}  // namespace steptape::python
