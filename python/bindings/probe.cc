// Loads the probe, which steptape/torch/probe/probe.h describes, and is its host.
#include "python/bindings/probe.h"

#include <dlfcn.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <forward_list>
#include <set>

#include "core/errors.h"
#include "core/posix/process.h"
#include "core/strided.h"
#include "core/summary/summary.h"
#include "core/text.h"
#include "python/bindings/bindings.h"
#include "python/bindings/source_lines.h"
#include "python/bindings/torch_threads.h"
#include "schema/recipe.h"
#include "steptape/recorder.h"

namespace steptape::python {
namespace {

using namespace nb::literals;
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Set once, and never freed: torch may call the probe until the process ends.
const probe::Probe* the_probe = nullptr;
const ParallelFor* torch_threads = nullptr;
nb::handle tensor_type;
nb::handle on_defer;
nb::handle on_backward;
nb::handle on_write;
nb::handle on_group;

int RaiseLater(void* exception) {
  const nb::object raised = nb::steal(static_cast<PyObject*>(exception));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
  return -1;
}

template <typename Call>
void WithPython(nb::handle function, const Call& call) noexcept {
  if (!nb::is_alive()) return;
  const nb::gil_scoped_acquire gil;
  const nb::error_scope pending_error;
  try {
    call();
  } catch (nb::python_error& error) {
    // No exception can pass through torch's callbacks, but that of a signal handler must not get lost there.
    if (Py_AddPendingCall(RaiseLater, error.value().inc_ref().ptr()) != 0) error.discard_as_unraisable(function);
  } catch (const std::exception&) {
    // Out of memory. The step will say what it lacks.
  }
}

template <typename... Arguments>
void CallPython(nb::handle function, Arguments... arguments) noexcept {
  WithPython(function, [&] { function(arguments...); });
}

const char* RanksOfGroup(const char* name, int32_t peer) {
  thread_local std::string ranks;
  ranks.clear();
  WithPython(on_group, [&] { ranks = nb::cast<std::string>(on_group(name, peer)); });
  return ranks.c_str();
}

uint64_t Fingerprint(const steptape_tensor* tensor) {
  const auto rank = static_cast<size_t>(tensor->ndim);
  const TensorView view = {tensor->data,
                           static_cast<DType>(tensor->dtype),
                           {tensor->shape, rank},
                           {tensor->strides, tensor->strides == nullptr ? 0 : rank}};
  return Validate(view).ok() ? FingerprintOf(view, torch_threads) : 0;
}

steptape_status RecordRecipe(steptape_recorder* recorder, const char* settings, const recipe::Parts* parts) {
  KeyValues pairs;
  for (const std::string_view line : Split(settings, "\n")) {
    if (const size_t sign = line.find('='); sign != std::string_view::npos) {
      pairs.emplace_back(line.substr(0, sign), line.substr(sign + 1));
    }
  }
  const Bytes bytes = EncodeRecipe("torch", pairs, *parts);
  const int64_t size = std::ssize(bytes);
  const steptape_tensor tensor = {bytes.data(), STEPTAPE_UINT8, 1,      &size, nullptr, nullptr, 0,
                                  nullptr,      nullptr,        nullptr};
  steptape_op_record op = STEPTAPE_OP_INIT;
  op.name = kRecipeName.data();
  op.outputs = &tensor;
  op.output_count = 1;
  op.kind = STEPTAPE_RERUN;
  op.keep = 1;
  return steptape_op(recorder, &op);
}

constexpr probe::Host kHost = {
    .begin_op = steptape_begin_op,
    .end_op = steptape_end_op,
    .begin_collective = steptape_begin_collective,
    .register_op = steptape_register,
    .ops = steptape_ops,
    .report_fault = steptape_report_fault,
    .begin_tentative = steptape_begin_tentative,
    .drop_tentative = steptape_drop_tentative,
    .keep_tentative = steptape_keep_tentative,
    .last_error = steptape_last_error,
    .fingerprint = Fingerprint,
    .recipe = RecordRecipe,
    .source_line = NearestSourceLine,
    .lines_of = LinesOf,
    .defer =
        [](int64_t owner, probe::TensorHandle tensor, steptape_receipt receipt) {
          CallPython(on_defer, owner, reinterpret_cast<uintptr_t>(tensor), receipt.step, receipt.row, receipt.owed);
        },
    .backward_begins = [] { CallPython(on_backward); },
    .before_write = [] { CallPython(on_write); },
    .ranks_of_group = RanksOfGroup,
};

void Load(const nb::bytes& path, nb::handle tensor, nb::handle defer, nb::handle backward, nb::handle write,
          nb::handle group) {
  if (the_probe != nullptr) return;
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  auto* load =
      library == nullptr ? nullptr : reinterpret_cast<probe::LoadProbe*>(dlsym(library, probe::kLoadProbeSymbol));
  if (load == nullptr) throw Failure{MakeError(ErrorCode::kIo, "{}", dlerror())};
  torch_threads = new ParallelFor(TorchThreads());
  tensor_type = tensor.inc_ref();
  on_defer = defer.inc_ref();
  on_backward = backward.inc_ref();
  on_write = write.inc_ref();
  on_group = group.inc_ref();
  the_probe = load(&kHost);
}

probe::TensorHandle HandleOf(nb::handle tensor) {
  static const nb::handle name = PyUnicode_InternFromString("_cdata");
  // NOLINTNEXTLINE(performance-no-int-to-ptr): torch gives the address as an integer.
  return reinterpret_cast<probe::TensorHandle>(nb::cast<uintptr_t>(tensor.attr(name)));
}

// Takes tensors, and the tuples that parts.Local describes. Those must outlive it.
class Handles {
 public:
  Handles() = default;
  explicit Handles(const nb::list& tensors) {
    given_.reserve(tensors.size());
    for (const nb::handle tensor : tensors) given_.push_back(Read(tensor));
  }
  void AddIfTensor(nb::handle value) {
    if (const probe::TensorHandle tensor = HandleIfTensor(value)) given_.push_back({tensor, {}, nullptr});
  }
  operator probe::TensorHandles() const { return {given_.data(), given_.size()}; }

  probe::GivenTensor Read(nb::handle value) {
    if (!nb::isinstance<nb::tuple>(value)) return {HandleOf(value), {}, nullptr};
    const auto local = nb::borrow<nb::tuple>(value);
    const auto* skipped = nb::cast<const char*>(local[3]);
    const auto& whole_shape = shapes_.emplace_front(nb::cast<std::vector<int64_t>>(local[2]));
    return {HandleOf(local[0]),
            {nb::cast<const char*>(local[1]), whole_shape.empty() ? nullptr : whole_shape.data()},
            *skipped == '\0' ? nullptr : skipped};
  }

 private:
  std::vector<probe::GivenTensor> given_;
  std::forward_list<std::vector<int64_t>> shapes_;
};

// The names of a model's tensors, each with its place in a list of values. It holds no tensor.
class MemberNames {
 public:
  // steptape.torch._model.members.Facts, and then the place.
  using Facts = std::tuple<std::string, std::string, int32_t, int32_t, int32_t, std::string, int32_t, int32_t, int32_t,
                           bool, uint32_t>;
  using Fields = std::pair<Facts, size_t>;
  explicit MemberNames(std::vector<Fields> fields) : fields_(std::move(fields)) {}

  // Calls `use` without the GIL.
  template <typename Use>
  void With(const nb::list& values, const Use& use) const {
    std::vector<probe::Member> members;
    members.reserve(fields_.size());
    Handles handles;
    for (const auto& [facts, index] : fields_) {
      const auto& [name, scope, kind, phase, role, owner, optimizer, group, trainable, has_master, effects] = facts;
      const auto [tensor, placing, skipped] = handles.Read(nb::object(values[index]));
      members.push_back({name.c_str(),
                         scope.c_str(),
                         tensor,
                         kind,
                         phase,
                         placing,
                         skipped,
                         {effects, role, trainable, 0, optimizer + 1, group, owner.c_str(), nullptr},
                         has_master});
    }
    const nb::gil_scoped_release no_gil;
    use(members.data(), members.size());
  }

 private:
  std::vector<Fields> fields_;
};

// One recording's use of the probe.
struct Session {
  Session(const Recorder& recorder, int64_t owner, int32_t cpu_summarizer, int32_t cuda_summarizer, bool records_ops)
      : settings{recorder.NewCHandle(), owner, {cpu_summarizer, cuda_summarizer}, records_ops, false} {}
  Session(const Session&) = delete;
  ~Session() { steptape_close(settings.recorder); }
  probe::StepSettings settings;
};

struct ProbeStep {
  ProbeStep(const Session& session, bool is_capture) {
    probe::StepSettings settings = session.settings;
    settings.is_capture = is_capture;
    step = the_probe->begin_step(settings);
  }
  ProbeStep(const ProbeStep&) = delete;
  ~ProbeStep() {
    {
      const nb::gil_scoped_release no_gil;
      the_probe->end_step(step);
    }
    the_probe->free_step(step);
  }
  probe::Step* step = nullptr;
  const char* update_source = "";
};

struct GraphWrites {
  explicit GraphWrites(probe::GraphWrites* taken) : writes(taken, the_probe->free_graph_writes) {}
  std::unique_ptr<probe::GraphWrites, void (*)(probe::GraphWrites*)> writes;
};

// `parts` are this rank's parts of `results`. The last two are given only at level "modules".
void LeaveModule(const char* name, const char* type, const char* scope, bool is_plain_layer, bool training,
                 bool is_outermost, const nb::list& results, const nb::list& parts, nb::handle arguments,
                 nb::handle parameters) {
  const Handles outputs(parts), wholes = results.is(parts) ? Handles() : Handles(results);
  Handles given, own;
  if (!arguments.is_none()) {
    for (const nb::handle argument : nb::borrow<nb::tuple>(arguments)) given.AddIfTensor(argument);
    for (const nb::handle parameter : parameters.attr("values")()) own.AddIfTensor(parameter);
  }
  const probe::ModuleCall call = {name,           type,     scope,        outputs,
                                  is_plain_layer, training, is_outermost, results.is(parts) ? outputs : wholes,
                                  given,          own};
  const nb::gil_scoped_release no_gil;
  the_probe->leave_module(&call);
}

template <auto kEntryPoint>
void WithMembers(ProbeStep& self, const MemberNames& names, const nb::list& values) {
  names.With(values,
             [&](const probe::Member* members, size_t count) { (the_probe->*kEntryPoint)(self.step, members, count); });
}

void BindStep(nb::module_& module) {
  using probe::Member;
  nb::class_<ProbeStep>(module, "ProbeStep")
      .def(nb::init<const Session&, bool>(), nb::keep_alive<1, 2>())
      .def("listen", [](ProbeStep& self, bool on) { the_probe->listen(self.step, on); })
      .def("declare", WithMembers<&probe::Probe::declare>)
      .def("begin_recipe",
           [](ProbeStep& self, const MemberNames& names, const nb::list& values, int32_t trained, int32_t buffers,
              bool just_recorded, const char* settings) {
             const probe::StateRequest request = {static_cast<probe::Keep>(trained), static_cast<probe::Keep>(buffers),
                                                  just_recorded, settings};
             names.With(values, [&](const Member* members, size_t count) {
               the_probe->begin_recipe(self.step, members, count, request);
             });
           })
      .def("keep_untouched", WithMembers<&probe::Probe::keep_untouched>)
      .def("seal_parameters", WithMembers<&probe::Probe::seal_parameters>)
      .def("watch",
           [](ProbeStep& self, const MemberNames& names, const nb::list& values, int32_t how) {
             names.With(values, [&](const Member* members, size_t count) {
               the_probe->watch(self.step, members, count, static_cast<probe::Watch>(how));
             });
           })
      .def("record_update",
           [](ProbeStep& self, const MemberNames& names, const nb::list& values, int32_t optimizer, const char* name,
              const char* type, const char* arguments) {
             self.update_source = NearestSourceLine();
             names.With(values, [&](const Member* members, size_t count) {
               the_probe->record_update(self.step, members, count, optimizer, name, type, arguments,
                                        self.update_source);
             });
           })
      .def("record_members",
           [](ProbeStep& self, const MemberNames& names, const nb::list& values, bool in_model_call, bool early) {
             names.With(values, [&](const Member* members, size_t count) {
               the_probe->record_members(self.step, members, count, self.update_source, in_model_call, early);
             });
           })
      .def(
          "begin_tentative", [](ProbeStep& self) { return the_probe->begin_tentative(self.step); }, WithoutGil())
      .def(
          "drop_tentative",
          [](ProbeStep& self, const char* graph, uint64_t calls) { the_probe->end_tentative(self.step, graph, calls); },
          WithoutGil())
      .def(
          "keep_tentative", [](ProbeStep& self) { the_probe->end_tentative(self.step, nullptr, 0); }, WithoutGil())
      .def(
          "take_graph_writes", [](ProbeStep& self) { return GraphWrites(the_probe->take_graph_writes(self.step)); },
          WithoutGil())
      .def(
          "note_replay",
          [](ProbeStep& self, const GraphWrites* graph) {
            the_probe->note_replay(self.step, graph != nullptr ? graph->writes.get() : nullptr);
          },
          "writes"_a.none(), WithoutGil())
      .def(
          "end",
          [](ProbeStep& self) {
            if (const char* error = the_probe->end_step(self.step)) throw RecordingError({ErrorCode::kIo, error});
          },
          WithoutGil());
}

}  // namespace

const probe::Probe* LoadedProbe() { return the_probe; }

probe::TensorHandle HandleIfTensor(nb::handle value) {
  return PyObject_TypeCheck(value.ptr(), reinterpret_cast<PyTypeObject*>(tensor_type.ptr())) ? HandleOf(value)
                                                                                             : nullptr;
}

void BindProbe(nb::module_& module) {
  module.def("set_library_prefixes", SetLibraryPrefixes);
  module.def("is_users_file", IsUsersFile);
  module.def("source_lines", [] {
    const char* source = NearestSourceLine();
    const steptape_lines lines = LinesOf(source) != nullptr ? *LinesOf(source) : steptape_lines();
    const auto text = [](const char* given) { return given != nullptr ? given : ""; };
    return std::tuple(source, text(lines.source_text), text(lines.user_source), text(lines.user_text));
  });
  module.def("load_probe", Load);
  module.def("tensor_capsule", [](uintptr_t tensor) {
    return nb::capsule(reinterpret_cast<void*>(tensor));  // NOLINT(performance-no-int-to-ptr)
  });
  nb::class_<Session>(module, "ProbeSession")
      .def(nb::init<const Recorder&, int64_t, int32_t, int32_t, bool>())
      .def(
          "follow_ranks",
          [](const Session& session, bool on) { the_probe->follow_ranks(on ? session.settings.recorder : nullptr); },
          WithoutGil());
  nb::class_<MemberNames>(module, "MemberNames").def(nb::init<std::vector<MemberNames::Fields>>());
  const nb::class_<GraphWrites> graph_writes(module, "GraphWrites");
  BindStep(module);

  module.def("add_probe_listeners",
             [](int32_t for_ops, int32_t for_backward) { the_probe->add_listeners(for_ops, for_backward); });
  module.def(
      "join_step",
      [](ProbeStep* step, std::string_view graph) {
        static auto* const lasting = new std::set<std::string, std::less<>>;  // The GIL guards it.
        const auto known = lasting->find(graph);
        the_probe->join(step != nullptr ? step->step : nullptr,
                        (known != lasting->end() ? *known : *lasting->emplace(graph).first).c_str());
      },
      "step"_a.none(), "graph"_a);
  // These three may be called without a probe.
  module.def("is_hidden", [] { return the_probe != nullptr && the_probe->is_hidden(); });
  module.def("enter_scope", [](int32_t kind, const char* name, const char* scope, const char* type) {
    if (the_probe != nullptr) the_probe->enter(static_cast<probe::ScopeKind>(kind), name, scope, type);
  });
  module.def("leave_scope", [](int32_t kind) {
    if (the_probe != nullptr) the_probe->leave(static_cast<probe::ScopeKind>(kind));
  });
  BindCompiledGraphs(module);
  module.def("leave_module", LeaveModule, "name"_a, "op_type"_a, "scope"_a, "is_plain_layer"_a, "training"_a,
             "is_outermost"_a, "results"_a, "parts"_a, "arguments"_a.none(), "parameters"_a.none());
  module.def("record_tensor", [](int32_t kind, const char* name, const char* scope, nb::handle part, nb::handle whole) {
    Handles handles;
    const probe::GivenTensor tensor = handles.Read(part);
    const probe::TensorHandle as_given = whole.is(part) ? tensor.tensor : HandleOf(whole);
    const nb::gil_scoped_release no_gil;
    the_probe->record(kind, name, scope, tensor, as_given);
  });
  module.def("private_resident_bytes", PrivateResidentBytes);
  module.def("record_carried", [](const char* name, const char* scope, nb::handle part) {
    Handles handles;
    const probe::GivenTensor gradient = handles.Read(part);
    const nb::gil_scoped_release no_gil;
    the_probe->record_carried(name, scope, gradient);
  });
}

}  // namespace steptape::python
