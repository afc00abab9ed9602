#include "tools/present/report_json.h"

namespace steptape {
namespace {

Json ClosenessJson(const Closeness& c) {
  return {{"count", c.count},
          {"mismatches", c.mismatches},
          {"max_abs_error", NumberJson(c.max_abs_error)},
          {"max_rel_error", NumberJson(c.max_rel_error)},
          {"cosine", NumberJson(c.cosine)},
          {"rtol", c.rtol},
          {"atol", c.atol}};
}

}  // namespace

Json HitJson(const ListedHit& hit) {
  Json json = PlaceJson(hit.place), params = Json::array();
  for (const auto& [name, value, met, actual_value] : hit.params) {
    params.push_back(
        {{"name", name}, {"value", NumberJson(value)}, {"hit", met}, {"actual_value", NumberJson(actual_value)}});
  }
  json["rule"] = hit.rule;
  json["condition"] = hit.condition;
  json["error_code"] = hit.error_code;
  json["params"] = std::move(params);
  json["message"] = hit.message;
  json["cause"] = hit.cause.empty() ? Json() : Json(hit.cause);
  return json;
}

Json EndingJson(const JobEnding& ending) { return {{"state", Name(ending.outcome)}, {"message", ending.Describe()}}; }

Json CheckJson(const CheckReport& report, uint64_t listed) {
  Json rules = Json::array(), hits = Json::array(), not_recorded = Json::array();
  for (size_t i = 0; i < report.rules.size(); ++i)
    rules.push_back({{"rule", report.rules[i].text}, {"hits", report.hit_counts[i]}});
  for (const ListedHit& hit : ListHits(report, listed)) hits.push_back(HitJson(hit));
  for (const NotRecorded& missing : report.not_recorded) {
    not_recorded.push_back({{"rule", missing.rule ? Json(report.rules[*missing.rule].text) : Json()},
                            {"tensor", missing.tensor.empty() ? Json() : Json(missing.tensor)},
                            {"rank", missing.rank == kAllRanks ? Json() : Json(missing.rank)},
                            {"step", missing.first_step ? StepJson(*missing.first_step) : Json()},
                            {"steps", missing.steps},
                            {"reason", missing.reason}});
  }
  Json triggers = Json::array();
  for (const auto& [rank, pin] : report.triggers) triggers.push_back(TriggerJson(pin, rank));
  return {{"ending", EndingJson(report.ending)},
          {"hit_count", report.hit_count()},
          {"steps", report.steps_checked},
          {"finished", report.finished()},
          {"replaced_steps", report.steps_replaced},
          {"earlier_jobs", report.earlier_jobs.count},
          {"rules", rules},
          {"hits", hits},
          {"notes", report.notes},
          {"triggers", triggers},
          {"not_recorded", not_recorded}};
}

Json ExplanationJson(const Explanation& found) {
  Json chain = Json::array();
  for (const Link& link : found.chain) {
    Json json = PlaceJson(link.place);
    json.update({{"kind", Name(link.kind)}, {"evidence", link.evidence}, {"inferred", link.inferred}});
    chain.push_back(std::move(json));
  }
  Json layers = Json::array(), tokens = Json::array();
  for (const auto& [name, step, factor] : found.layers)
    layers.push_back({{"name", name}, {"step", step}, {"factor", NumberJson(factor)}});
  for (const auto& [sample, position, label, loss] : found.tokens) {
    tokens.push_back({{"sample", sample},
                      {"position", position},
                      {"label", label ? Json(*label) : Json()},
                      {"loss", loss ? NumberJson(*loss) : Json()}});
  }
  const auto or_null = [](std::string_view text) { return text.empty() ? Json() : Json(text); };
  return {{"ending", EndingJson(found.ending)},
          {"origin", found.chain.empty() ? Json() : PlaceJson(found.chain.back().place)},
          {"chain", chain},
          {"symptom", or_null(found.symptom)},
          {"forward", found.forward ? PlaceJson(*found.forward) : Json()},
          {"outside", or_null(Name(found.outside))},
          {"not_recorded", found.incomplete},
          {"layers", layers},
          {"samples", found.samples},
          {"tokens", tokens},
          {"message", found.message}};
}

Json DiffJson(const DiffReport& report) {
  const std::optional<Divergence>& first = report.first;
  const std::optional<bool> equal = report.equal();
  Json environment = Json::array();
  for (const auto& [key, a, b] : report.environment) environment.push_back({{"key", key}, {"a", a}, {"b", b}});
  Json farthest;
  if (report.farthest) {
    farthest = PlaceJson(report.farthest->first);
    farthest["closeness"] = ClosenessJson(report.farthest->second);
  }
  Json ranking = Json::array();
  for (const auto& [place, closeness] : first ? first->ranking.worst : Ranking().worst) {
    ranking.push_back(PlaceJson(place));
    ranking.back().update({{"error", NumberJson(closeness.relative_error)}, {"closeness", ClosenessJson(closeness)}});
  }
  return {{"equal", equal ? Json(*equal) : Json()},
          {"first", first ? PlaceJson(first->place()) : Json()},
          {"cause", first ? Json(Name(first->cause)) : Json()},
          {"message", first ? Json(first->message) : Json()},
          {"evidence", first ? Json(first->evidence) : Json()},
          {"a", first && first->a ? PlaceJson(*first->a) : Json()},
          {"b", first && first->b ? PlaceJson(*first->b) : Json()},
          {"closeness", first && first->closeness ? ClosenessJson(*first->closeness) : Json()},
          {"outliers", first ? first->outliers.Expanded() : std::vector<uint32_t>()},
          {"agreeing", first ? first->agreeing.Expanded() : std::vector<uint32_t>()},
          {"by_majority", first && first->by_majority},
          {"farthest", farthest},
          {"steps", report.steps},
          {"tensors", report.tensors},
          {"not_recorded", report.undecided},
          {"why_not_recorded", report.undecided > 0 ? Json(report.why_undecided) : Json()},
          {"alike", report.alike},
          {"environment", environment},
          {"notes", report.notes},
          {"not_close", first ? first->ranking.count : 0},
          {"ranking", ranking}};
}

}  // namespace steptape
