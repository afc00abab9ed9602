#include "steptape/event_replay.h"

#include <algorithm>
#include <map>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/events/logged.h"
#include "replayer/trace/trace.h"

namespace steptape {
namespace {

Result<ReplayedTensor> Read(std::string_view name, const Tensor& tensor) {
  STEPTAPE_ASSIGN(Bytes bytes, tensor.ReadValues());
  return ReplayedTensor{
      std::string(name), tensor.row().dtype, {tensor.shape().begin(), tensor.shape().end()}, std::move(bytes)};
}

Result<ReplayedSummary> ReadSummary(const Step& step, const LoggedEvent& logged) {
  if (!logged.tensor) return Error{ErrorCode::kNotRecorded, "its tensor is lost"};
  ReplayedSummary summary = {step.number, static_cast<LoggedAs>(logged.event->kind), {}};
  STEPTAPE_ASSIGN(summary.value, Read(logged.event->name, *logged.tensor));
  if (summary.kind == LoggedAs::kScalar) summary.value.shape = {1};
  return summary;
}

void TakeGraphShape(const Step& step, ReplayedTensor& saved) {
  const std::span<const Entry* const> calls = step.layout->Calls(saved.name);
  if (calls.empty() || !IsHeld(calls.back()->node->kind)) return;
  const Tensor parameter(step, *calls.back(), 0);
  if (parameter.summary() != nullptr && ElementCount(parameter.shape()) == ElementCount(saved.shape))
    saved.shape.assign(parameter.shape().begin(), parameter.shape().end());
}

// One that stands for the step's own tensors has those that are kept. `left_out` gets the names of the others.
Result<ReplayedCheckpoint> ReadCheckpoint(const Step& step, const Event& event, std::vector<std::string>& left_out) {
  std::map<std::string_view, const Entry*> entries;
  const std::string& prefix = event.detail;
  for (const Entry& entry : step.layout->all()) {
    const Node& node = *entry.node;
    const bool saved = prefix.empty()
                           ? (node.kind == Kind::kParameter || node.kind == Kind::kState) && !IsTemporary(node.name)
                           : node.kind == Kind::kSaved && node.name.starts_with(prefix);
    if (saved) entries[std::string_view(node.name).substr(prefix.size())] = &entry;
  }
  if (prefix.empty() ? entries.empty() : entries.size() < event.count)
    return Error{ErrorCode::kNotRecorded, "the step does not have its tensors"};
  ReplayedCheckpoint checkpoint = {step.number, event.name, {}};
  const auto is_kept = [&](const auto& named) { return Tensor(step, *named.second, 0).is_kept(); };
  const bool in_part = prefix.empty() && std::ranges::any_of(entries, is_kept);
  for (const auto& [name, entry] : entries) {
    if (in_part && !Tensor(step, *entry, 0).is_kept()) {
      left_out.emplace_back(name);
      continue;
    }
    STEPTAPE_ASSIGN(checkpoint.tensors.emplace_back(), Read(name, Tensor(step, *entry, 0)));
    TakeGraphShape(step, checkpoint.tensors.back());
  }
  return checkpoint;
}

// Hands over what was read, or notes why it could not be.
template <typename Replayed>
Status Deliver(Result<Replayed> read, const std::function<Status(Replayed)>& callback, const std::string& what,
               uint64_t& count, EventReplayReport& report) {
  if (!read.ok()) {
    report.not_recorded.push_back(Within(what, read.error()).message);
    return {};
  }
  if (const Status taken = callback(*std::move(read)); !taken.ok())
    return Within("the callback failed on " + what, taken.error());
  ++count;
  return {};
}

Status ReplayStep(const Step& step, const EventReplayOptions& options, EventReplayReport& report) {
  for (const std::string& loss : LossesOf(step))
    report.not_recorded.push_back(fmt::format("step {}: {}", FormatStep(step.number), loss));
  for (const LoggedEvent& logged : LoggedEventsOf(step)) {
    const Event& event = *logged.event;
    const std::string what =
        fmt::format("the {} '{}' of step {}", Name(event.kind), event.name, FormatStep(step.number));
    if (event.kind != EventKind::kCheckpoint && options.on_summary) {
      STEPTAPE_TRY(Deliver(ReadSummary(step, logged), options.on_summary, what, report.summaries, report));
    } else if (event.kind == EventKind::kCheckpoint && options.on_checkpoint) {
      std::vector<std::string> left_out;
      STEPTAPE_TRY(
          Deliver(ReadCheckpoint(step, event, left_out), options.on_checkpoint, what, report.checkpoints, report));
      if (left_out.empty()) continue;
      report.not_recorded.push_back(fmt::format("{} lacks {} whose values were not kept, such as {}", what,
                                                Counted(left_out.size(), "tensor"), left_out.front()));
    }
  }
  return {};
}

}  // namespace

Result<EventReplayReport> ReplayEvents(const std::string& path, const EventReplayOptions& options) {
  STEPTAPE_ASSIGN(const StepSet wanted, StepSet::Parse(options.steps));
  TraceOptions which = {.rank = options.rank, .attempt = options.attempt};
  which.whole = !options.rank;
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, which));
  EventReplayReport report = {.not_recorded = AbsentFrom(trace, wanted)};
  for (const int64_t number : trace.StepsWithInitial()) {
    if (!wanted.Contains(number)) continue;
    const Result<std::shared_ptr<const Step>> step = trace.Load(number);
    if (step.ok()) {
      STEPTAPE_TRY(ReplayStep(**step, options, report));
    } else {
      report.not_recorded.push_back(step.error().message);
    }
  }
  return report;
}

}  // namespace steptape
