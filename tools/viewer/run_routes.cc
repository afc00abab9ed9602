#include <cmath>

#include "core/text.h"
#include "core/watch/condition.h"
#include "replayer/overview/maps.h"
#include "replayer/ranks/job.h"
#include "replayer/trace/step_phrase.h"
#include "tools/present/words.h"
#include "tools/viewer/routes.h"

namespace steptape::viewer {
namespace {

constexpr size_t kMostColumns = 400;
constexpr size_t kMostRows = 128;

Json ColumnsJson(const Columns& columns) {
  return {{"first", columns.first}, {"width", columns.width}, {"count", columns.count}};
}

// Arrays with an item for each column.
Json HeatRowJson(const Grid::Row& row, Statistic statistic) {
  Json::array_t values;
  std::vector<int64_t> flags, steps, tensors;
  for (const Extent& cell : row.cells) {
    const Reading reading = Read(cell, statistic);
    values.push_back(RoundedJson(reading.value));
    flags.push_back(reading.flags);
    steps.push_back(reading.cause.step);
    tensors.push_back(reading.cause.is_known() ? reading.cause.tensor : int64_t{-1});
  }
  return {{"label", row.label},
          {"baseline", RoundedJson(BaselineOf(row, statistic))},
          {"values", std::move(values)},
          {"flags", flags},
          {"steps", steps},
          {"tensors", tensors}};
}

Json HeatJson(const Grid& grid, Statistic statistic) {
  Json rows = Json::array();
  for (const Grid::Row& row : grid.rows) rows.push_back(HeatRowJson(row, statistic));
  return {{"columns", ColumnsJson(grid.columns)}, {"tensors", grid.tensors}, {"rows", std::move(rows)}};
}

Json SeriesJson(const Grid::Row& row) {
  Json series = {{"label", row.label}};
  for (const char* key : {"min", "max", "abs_mean", "mean", "std", "flags", "steps"}) series[key] = Json::array();
  for (const Extent& cell : row.cells) {
    const Reading reading = Read(cell, Statistic::kLargest);
    const auto exact = [](double value) { return std::isfinite(value) ? Json(value) : Json(); };
    series["min"].push_back(exact(cell.min.value));
    series["max"].push_back(exact(cell.max.value));
    series["abs_mean"].push_back(exact(cell.highest_abs_mean.value));
    series["mean"].push_back(cell.samples == 1 ? exact(cell.mean) : Json());
    series["std"].push_back(cell.samples == 1 ? exact(cell.deviation) : Json());
    series["flags"].push_back(reading.flags);
    series["steps"].push_back(reading.cause.step);
  }
  return series;
}

// Sends what `draw` makes of each resolution, and returns the sharpest.
template <typename Draw>
Result<Json> DrawAndSharpen(const Request& request, Trace& trace, size_t ranks, const Draw& draw) {
  const std::optional<StepRange> span = request.shelf.SpanOf(request.question, trace);
  if (!span) return Error{ErrorCode::kNotRecorded, "no step has been recorded yet"};
  const StepRange steps = {std::max(request.question.first.value_or(0), span->first),
                           std::min(request.question.last.value_or(span->last), span->last)};
  if (steps.first > steps.last)
    return MakeError(ErrorCode::kNotRecorded, "the trace has only {}", NameSteps(FormatRanges({&*span, 1})));
  const std::vector<Resolution> plan = PlanResolutions(trace, steps, kMostColumns, ranks);
  for (const Resolution& rough : std::span(plan).first(plan.size() - 1)) request.send_draft(draw(rough));
  return draw(plan.back());
}

Result<TensorFilter> FilterOf(const Question& question) {
  STEPTAPE_ASSIGN(Selector pattern, Selector::Parse(question.pattern));
  return TensorFilter{std::move(pattern), question.scope};
}

Json LandmarksJson(const Trace& trace) {
  Json marks = Json::array();
  for (const auto& [kind, steps, text, tensor] : LandmarksOf(trace)) {
    marks.push_back(
        {{"kind", Name(kind)}, {"first", steps.first}, {"last", steps.last}, {"text", text}, {"tensor", tensor}});
  }
  return marks;
}

Json ConditionsJson() {
  Json conditions = Json::array();
  for (int i = 0; i < kConditionCount; ++i) {
    const auto condition = static_cast<Condition>(i);
    conditions.push_back({{"name", Name(condition)}, {"parameters", ParameterNames(condition)}});
  }
  return conditions;
}

}  // namespace

Json RoundedJson(double value) {
  if (std::isnan(value)) return {};
  const double rounded = ParseNumber(fmt::format("{:.5g}", value)).value_or(value);
  return NumberJson(std::isfinite(rounded) ? rounded : value);
}

Result<Json> AnswerRun(const Request& request) {
  request.shelf.NoteChange();
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.BorrowRank());
  const std::optional<StepRange> span = request.shelf.SpanOf(request.question, *trace);
  const Attempt& latest = trace->attempts().back();
  const RankState state = StateOf(*trace);
  const bool stalled = latest.IsStalled();
  Json paths = Json::array(), attempts = Json::array();
  for (const Shelf::Run& run : request.shelf.runs()) paths.push_back(run.path);
  for (const Attempt& attempt : trace->attempts()) attempts.push_back(attempt.number);
  return Json{{"paths", paths},
              {"version", fmt::format("{} {} {} {}", latest.info ? latest.info->started_ns : 0, trace->bytes(),
                                      Name(latest.state), stalled)},
              {"rank", trace->rank()},
              {"ranks", trace->ranks()},
              {"attempts", attempts},
              {"steps", trace->steps().size()},
              {"span", span ? Json{{"first", span->first}, {"last", span->last}} : Json()},
              {"every", EveryOf(*trace)},
              {"state", Name(latest.state)},
              {"status", DescribeState(state)},
              {"landmarks", LandmarksJson(*trace)},
              {"conditions", ConditionsJson()}};
}

Result<Json> AnswerLayers(const Request& request) {
  STEPTAPE_ASSIGN(const TensorFilter filter, FilterOf(request.question));
  STEPTAPE_ASSIGN(const Statistic statistic, StatisticNamed(request.question.statistic));
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.BorrowRank());
  return DrawAndSharpen(request, *trace, 1, [&](const Resolution& resolution) {
    const LayerMap map = MapLayers(*trace, resolution, filter, kMostRows, request.progress);
    Json json = HeatJson(map.layers, statistic), logged = Json::array();
    for (const Grid::Row& row : map.logged.rows) logged.push_back(SeriesJson(row));
    json["scopes"] = map.scopes;
    json["logged"] = std::move(logged);
    return json;
  });
}

Result<Json> AnswerRanks(const Request& request) {
  STEPTAPE_ASSIGN(const TensorFilter filter, FilterOf(request.question));
  STEPTAPE_ASSIGN(const Statistic statistic, StatisticNamed(request.question.statistic));
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.BorrowRank());
  const std::vector<uint32_t> ranks = trace->ranks();
  return DrawAndSharpen(request, *trace, ranks.size(), [&](const Resolution& resolution) {
    const RankMap map = MapRanks(*trace, ranks, resolution, filter, kMostRows, request.progress);
    Json json = HeatJson(map.grid, statistic);
    json["ranks"] = map.ranks;
    json["first_ranks"] = map.first_ranks;
    return json;
  });
}

Result<Json> AnswerHistory(const Request& request) {
  STEPTAPE_ASSIGN(const Shelf::Loan trace, request.BorrowRank());
  return DrawAndSharpen(request, *trace, 1, [&](const Resolution& resolution) {
    const Grid grid = HistoryOf(*trace, resolution, request.question.tensor, request.progress);
    return Json{{"columns", ColumnsJson(grid.columns)}, {"series", SeriesJson(grid.rows.front())}};
  });
}

}  // namespace steptape::viewer
