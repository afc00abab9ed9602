#include <filesystem>

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/terminal.h"
#include "tools/cli/verbs.h"
#include "tools/present/json.h"
#include "tools/synth/synthesize.h"

namespace steptape::cli {

Result<Exit> Synth(const SynthArguments& arguments) {
  STEPTAPE_ASSIGN(synth::Scenario scenario, synth::ReadScenario(arguments.scenario));
  scenario.seed = arguments.seed.value_or(scenario.seed);
  std::error_code unreadable;
  if (std::filesystem::exists(arguments.output, unreadable) &&
      (!std::filesystem::is_directory(arguments.output, unreadable) ||
       !std::filesystem::is_empty(arguments.output, unreadable)))
    return MakeError(ErrorCode::kAlreadyExists, "'{}' exists. Name a new or empty directory", arguments.output);
  {
    Progress progress("steps");
    STEPTAPE_TRY(synth::Synthesize(scenario, arguments.output,
                                   [&](uint64_t done, uint64_t total) { progress.Update(done, total); }));
  }
  uint64_t nodes = 0;
  for (const synth::Graph& graph : scenario.graphs) nodes += graph.nodes.size();
  if (arguments.json) {
    PrintJson({{"output", arguments.output},
               {"seed", scenario.seed},
               {"steps", scenario.steps},
               {"graphs", scenario.graphs.size()},
               {"nodes", nodes},
               {"events", scenario.events.size()}});
  } else {
    PrintLine(fmt::format("Wrote the synthetic trace {}: {} of {} in {}, with {}.", arguments.output,
                          Counted(scenario.steps, "step"), Counted(nodes, "node"),
                          Counted(scenario.graphs.size(), "graph"), Counted(scenario.events.size(), "planted event")));
  }
  return Exit::kClean;
}

}  // namespace steptape::cli
