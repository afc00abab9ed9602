#include "replayer/analysis/diff/replicas.h"
#include "replayer/ranks/job.h"
#include "tools/present/report_json.h"
#include "tools/present/words.h"
#include "tools/viewer/routes.h"

// These are the commands' own JSON, with the sentences that they print for people.
namespace steptape::viewer {
namespace {

constexpr uint64_t kMostHits = 1000;

Result<CheckOptions> CheckOptionsOf(const Request& request, std::string_view steps) {
  CheckOptions options;
  options.trace.attempt = request.question.attempt;
  options.max_hits = kMostHits;
  options.progress = request.progress;
  STEPTAPE_ASSIGN(options.steps, StepSet::Parse(steps));
  for (const std::string& text : request.question.rules) {
    STEPTAPE_ASSIGN(Rule rule, ParseRule(text));
    options.rules.push_back(std::move(rule));
  }
  return options;
}

}  // namespace

// Of all ranks. Without rules it gives the default findings.
Result<Json> AnswerCheck(const Request& request) {
  constexpr size_t kMostOmissions = 50;
  STEPTAPE_ASSIGN(const std::string path, request.shelf.PathOf(request.question));
  STEPTAPE_ASSIGN(const CheckOptions options, CheckOptionsOf(request, "all"));
  STEPTAPE_ASSIGN(const CheckReport report, Check(path, options));
  Json json = CheckJson(report, kMostHits);
  for (size_t i = 0; i < json["hits"].size(); ++i) {
    if (report.rules.empty()) {
      json["hits"][i]["headline"] = Headline(report.diagnoses[i], report, /*first=*/i == 0);
    } else {
      const Finding& hit = report.hits[i];
      json["hits"][i]["message"] = DescribeHit(report.rules[hit.rule], hit.verdict, hit.summary);
    }
  }
  json["headline"] = Headline(report);
  json["not_recorded"] = Json::array();
  for (size_t i = 0; i < std::min(kMostOmissions, report.not_recorded.size()); ++i)
    json["not_recorded"].push_back(Describe(report.not_recorded[i], report));
  json["not_recorded_count"] = report.not_recorded.size();
  if (const std::string earlier = DescribeEarlierJobs(report, path); !earlier.empty()) json["notes"].push_back(earlier);
  json["job"] = Json::array();
  if (report.rules.empty() && report.ranks.size() > 1) {
    STEPTAPE_ASSIGN(const JobState job, SurveyJob(path, options.trace, request.progress));
    json["job"] = JobVerdicts(job);
  }
  return json;
}

// Says quickly whether rules are well formed, and name something on some rank.
Result<Json> AnswerRule(const Request& request) {
  STEPTAPE_ASSIGN(const std::string path, request.shelf.PathOf(request.question));
  STEPTAPE_ASSIGN(const CheckOptions options, CheckOptionsOf(request, "initial"));
  STEPTAPE_TRY(Check(path, options));
  Json texts = Json::array();
  for (const Rule& rule : options.rules) texts.push_back(rule.text);
  return texts;
}

Result<Json> AnswerWhy(const Request& request) {
  const Question& question = request.question;
  STEPTAPE_ASSIGN(const std::string path, request.shelf.PathOf(question));
  WhyOptions options;
  options.trace.attempt = question.attempt;
  options.progress = request.progress;
  if (!question.tensor.empty()) {
    std::tie(options.tensor, options.step, options.call, options.trace.rank) =
        std::tie(question.tensor, question.step, question.call, question.rank);
  }
  STEPTAPE_ASSIGN(const Explanation found, Why(path, options));
  Json json = ExplanationJson(found);
  json["headline"] = Headline(found);
  for (size_t i = 0; i < found.chain.size(); ++i) json["chain"][i]["telling"] = IsTelling(found.chain, i);
  return json;
}

// With one trace it compares the ranks.
Result<Json> AnswerDiff(const Request& request) {
  const std::vector<Shelf::Run>& runs = request.shelf.runs();
  const bool of_ranks = runs.size() == 1;
  DiffOptions options = {.progress = request.progress};
  if (request.question.close && !of_ranks) options.tolerance.emplace();
  (request.question.other ? options.b : options.a).attempt = request.question.attempt;
  STEPTAPE_ASSIGN(const DiffReport report,
                  of_ranks ? DiffRanks(runs[0].path, options, {}) : Diff(runs[0].path, runs[1].path, options));
  Json json = DiffJson(report);
  json["headline"] = Headline(report, of_ranks);
  json["details"] = Details(report);
  json["tensors"] = Json::array({json["a"], json["b"]});
  if (report.first && report.first->tensors)
    json["tensors"] = Json::array({PlaceJson(report.first->tensors->first), PlaceJson(report.first->tensors->second)});
  return json;
}

}  // namespace steptape::viewer
