#include "tools/convert/export/export.h"

#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/terminal.h"
#include "tools/present/json.h"

namespace steptape::cli {
namespace {

// pyarrow writes it.
Result<convert::ExportReport> ExportParquet(const ExportArguments& arguments) {
  if (!arguments.tensors.empty() || !arguments.rules.empty())
    return Invalid("a Parquet file has every summary, and takes neither --tensors nor --watch");
  const std::string steps = arguments.steps.value_or("all");
  STEPTAPE_TRY(StepSet::Parse(steps));
  const auto text = [](std::optional<uint32_t> number) { return number ? std::to_string(*number) : ""; };
  STEPTAPE_ASSIGN(const Bytes answer,
                  Worker(WorkerFor(arguments.path, {}, "steps"))
                      .Ask({"export_parquet", arguments.output, text(arguments.rank), text(arguments.attempt), steps}));
  const Json written = Json::parse(answer);
  return convert::ExportReport{written.at("rows"), "row", written.at("ranks"), written.at("not_recorded")};
}

Result<convert::ExportReport> Write(const ExportArguments& arguments) {
  if (arguments.format == "parquet") return ExportParquet(arguments);
  Progress progress("steps");
  return convert::Export(arguments.path, {arguments.format, arguments.output, OptionsOf(arguments, arguments),
                                          arguments.steps, arguments.tensors, arguments.rules,
                                          [&](uint64_t done, uint64_t total) { progress.Update(done, total); }});
}

}  // namespace

Result<Exit> Export(const ExportArguments& arguments) {
  constexpr size_t kMostListed = 10;
  STEPTAPE_ASSIGN(const convert::ExportReport report, Write(arguments));
  const std::vector<std::string>& lacks = report.not_recorded;
  if (arguments.json) {
    PrintJson({{"output", arguments.output}, {"rows", report.count}, {"ranks", report.ranks}, {"not_recorded", lacks}});
  } else {
    PrintLine(fmt::format("Wrote {}: {} from {}.", arguments.output, Counted(report.count, report.unit),
                          Counted(report.ranks.size(), "rank")));
    for (size_t i = 0; i < std::min(lacks.size(), kMostListed); ++i) PrintLine("Not in it: " + lacks[i]);
    if (lacks.size() > kMostListed) PrintLine(fmt::format("--json lists {} more.", lacks.size() - kMostListed));
  }
  return lacks.empty() ? Exit::kClean : Exit::kNotRecorded;
}

}  // namespace steptape::cli
