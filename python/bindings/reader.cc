// A Trace is not thread-safe, so its methods keep the GIL.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cmath>

#include "core/selector.h"
#include "core/text.h"
#include "python/bindings/reader.h"
#include "replayer/analysis/check/check.h"
#include "replayer/analysis/check/rollups.h"
#include "replayer/analysis/resume.h"
#include "replayer/rerun/recomputer.h"
#include "replayer/trace/latest.h"
#include "replayer/trace/peers.h"
#include "schema/fused_ops.h"
#include "schema/limits.h"
#include "schema/run_facts.h"

namespace steptape::python {
namespace {

using namespace nb::literals;

std::optional<int64_t> IdOrNone(int64_t id) { return id == kNoId ? std::nullopt : std::optional(id); }

nb::tuple SummaryFields(const Summary& s) {
  const auto unless = [&](Summary::Unknown lacking, uint64_t value) {
    return s.lacks(lacking) ? std::nullopt : std::optional(value);
  };
  return nb::make_tuple(s.count, s.nan, s.positive_inf, s.negative_inf, unless(Summary::kSignCounts, s.zero),
                        unless(Summary::kSignCounts, s.negative), s.min, s.max, s.mean, s.abs_mean, s.deviation, s.l2(),
                        unless(Summary::kFingerprint, s.fingerprint), !s.lacks(Summary::kNonFiniteCounts));
}

// The keys are the fields of steptape.Meaning.
nb::dict MeaningFields(const Node& node) {
  const Meaning& meaning = node.meaning;
  const auto flag = [](Flag stated) {
    return stated == Flag::kUnknown ? std::nullopt : std::optional(stated == Flag::kYes);
  };
  const auto or_none = [](std::string_view text) { return text.empty() ? std::nullopt : std::optional(text); };
  return Named("effects"_a = nb::tuple(nb::cast(NamesOf(meaning.effects))), "role"_a = or_none(Name(meaning.role)),
               "owner"_a = or_none(node.owner), "trainable"_a = flag(meaning.trainable),
               "optimizer"_a = IdOrNone(meaning.optimizer), "training"_a = flag(meaning.training),
               "group"_a = IdOrNone(node.kind == Kind::kParameter && meaning.optimizer >= 0 ? meaning.group : kNoId));
}

const Summary& SummaryOf(const Tensor& tensor) {
  if (tensor.summary() == nullptr) throw Failure{tensor.ReadValues().error()};
  return *tensor.summary();
}

void BindTensor(nb::module_& module) {
  nb::class_<OwnedTensor>(module, "Tensor")
      .def("place", [](const OwnedTensor& t) { return Fields(t.tensor.place()); })
      .def("kind", [](const OwnedTensor& t) { return Name(t.tensor.node().kind); })
      .def("meaning", [](const OwnedTensor& t) { return MeaningFields(t.tensor.node()); })
      .def("strides",
           [](const OwnedTensor& t) { return std::vector(t.tensor.strides().begin(), t.tensor.strides().end()); })
      .def("summary", [](const OwnedTensor& t) { return SummaryFields(SummaryOf(t.tensor)); })
      .def("layout",
           [](const OwnedTensor& t) {
             SummaryOf(t.tensor);
             return std::pair(Name(t.tensor.row().dtype),
                              std::vector(t.tensor.shape().begin(), t.tensor.shape().end()));
           })
      .def("change",
           [](const OwnedTensor& t) {
             const std::optional<Change>& change = t.tensor.row().change;
             return change ? std::optional(std::tuple(change->abs_mean, change->abs_max, change->estimated))
                           : std::nullopt;
           })
      .def("placement",
           [](const OwnedTensor& t) { return t.tensor.placement() != nullptr ? t.tensor.placement()->text() : ""; })
      .def("whole_shape",
           [](const OwnedTensor& t) {
             SummaryOf(t.tensor);
             return std::vector(t.tensor.whole_shape().begin(), t.tensor.whole_shape().end());
           })
      .def("own_fingerprint", [](const OwnedTensor& t) { return t.tensor.own_fingerprint(); })
      .def("has_summary", [](const OwnedTensor& t) { return t.tensor.summary() != nullptr; })
      .def("has_values", [](const OwnedTensor& t) { return t.tensor.has_values(); })
      .def("is_kept", [](const OwnedTensor& t) { return t.tensor.is_kept(); })
      .def("read_bytes", [](const OwnedTensor& t) { return ToArray(t.tensor.ReadValues()); })
      .def("read_block", [](const OwnedTensor& t, uint64_t index) { return ToArray(t.tensor.ReadBlock(index)); });
}

std::vector<OwnedTensor> SelectTensors(Trace& trace, int64_t number, std::string_view pattern) {
  const Selector selector = ValueOf(Selector::Parse(pattern));
  const std::shared_ptr<const Step> step = ValueOf(trace.Load(number));
  std::vector<OwnedTensor> tensors;
  for (const Entry& entry : step->layout->entries()) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      if (selector.Matches(entry.node->name, slot, entry.node->kind))
        tensors.push_back({step, Tensor(*step, entry, slot)});
    }
  }
  return tensors;
}

// The keys are the fields of steptape.Step, and of steptape.Op.
nb::dict DescribeStep(Trace& trace, int64_t number) {
  const std::shared_ptr<const Step> step = ValueOf(trace.Load(number));
  const std::vector<std::string_view> arguments = Split(step->tensors.arguments, {"\0", 1});  // The last is empty.
  nb::list ops;
  for (const Entry& entry : step->layout->ops()) {
    const Node& node = *entry.node;
    const CollectiveOp* collective = CollectiveOf(*step, entry);
    const SourceLines& lines = step->layout->LinesOf(entry);
    nb::list inputs;
    for (const Edge& edge : node.inputs) inputs.append(edge.tensor);
    nb::list fused;
    for (const FusedOp& op : FusedOps(lines.fused))
      fused.append(nb::make_tuple(op.type, op.scope, op.source, op.source_text));
    ops.append(
        Named("fused"_a = fused, "name"_a = node.name, "call"_a = entry.call, "op_type"_a = node.type,
              "kind"_a = Name(node.kind), "scope"_a = node.scope, "phase"_a = Name(node.phase),
              "source"_a = step->layout->SourceOf(entry), "source_text"_a = lines.text,
              "user_source"_a = lines.user_source, "user_source_text"_a = lines.user_text,
              "meaning"_a = MeaningFields(node), "graph"_a = *entry.graph, "device"_a = node.device,
              "stream"_a = IdOrNone(node.stream), "task"_a = IdOrNone(node.task), "inputs"_a = nb::tuple(inputs),
              "outputs"_a = node.outputs, "overflowed"_a = std::ranges::binary_search(step->overflowed, entry.position),
              "forward"_a = node.forward.tensor.empty() ? nb::none() : nb::cast(node.forward.tensor),
              "arguments"_a = ValidUtf8(arguments.at(std::min<size_t>(entry.position, arguments.size() - 1))),
              "collective"_a =
                  collective == nullptr
                      ? nb::none()
                      : nb::object(Named("group"_a = collective->group, "ranks"_a = collective->ranks,
                                         "sequence"_a = collective->sequence, "completed"_a = collective->completed))));
  }
  const std::optional<MemoryUse> memory = MemoryIn(step->events);
  return Named("attempt"_a = step->segment.attempt, "rank"_a = step->segment.rank, "begin_ns"_a = step->facts.begin_ns,
               "end_ns"_a = step->facts.end_ns, "interrupted"_a = step->facts.interrupted, "tags"_a = step->facts.tags,
               "ops"_a = ops, "thinned"_a = ThinnedCallsOf(*step), "loss_scale"_a = LoggedNumber(*step, kLossScale),
               "skipped"_a = LoggedNumber(*step, kUpdateSkipped).value_or(0) != 0,
               "host_bytes"_a = memory ? std::optional(memory->host_bytes) : std::nullopt,
               "device_bytes"_a = memory ? std::optional(memory->device_bytes) : std::nullopt);
}

nb::list ListAttempts(const Trace& trace) {
  nb::list attempts;
  for (const Attempt& attempt : trace.attempts()) {
    const SegmentInfo info = attempt.info.value_or(SegmentInfo());
    nb::list threads;
    for (const Cell& last : attempt.threads) {
      threads.append(
          nb::make_tuple(last.step, NameOfPosition(last.mark), last.name, last.type, Name(last.phase), last.source));
    }
    attempts.append(nb::make_tuple(attempt.number, Name(attempt.state), attempt.steps, info.run_id, info.world_size,
                                   info.environment, info.options, threads, attempt.job,
                                   Name(OutcomeOf(attempt).outcome)));
  }
  return attempts;
}

nb::tuple TriggerFields(const Pin& pin, uint32_t rank) {
  return nb::make_tuple(pin.reason, pin.step, pin.tensor, pin.attempt, rank);
}

nb::list ListTriggers(const Trace& trace) {
  nb::list triggers;
  for (const Pin& pin : trace.pins()) triggers.append(TriggerFields(pin, trace.rank()));
  return triggers;
}

nb::list ListGaps(const Trace& trace) {
  nb::list gaps;
  for (const Gap& gap : trace.gaps()) {
    gaps.append(nb::make_tuple(ValidUtf8(gap.file), gap.offset, gap.size, gap.steps, ValidUtf8(gap.cause),
                               ValidUtf8(gap.Describe())));
  }
  return gaps;
}

nb::list ListEvicted(const Trace& trace) {
  nb::list ranges;
  for (const auto& [first, last] : trace.evicted()) ranges.append(nb::make_tuple(first, last));
  return ranges;
}

nb::list ListRollUps(Trace& trace, std::string_view name) {
  nb::list rollups;
  for (const auto& [steps, row] : EvictedHistory(trace, name, StepSet::All())) {
    const auto step = [](int64_t number) { return number == kNoStep ? std::nullopt : std::optional(number); };
    const auto value = [](const Extreme& found) { return found.step == kNoStep ? NAN : found.value; };
    rollups.append(nb::make_tuple(steps.first, steps.last, row.nan, row.inf, step(row.first_non_finite_step),
                                  value(row.min), step(row.min.step), value(row.max), step(row.max.step),
                                  value(row.lowest_abs_mean), step(row.lowest_abs_mean.step),
                                  value(row.highest_abs_mean), step(row.highest_abs_mean.step)));
  }
  return rollups;
}

nb::list ListEvents(Trace& trace) {
  nb::list events;
  trace.ForEachEvent([&](int64_t step, const Event& e) {
    if (e.kind == EventKind::kStateKept || e.kind >= EventKind::kMemory)
      return;  // Only the reader has a use for these.
    events.append(
        nb::make_tuple(step, Name(e.kind), e.name, e.value, IdOrNone(e.stream), IdOrNone(e.task), e.count, e.detail));
  });
  return events;
}

nb::tuple RunCheck(const Source& source, const std::vector<std::string>& rules, std::string_view steps,
                   uint64_t max_hits, const std::optional<std::string>& ray) {
  CheckOptions options = {.steps = ValueOf(StepSet::Parse(steps)),
                          .trace = source.options,
                          .max_hits = max_hits,
                          .progress = RaisePendingSignal,
                          .cluster = source.ClusterAt(ray)};
  for (const std::string& rule : rules) options.rules.push_back(ValueOf(ParseRule(rule)));
  const CheckReport report = ValueOf(Check(source.path, std::move(options)));
  nb::list counts, hits, triggers, not_recorded;
  for (size_t i = 0; i < report.rules.size(); ++i)
    counts.append(nb::make_tuple(report.rules[i].text, report.hit_counts[i]));
  for (const auto& [rank, pin] : report.triggers) triggers.append(TriggerFields(pin, rank));
  for (const ListedHit& hit : ListHits(report, max_hits)) {
    nb::list params;
    for (const auto& [name, value, met, actual_value] : hit.params)
      params.append(nb::make_tuple(name, value, met, actual_value));
    hits.append(nb::make_tuple(Fields(hit.place), hit.rule, hit.condition, hit.error_code, params,
                               ValidUtf8(hit.message), hit.cause));
  }
  for (const NotRecorded& missing : report.not_recorded) {
    not_recorded.append(nb::make_tuple(missing.rule ? report.rules[*missing.rule].text : "", missing.tensor,
                                       missing.rank == kAllRanks ? std::nullopt : std::optional(missing.rank),
                                       missing.first_step, missing.steps, ValidUtf8(missing.reason)));
  }
  return nb::make_tuple(report.hit_count(), report.steps_checked, report.finished(), counts, hits, report.notes,
                        triggers, not_recorded, Fields(report.ending), report.steps_replaced,
                        report.earlier_jobs.count);
}

void BindSource(nb::module_& module) {
  nb::class_<Source>(module, "Source")
      .def(
          "__init__",
          [](Source* self, const nb::bytes& path, std::optional<uint32_t> rank, std::optional<uint32_t> attempt) {
            new (self) Source{TextOf(path), {.rank = rank, .attempt = attempt}, {}};
          },
          "path"_a, "rank"_a.none(), "attempt"_a.none())
      .def("set_worker",
           [](Source& self, const nb::bytes& python, const nb::bytes& package_directory,
              const std::vector<nb::bytes>& checkpoints) {
             self.worker = {TextOf(python), TextOf(package_directory), self.path, {}, RaisePendingSignal};
             for (const nb::bytes& checkpoint : checkpoints) self.worker.checkpoints.push_back(TextOf(checkpoint));
           })
      .def("recompute", [](Source& self) { self.options.value_source = MakeRecomputer(self.worker); });
}

}  // namespace

nb::ndarray<nb::numpy, uint8_t> ToArray(Result<Bytes> read) {
  auto bytes = std::make_unique<Bytes>(ValueOf(std::move(read)));
  Bytes& held = *bytes;
  const nb::capsule owner(bytes.release(), [](void* owned) noexcept { delete static_cast<Bytes*>(owned); });
  return {held.data(), {held.size()}, owner};
}

nb::tuple Fields(const Place& place) {
  return nb::make_tuple(place.step, place.attempt, place.whole ? std::nullopt : std::optional(place.rank), place.tensor,
                        place.call, place.op_type, place.scope, Name(place.phase), place.source, place.lines.text,
                        place.lines.user_source, place.lines.user_text, place.graph);
}

nb::tuple Fields(const JobEnding& ending) { return nb::make_tuple(Name(ending.outcome), ValidUtf8(ending.Describe())); }

void BindReader(nb::module_& module) {
  BindTensor(module);
  BindSource(module);
  nb::class_<StepSet>(module, "StepSet")
      .def("__init__", [](StepSet* self, std::string_view text) { new (self) StepSet(ValueOf(StepSet::Parse(text))); })
      .def("contains", &StepSet::Contains);
  module.attr("BLOCK_BYTES") = kValueBlockBytes;
  nb::class_<Trace>(module, "Trace")
      .def_static("open", [](const Source& source) { return ValueOf(Trace::Open(source.path, source.options)); })
      .def_prop_ro("rank", &Trace::rank)
      .def("peer", [](const Trace& trace, uint32_t rank) { return ValueOf(trace.OpenPeer(rank)); })
      .def("begin_joining", &Trace::BeginJoining)
      .def("steps_with_initial", &Trace::StepsWithInitial)
      .def(
          "tensor_of_run",
          [](Trace& trace, const std::vector<uint32_t>& ranks, std::string_view name, int64_t number,
             std::optional<uint32_t> call) { return ValueOf(FindInRun(trace, ranks, number, name, call)); },
          "ranks"_a, "name"_a, "step"_a, "call"_a.none())
      .def("steps", &Trace::steps)
      .def("is_synthetic", &Trace::is_synthetic)
      .def("names", &Trace::Names)
      .def("attempts", ListAttempts)
      .def("triggers", ListTriggers)
      .def("evicted", ListEvicted)
      .def("rollups", ListRollUps)
      .def("events", ListEvents)
      .def("step", DescribeStep)
      .def("tensors", SelectTensors)
      .def("gaps", ListGaps)
      .def("find_step_with_state",
           [](Trace& trace, std::map<std::string, uint64_t> weights, std::map<std::string, uint64_t> optimizer_state) {
             const std::optional<RecordedState> found =
                 FindStepWithState(trace, {std::move(weights), std::move(optimizer_state)});
             return found ? std::optional(std::pair(found->attempt, found->step)) : std::nullopt;
           })
      .def(
          "tensor",
          [](Trace& trace, std::string_view name, int64_t number, std::optional<uint32_t> call) {
            const std::shared_ptr<const Step> step = ValueOf(trace.Load(number));
            return OwnedTensor{step, ValueOf(trace.Find(*step, name, call))};
          },
          "name"_a, "step"_a, "call"_a.none());
  module.def("latest_trace", [] {
    const std::string path = ValueOf(LatestTraceHere());
    return nb::bytes(path.data(), path.size());
  });
  module.def("check", RunCheck, "source"_a, "rules"_a, "steps"_a, "max_hits"_a, "ray"_a.none());
}

}  // namespace steptape::python
