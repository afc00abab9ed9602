#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "core/text.h"
#include "python/bindings/reader.h"
#include "steptape/event_replay.h"

namespace steptape::python {
namespace {

using namespace nb::literals;

nb::tuple TensorFields(ReplayedTensor& tensor) {
  return nb::make_tuple(tensor.name, Name(tensor.dtype), tensor.shape, ToArray(std::move(tensor.bytes)));
}

// An exception of a callback passes through.
nb::tuple Replay(const Source& source, const std::string& steps, const std::optional<nb::callable>& on_summary,
                 const std::optional<nb::callable>& on_checkpoint) {
  EventReplayOptions options = {.steps = steps, .rank = source.options.rank, .attempt = source.options.attempt};
  if (on_summary) {
    options.on_summary = [&call = *on_summary](ReplayedSummary summary) {
      call(summary.step, Name(EventKindOf(summary.kind)), TensorFields(summary.value));
      return Status();
    };
  }
  if (on_checkpoint) {
    options.on_checkpoint = [&call = *on_checkpoint](ReplayedCheckpoint checkpoint) {
      nb::list tensors;
      for (ReplayedTensor& tensor : checkpoint.tensors) tensors.append(TensorFields(tensor));
      call(checkpoint.step, checkpoint.path, tensors);
      return Status();
    };
  }
  EventReplayReport report = ValueOf(ReplayEvents(source.path, options));
  for (std::string& sentence : report.not_recorded) sentence = ValidUtf8(sentence);
  return nb::make_tuple(report.summaries, report.checkpoints, report.not_recorded);
}

}  // namespace

void BindEvents(nb::module_& module) {
  module.def("replay_events", Replay, "source"_a, "steps"_a, "on_summary"_a.none(), "on_checkpoint"_a.none());
}

}  // namespace steptape::python
