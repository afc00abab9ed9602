#include "tools/cli/arguments.h"
#include "tools/cli/terminal.h"
#include "tools/convert/export/exporter.h"
#include "tools/convert/staged_output.h"
#include "tools/present/json.h"
#include "tools/viewer/report_page.h"

namespace steptape::cli {

Result<Exit> Report(const ReportArguments& arguments) {
  STEPTAPE_ASSIGN(convert::StagedOutput output, convert::StagedOutput::File(arguments.output));
  auto progress = std::make_optional<Progress>("steps");
  CheckOptions options = {.trace = OptionsOf(arguments),
                          .progress = [&](uint64_t done, uint64_t total) { progress->Update(done, total); }};
  STEPTAPE_ASSIGN(options.rules, RulesOf(arguments));
  STEPTAPE_ASSIGN(options.steps, StepSet::Parse(arguments.steps));
  STEPTAPE_ASSIGN(const CheckReport report, steptape::Check(arguments.path, options));
  STEPTAPE_ASSIGN(const std::string page, viewer::ReportPage(arguments.path, options, report));
  progress.reset();
  convert::OutputFile file(output.path());
  file.Write(page);
  STEPTAPE_TRY(file.Close());
  STEPTAPE_TRY(output.Publish());
  if (arguments.json) {
    PrintJson({{"output", arguments.output}, {"hit_count", report.hit_count()}});
  } else {
    PrintLine(Headline(report));
    PrintLine(fmt::format("Wrote {}.", arguments.output));
  }
  return ExitOf(report);
}

}  // namespace steptape::cli
