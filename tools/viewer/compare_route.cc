// The report of `steptape compare`, with what the page needs beside it.
#include "replayer/analysis/judging/compared_steps.h"
#include "tools/present/comparison.h"
#include "tools/viewer/routes.h"

namespace steptape::viewer {
namespace {

Result<std::optional<StepSet>> StepsNamed(const Address& address) {
  if (address.steps.empty()) return std::optional<StepSet>();
  STEPTAPE_ASSIGN(StepSet steps, StepSet::Parse(address.steps));
  return std::optional(std::move(steps));
}

Result<CompareOptions> CompareOptionsOf(const Request& request) {
  const Address &a = request.question.a, &b = request.question.b;
  CompareOptions options;
  STEPTAPE_ASSIGN(options.path_a, request.shelf.PathOf(a));
  STEPTAPE_ASSIGN(options.path_b, request.shelf.PathOf(b));
  STEPTAPE_ASSIGN(options.steps_a, StepsNamed(a));
  STEPTAPE_ASSIGN(options.steps_b, StepsNamed(b));
  options.a = {.rank = a.rank, .attempt = a.attempt};
  options.b = {.rank = b.rank, .attempt = b.attempt};
  options.execute = request.question.execute;
  options.worker = request.shelf.runs().front().worker;
  // When the page no longer waits, this throws, and so ends the worker.
  options.worker.progress = options.progress = request.progress;
  return options;
}

bool IsRerunnable(Trace& trace, const std::optional<StepSet>& steps) {
  const Result<std::vector<int64_t>> wanted = trace.Select(steps.value_or(StepSet::All()));
  return wanted.ok() && !RerunnableAmong(trace, *wanted).empty();
}

// Whether the step view has a row for it.
bool IsInStep(Trace& trace, const Json& place) {
  const Result<std::shared_ptr<const Step>> step =
      trace.Load(place["step"].is_number() ? place["step"].get<int64_t>() : kInitialStep);
  return step.ok() && !(*step)->layout->CallsAndSlot(place["tensor"].get<std::string>()).first.empty();
}

void MarkPlaces(Json& report, const std::string& side, Trace& trace) {
  for (const char* list : {"suspects", "fed_by"}) {
    for (Json& place : report[list][side]) place["in_step"] = IsInStep(trace, place);
  }
  for (const char* list : {"harm", "error_sources"}) {
    for (Json& place : report[list]) {
      if (place["side"] == side) place["in_step"] = IsInStep(trace, place);
    }
  }
}

// The page has a button where the command has a flag.
void WordForButton(Json& report) {
  if (report["profile"].empty()) {
    report["message"] = "The kept values are not enough for a verdict.";
    report["details"].clear();
  }
  std::erase_if(report["details"].get_ref<Json::array_t&>(),
                [](const Json& text) { return text.get<std::string>().find("--no-execute") != std::string::npos; });
}

}  // namespace

Result<Json> AnswerCompare(const Request& request) {
  STEPTAPE_ASSIGN(const CompareOptions options, CompareOptionsOf(request));
  STEPTAPE_ASSIGN(Json report, CompareRuns(options));
  STEPTAPE_ASSIGN(const Shelf::Loan a, request.Borrow(request.question.a));
  STEPTAPE_ASSIGN(const Shelf::Loan b, request.Borrow(request.question.b));
  MarkPlaces(report, "a", *a);
  MarkPlaces(report, "b", *b);
  const bool rerunnable = IsRerunnable(*a, options.steps_a) && IsRerunnable(*b, options.steps_b);
  report["rerunnable"] = rerunnable;
  if (rerunnable && !options.execute) WordForButton(report);
  return report;
}

}  // namespace steptape::viewer
