#include "replayer/analysis/why/why.h"

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
#include "tools/cli/describe.h"
#include "tools/cli/json.h"
#include "tools/cli/terminal.h"

namespace steptape::cli {
namespace {

void PrintAsJson(const Explanation& found) {
  Json chain = Json::array();
  for (const Link& link : found.chain) {
    Json json = PlaceJson(link.place);
    json.update({{"kind", Name(link.kind)}, {"evidence", link.evidence}, {"inferred", link.inferred}});
    chain.push_back(std::move(json));
  }
  const auto or_null = [](std::string_view text) { return text.empty() ? Json() : Json(text); };
  PrintJson({{"origin", found.chain.empty() ? Json() : PlaceJson(found.chain.back().place)},
             {"chain", chain},
             {"symptom", or_null(found.symptom)},
             {"forward", found.forward ? PlaceJson(*found.forward) : Json()},
             {"outside", or_null(Name(found.outside))},
             {"not_recorded", found.incomplete},
             {"message", found.message}});
}

}  // namespace

Result<Exit> Why(const WhyArguments& arguments) {
  auto progress = std::make_optional<Progress>("steps");
  WhyOptions options = {.tensor = arguments.tensor,
                        .call = arguments.call,
                        .trace = OptionsOf(arguments),
                        .progress = [&](uint64_t done, uint64_t total) { progress->Update(done, total); }};
  if (arguments.step) {
    STEPTAPE_ASSIGN(options.step, ParseStep(*arguments.step));
  }
  STEPTAPE_ASSIGN(const Explanation found, steptape::Why(arguments.path, options));
  progress.reset();
  arguments.json ? PrintAsJson(found) : PrintExplanation(found, arguments.all);
  return !found.chain.empty() ? Exit::kFindings : found.incomplete ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
