#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/text.h"
#include "python/bindings/reader.h"
#include "replayer/timeline/navigator.h"
#include "replayer/timeline/visible.h"

namespace steptape::python {
namespace {

using namespace nb::literals;
using Call = std::optional<uint32_t>;

// A navigator, with the trace that it moves over.
struct Traveller {
  explicit Traveller(Trace& opened)
      : trace(opened), navigator(opened, [](uint64_t, uint64_t) { return PyErr_CheckSignals() == 0; }) {}
  Trace& trace;
  Navigator navigator;
};

void Check(const Status& status) {
  if (!status.ok()) throw Failure{status.error()};
}

nb::object PlaceOrNone(const Timeline& timeline, const Entry* entry) {
  return entry != nullptr ? nb::object(Fields(Tensor(*timeline.step(), *entry, 0).place())) : nb::none();
}

nb::list HitFields(const Navigator& navigator, const std::vector<Hit>& hits) {
  nb::list listed;
  for (const Hit& hit : hits) {
    const Rule& rule = std::get<Rule>(navigator.breakpoints().at(hit.watchpoint).what);
    nb::list params;
    for (size_t i = 0; const Parameter& parameter : rule.evaluator.parameters()) {
      const Verdict::Outcome& outcome = hit.verdict.parameters.at(i++);
      params.append(nb::make_tuple(parameter.name, parameter.value, outcome.hit, outcome.actual_value));
    }
    listed.append(nb::make_tuple(Fields(hit.tensor.place()), rule.text, Name(rule.evaluator.condition()),
                                 hit.verdict.error_code, params, ""));
  }
  return listed;
}

nb::tuple StopFields(const Traveller& self, const Stop& stop) {
  if (stop.reason == Stop::Reason::kInterrupted) throw nb::python_error();
  nb::list not_recorded;
  for (const std::string& sentence : stop.not_recorded) not_recorded.append(ValidUtf8(sentence));
  return nb::make_tuple(Name(stop.reason), stop.breakpoints, HitFields(self.navigator, stop.hits), not_recorded);
}

Direction DirectionOf(bool reverse) { return reverse ? Direction::kBackward : Direction::kForward; }

template <auto kLookup>
OwnedTensor ValueOfSubject(Traveller& self, std::string_view name, Call call) {
  return ValueOf(kLookup(self.trace, self.navigator.timeline(), Subject{name, call}));
}

template <auto kLookup>
nb::list NeighboursOfSubject(Traveller& self, std::string_view name, Call call) {
  const Timeline& timeline = self.navigator.timeline();
  nb::list neighbours;
  for (const Neighbour& each : ValueOf(kLookup(self.trace, timeline, Subject{name, call})))
    neighbours.append(nb::make_tuple(each.name, PlaceOrNone(timeline, each.entry), each.value));
  return neighbours;
}

}  // namespace

void BindTimeline(nb::module_& module) {
  nb::class_<Traveller>(module, "Timeline")
      .def(nb::init<Trace&>(), nb::keep_alive<1, 2>())
      .def("step", [](const Traveller& self) { return self.navigator.timeline().now().step; })
      .def("op",
           [](const Traveller& self) {
             return PlaceOrNone(self.navigator.timeline(), self.navigator.timeline().current_op());
           })
      .def("break_at_op", [](Traveller& self, std::string_view op) { return ValueOf(self.navigator.BreakAtOp(op)); })
      .def("break_at_step",
           [](Traveller& self, std::string_view steps) { return ValueOf(self.navigator.BreakAtStep(steps)); })
      .def("watch", [](Traveller& self, std::string_view rule) { return ValueOf(self.navigator.Watch(rule)); })
      .def("delete", [](Traveller& self, int id) { Check(self.navigator.Delete(id)); })
      .def("enable", [](Traveller& self, int id, bool enabled) { Check(self.navigator.Enable(id, enabled)); })
      .def("breakpoints",
           [](const Traveller& self) {
             nb::list all;
             for (const auto& [id, each] : self.navigator.breakpoints())
               all.append(nb::make_tuple(id, each.text, std::holds_alternative<Rule>(each.what), each.enabled));
             return all;
           })
      .def("move_by_ops",
           [](Traveller& self, bool reverse, uint64_t ops) {
             return StopFields(self, self.navigator.MoveByOps(DirectionOf(reverse), ops));
           })
      .def("move_by_steps",
           [](Traveller& self, bool reverse, uint64_t steps) {
             return StopFields(self, self.navigator.MoveBySteps(DirectionOf(reverse), steps));
           })
      .def("resume",
           [](Traveller& self, bool reverse, uint64_t stops) {
             return StopFields(self, self.navigator.Continue(DirectionOf(reverse), stops));
           })
      .def(
          "goto",
          [](Traveller& self, int64_t step, std::string_view op, Call call) {
            const Moment moment = op.empty() ? Moment{step} : ValueOf(MomentAfter(self.trace, step, op, call));
            return StopFields(self, ValueOf(self.navigator.GoTo(moment)));
          },
          "step"_a, "op"_a, "call"_a.none())
      .def(
          "goto_place",
          [](Traveller& self, int64_t step, uint32_t attempt, std::optional<uint32_t> rank, const std::string& tensor,
             uint32_t call) {
            const Place place = {step, attempt, rank.value_or(0), tensor, call, "", "", Phase::kForward, "", !rank};
            return StopFields(self, ValueOf(self.navigator.GoTo(ValueOf(MomentAfter(self.trace, place)))));
          },
          "step"_a, "attempt"_a, "rank"_a.none(), "tensor"_a, "call"_a)
      .def("step_so_far", [](Traveller& self) { return StopFields(self, self.navigator.StepSoFar()); })
      .def("tensor", ValueOfSubject<CurrentValue>, "name"_a, "call"_a.none())
      .def("previous", ValueOfSubject<PreviousValue>, "name"_a, "call"_a.none())
      .def("inputs", NeighboursOfSubject<InputsOf>, "name"_a, "call"_a.none())
      .def("users", NeighboursOfSubject<UsersOf>, "name"_a, "call"_a.none());
}

}  // namespace steptape::python
