#include "tools/convert/import/job.h"

#include <algorithm>
#include <utility>

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "replayer/trace/step_phrase.h"
#include "schema/model.h"

namespace steptape::convert {

void ImportJob::Complain(const Path& file, const std::string& cause) {
  if (named_.insert(file).second) report_.problems.push_back({file, cause});
}

void ImportJob::Lose(const Path& file, const std::string& cause) {
  Complain(file, cause);
  losses_.push_back(ValidUtf8(fmt::format("{} was not imported whole: {}", file.filename().native(), cause)));
}

void ImportJob::MarkLosses(Recorder& recorder) {
  for (std::string& loss : std::exchange(losses_, {})) recorder.ReportFault(*marked_.insert(std::move(loss)).first);
}

void ImportJob::Note(const std::string& topic, const std::string& sentence) {
  ++notes_.try_emplace(topic, sentence, 0).first->second.second;
}

void ImportJob::Advance() {
  files_done_ = std::min(files_done_ + 1, files_);
  if (options_.progress) options_.progress(files_done_, files_);
}

Result<Recorder> ImportJob::OpenRecorder(uint32_t rank, int64_t first_step, Tags environment) {
  constexpr uint64_t kUnlimited = uint64_t{1} << 62;
  environment.emplace(environment.begin(), kImportedKey, report_.format);
  rank_ = rank;
  return Recorder::Open(directory_, {.keep = options_.keep,
                                     .keep_steps = options_.keep_steps,
                                     .start_step = first_step,
                                     .rank = rank,
                                     .run_id = "",
                                     .environment = std::move(environment),
                                     .max_stall = kForever,
                                     .budget_bytes = kUnlimited,
                                     .close_timeout = kForever,
                                     .log = [](std::string_view) {}});  // Close returns the fault.
}

Recorder::Step ImportJob::BeginStep(Recorder& recorder, StepOptions options) {
  Recorder::Step step = recorder.BeginStep(std::move(options));
  steps_[rank_].insert(step.number());
  return step;
}

Status ImportJob::Close(Recorder& recorder, uint32_t rank) {
  Status closed = recorder.Close();
  const RecorderStats stats = recorder.stats();
  if (stats.steps_written > 0) ranks_.insert(rank);
  if (closed.ok() || closed.error().code != ErrorCode::kInvalidArgument) return closed;
  if (stats.steps_dropped > 0) return MakeError(ErrorCode::kIo, "cannot write all of '{}'", options_.output);
  if (!marked_.contains(closed.error().message))
    report_.problems.push_back({options_.sources.front(), closed.error().message});
  return {};
}

ImportReport ImportJob::Finish() && {
  std::set<int64_t> all;
  for (const auto& [rank, steps] : steps_) all.insert(steps.begin(), steps.end());
  report_.steps.assign(all.begin(), all.end());
  for (const auto& [rank, steps] : steps_) {
    std::vector<int64_t> lacking;
    std::ranges::set_difference(all, steps, std::back_inserter(lacking));
    if (!lacking.empty())
      Note("behind", fmt::format("Rank {} lacks what others have of {}.", rank, NameSteps(FormatSteps(lacking))));
  }
  const Result<StepSet> kept = StepSet::Parse(options_.keep_steps);
  if (kept.ok() && !all.empty() && std::ranges::none_of(all, [&](int64_t step) { return kept->Contains(step); }))
    Note("keep", fmt::format("No values are kept, because no step is among {}.", options_.keep_steps));
  report_.ranks.assign(ranks_.begin(), ranks_.end());
  for (const auto& [topic, note] : notes_) {
    const auto& [sentence, count] = note;
    report_.notes.push_back(sentence + (count > 1 ? fmt::format(" The same goes for {} more.", count - 1) : ""));
  }
  return std::move(report_);
}

}  // namespace steptape::convert
