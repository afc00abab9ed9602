#include "core/errors.h"
#include "core/step_set.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/json.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {

Result<Exit> Export(const ExportArguments& arguments) {
  STEPTAPE_TRY(StepSet::Parse(arguments.steps));
  const auto text = [](std::optional<uint32_t> number) { return number ? std::to_string(*number) : ""; };
  STEPTAPE_ASSIGN(const Bytes answer, Worker(WorkerFor(arguments.path, {}, "steps"))
                                          .Ask({"export_parquet", arguments.output, text(arguments.rank),
                                                text(arguments.attempt), arguments.steps}));
  const Json written = Json::parse(answer);
  if (arguments.json) {
    PrintJson(written);
  } else {
    PrintLine(fmt::format("Wrote {}: {} from {}.", arguments.output, Counted(written.at("rows"), "row"),
                          Counted(written.at("ranks").size(), "rank")));
    for (const std::string problem : written.at("not_recorded")) PrintLine("Not in it: " + problem);
  }
  return written.at("not_recorded").empty() ? Exit::kClean : Exit::kNotRecorded;
}

}  // namespace steptape::cli
