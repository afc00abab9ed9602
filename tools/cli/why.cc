#include "replayer/analysis/why/why.h"

#include "core/errors.h"
#include "core/text.h"
#include "tools/cli/arguments.h"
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

// Of a long run of ops that only passed it on, the ends say enough.
bool IsTelling(const std::vector<Link>& chain, size_t i) {
  if (i < 2 || i + 3 >= chain.size() || chain[i].kind != Kind::kOutput) return true;
  const auto is_like = [&](const Link& other) {
    return other.kind == Kind::kOutput && other.place.phase == chain[i].place.phase;
  };
  return !is_like(chain[i - 1]) || !is_like(chain[i + 1]);
}

void PrintChain(const std::vector<Link>& chain, bool all) {
  Table table({"", ">STEP", "TENSOR", "OP", "VALUES", "SOURCE"});
  size_t hidden = 0;
  for (size_t i = 0; i < chain.size(); ++i) {
    if (!all && !IsTelling(chain, i) && (hidden > 0 || !IsTelling(chain, i + 1))) {
      ++hidden;
      continue;
    }
    if (hidden > 0) table.Add({"<-", "", fmt::format("({} more, see --all)", std::exchange(hidden, 0))});
    const auto& [place, kind, evidence, inferred] = chain[i];
    table.Add({i == 0     ? ""
               : inferred ? "<~"
                          : "<-",
               FormatStep(place.step), place.tensor, place.op_type.empty() ? std::string(Name(kind)) : place.op_type,
               evidence, place.source});
  }
  table.Print("  ");
  if (std::ranges::any_of(chain, &Link::inferred))
    PrintLine("  A link with <~ goes by the order of the step: no edge is recorded there.");
}

void PrintForPeople(const Explanation& found, const WhyArguments& arguments) {
  if (found.chain.empty()) return PrintLine(found.message);
  const Place& origin = found.chain.back().place;
  std::string what = found.symptom == "nan" ? "NaN" : found.symptom == "inf" ? "Inf" : found.symptom;
  std::ranges::replace(what, '_', ' ');
  PrintLine(fmt::format("The {} {} {}.", what,
                        found.outside == Explanation::Outside::kNo ? "was born in" : "enters the trace in",
                        DescribeWhere(origin, found.several_ranks)));
  if (const std::string op = DescribeOp(origin); !op.empty()) PrintLine("  " + op);
  PrintLine("  " + found.message);
  if (found.chain.size() == 1) return;
  PrintLine();
  PrintChain(found.chain, arguments.all);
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
  arguments.json ? PrintAsJson(found) : PrintForPeople(found, arguments);
  return !found.chain.empty() ? Exit::kFindings : found.incomplete ? Exit::kNotRecorded : Exit::kClean;
}

}  // namespace steptape::cli
