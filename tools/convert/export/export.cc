#include "tools/convert/export/export.h"

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "core/text.h"
#include "replayer/analysis/diff/diff.h"
#include "replayer/trace/roster.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/staged_output.h"

namespace steptape::convert {
namespace {

struct Format {
  enum Shape { kCheckpoint, kFile, kDirectory };
  std::string_view name;
  Shape shape;
  std::string_view unit;
  MakeExporter make;
};

constexpr std::array<Format, 7> kFormats = {{{"safetensors", Format::kCheckpoint, "tensor", MakeSafetensorsExporter},
                                             {"ckpt", Format::kCheckpoint, "tensor", MakeCkptExporter},
                                             {"npy", Format::kDirectory, "tensor", MakeNpyExporter},
                                             {"csv", Format::kFile, "row", MakeCsvExporter},
                                             {"tensorboard", Format::kDirectory, "event", MakeTensorBoardExporter},
                                             {"perfetto", Format::kFile, "event", MakePerfettoExporter},
                                             {"mindspore-dump", Format::kDirectory, "tensor", MakeDumpExporter}}};

Result<StepSet> WantedSteps(const Format& format, const Trace& trace, const std::optional<std::string>& text) {
  if (format.shape != Format::kCheckpoint) return StepSet::Parse(text.value_or("all"));
  const std::vector<int64_t> all = trace.StepsWithInitial();
  STEPTAPE_ASSIGN(StepSet wanted, StepSet::Parse(text.value_or(all.empty() ? "0" : FormatStep(all.back()))));
  if (std::ranges::count_if(all, [&](int64_t step) { return wanted.Contains(step); }) > 1)
    return Invalid("a {} file holds one step. Name it with --step", format.name);
  return wanted;
}

class RankExport {
 public:
  RankExport(ExportJob& job, Exporter& exporter, const StepSet& wanted, std::vector<Selector> patterns)
      : job_(job), exporter_(exporter), wanted_(wanted), unmatched_(std::move(patterns)) {}

  Status Run(Trace& trace, size_t ranks_done) {
    const std::string where = job_.report().ranks.size() > 1 ? fmt::format("rank {}: ", trace.rank()) : "";
    const auto lack = [&](const std::string& what) { job_.report().not_recorded.push_back(where + what); };
    std::ranges::for_each(AbsentFrom(trace, wanted_), lack);
    std::erase_if(unmatched_, [&](const Selector& pattern) { return trace.Has(pattern); });
    std::vector<int64_t> numbers = trace.StepsWithInitial();
    std::erase_if(numbers, [&](int64_t number) { return !wanted_.Contains(number); });
    STEPTAPE_TRY(exporter_.BeginRank(trace));
    for (size_t i = 0; i < numbers.size(); ++i) {
      if (const auto& progress = job_.options().progress)
        progress(ranks_done * numbers.size() + i, job_.report().ranks.size() * numbers.size());
      const Result<std::shared_ptr<const Step>> step = trace.Load(numbers[i]);
      if (!step.ok()) {
        lack(step.error().message);
        continue;
      }
      if (!(*step)->incomplete.empty())
        lack(fmt::format("part of step {}: {}", FormatStep(numbers[i]), (*step)->incomplete));
      STEPTAPE_TRY(exporter_.Add(**step));
    }
    return exporter_.EndRank();
  }

  const std::vector<Selector>& unmatched() const { return unmatched_; }

 private:
  ExportJob& job_;
  Exporter& exporter_;
  const StepSet& wanted_;
  std::vector<Selector> unmatched_;
};

}  // namespace

Result<ExportReport> Export(const std::string& trace, const ExportOptions& options) {
  const auto* format = std::ranges::find(kFormats, options.format, &Format::name);
  if (format == kFormats.end()) return Invalid("there is no format '{}'", options.format);
  if (!options.rules.empty() && format->make != MakePerfettoExporter)
    return Invalid("--watch is for the format perfetto");
  const bool one_rank = options.trace.rank || format->shape == Format::kCheckpoint;
  TraceOptions which = options.trace;
  which.whole = one_rank && !which.rank;
  STEPTAPE_ASSIGN(Trace first, Trace::Open(trace, which));
  STEPTAPE_ASSIGN(const StepSet wanted, WantedSteps(*format, first, options.steps));
  STEPTAPE_ASSIGN(const std::vector<Selector> patterns, ParseSelectors(options.tensors));
  STEPTAPE_ASSIGN(StagedOutput output, format->shape == Format::kDirectory ? StagedOutput::Directory(options.output)
                                                                           : StagedOutput::File(options.output));

  ExportJob job(trace, options, patterns, output.path());
  const Roster roster = one_rank ? Roster::OfOne(first.rank()) : first.roster();
  job.report() = {0, format->unit, roster.ranks, roster.Problems()};
  const std::unique_ptr<Exporter> exporter = format->make(job);
  RankExport each(job, *exporter, wanted, patterns);
  for (size_t done = 0; const uint32_t rank : job.report().ranks) {
    Result<Trace> peer = rank == first.rank() ? first : first.OpenPeer(rank);
    if (peer.ok()) STEPTAPE_TRY(each.Run(*peer, done++));
    if (!peer.ok()) job.report().not_recorded.push_back(fmt::format("rank {}: {}", rank, peer.error().message));
  }
  if (!each.unmatched().empty()) return first.UnknownName(each.unmatched().front().text());
  STEPTAPE_TRY(exporter->Finish());

  ExportReport report = std::move(job).Finish();
  if (report.count == 0) {
    return MakeError(ErrorCode::kNotRecorded, "'{}' was not written, because there is no {} for it{}", options.output,
                     format->unit,
                     report.not_recorded.empty() ? " in those steps" : ". Not recorded: " + report.not_recorded.back());
  }
  STEPTAPE_TRY(output.Publish());
  return report;
}

}  // namespace steptape::convert
