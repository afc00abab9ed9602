#include "tools/viewer/report_page.h"

#include <algorithm>

#include "core/text.h"
#include "replayer/analysis/why/why.h"
#include "replayer/overview/maps.h"
#include "replayer/ranks/job.h"
#include "tools/present/words.h"
#include "tools/viewer/report_pictures.h"

namespace steptape::viewer {
namespace {

constexpr size_t kMostReported = 100, kMostCharts = 4, kPictureColumns = 200, kPictureRows = 48;

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
:root { color-scheme: light dark; --page: #fff; --text: #1b2028; --muted: #5b6472; --line: #dfe3e8; --usual: #eef1f5;
  --x2: #c5daf0; --x10: #7fb0de; --x100: #3579ba; --x1000: #0b3c7a; --nan: #c94a00; --inf: #e9ad00 }
@media (prefers-color-scheme: dark) { :root { --page: #14171c; --text: #e4e7ec; --muted: #9aa3b1; --line: #2e343d;
  --usual: #20252d; --x2: #24425f; --x10: #2f6ea8; --x100: #62a8e8; --x1000: #c4e4ff; --nan: #f2722b; --inf: #f5c542 } }
body { max-width: 900px; margin: 40px auto; padding: 0 20px; background: var(--page); color: var(--text);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere }
h1 { font-size: 22px; line-height: 1.3; margin: 4px 0 } h2, summary { font-size: 16px; font-weight: bold; margin: 32px 0 8px }
h3 { font-size: 15px; margin: 16px 0 0 } p { margin: 4px 0 } .muted, th { color: var(--muted) }
code, td { font: 13px/1.5 ui-monospace, monospace }
table { border-collapse: collapse; width: 100% } th { text-align: left; font-weight: 500; font-size: 13px; white-space: nowrap }
th, td { padding: 4px 12px 4px 0; border-bottom: 1px solid var(--line); vertical-align: top }
svg { display: block; shape-rendering: crispEdges } text { fill: var(--muted); font: 10px ui-monospace, monospace }
path { fill: none; stroke: var(--x100); stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round; shape-rendering: auto }
i { display: inline-block; width: 12px; height: 12px; margin: 0 4px -1px 12px; background: var(--fill) }
rect { fill: var(--fill) } .absent { --fill: transparent } i.absent { outline: 1px solid var(--line) }
.usual { --fill: var(--usual) } .x2 { --fill: var(--x2) } .x10 { --fill: var(--x10) } .x100 { --fill: var(--x100) }
.less { --fill: #a4a7ad80 } .partial { --fill: var(--muted) } i.partial { height: 2px }
.x1000 { --fill: var(--x1000) } .nan { --fill: var(--nan) } .inf { --fill: var(--inf) }
</style>
)";

constexpr std::string_view kLegend =
    R"(<p class="muted" style="font-size: 12px">Largest magnitude, over the row's start:<i class="less"></i>0.1×)"
    R"(<i class="x2"></i>2×<i class="x10"></i>10×)"
    R"(<i class="x100"></i>100×<i class="x1000"></i>1000×<i class="inf"></i>Inf<i class="nan"></i>NaN)"
    R"(<i class="partial"></i>underlined: in part<i class="absent"></i>not recorded</p>)";

// All text goes in through Add and AddTable, which escape it.
class Page {
 public:
  using Rows = std::vector<std::vector<std::string>>;

  void Add(std::string_view tag, std::string_view text, std::string_view style = "") {
    if (text.empty()) return;
    html_ += fmt::format("<{0}{1}>{2}</{0}>\n", tag, style.empty() ? "" : fmt::format(" class=\"{}\"", style),
                         Escaped(text));
  }
  // The first row has the headings.
  void AddTable(const Rows& rows) {
    html_ += "<table>";
    for (const std::vector<std::string>& row : rows) {
      html_ += "<tr>";
      for (const std::string& cell : row) html_ += (&row == rows.data() ? "<th>" : "<td>") + Escaped(cell);
      html_ += '\n';
    }
    html_ += "</table>\n";
  }
  void AddList(std::string_view title, const std::vector<std::string>& sentences) {
    if (!sentences.empty()) Add("h2", title);
    for (size_t i = 0; i < std::min(kMostReported, sentences.size()); ++i) Add("p", sentences[i]);
    AddRest(sentences.size());
  }
  void AddRest(uint64_t count) {
    if (count > kMostReported) Add("p", fmt::format("And {} more.", count - kMostReported), "muted");
  }
  void AddMarkup(std::string_view markup) { html_.append(markup) += '\n'; }
  std::string Finish() && { return std::move(html_); }

 private:
  std::string html_{kHead};
};

// Whole paths would crowd a table.
std::string FileAndLine(const Place& place) { return place.source.substr(place.source.rfind('/') + 1); }

std::string Where(const Place& place, const CheckReport& report) {
  return FormatStep(place.step) + (report.ranks.size() > 1 && !place.whole ? fmt::format(", rank {}", place.rank) : "");
}

void AddFindings(const CheckReport& report, Page& page) {
  for (size_t i = 0; i < std::min(kMostReported, report.diagnoses.size()); ++i) {
    const Diagnosis& found = report.diagnoses[i];
    if (i > 0) page.Add("h3", Headline(found, report, /*first=*/false));
    page.Add("code", DescribeOp(found.place));
    page.Add("p", MessageWithRemedy(found));
  }
  Page::Rows rows = {{"Step", "Tensor", "Rule", "Evidence", "Source"}};
  for (const Finding& hit : std::span(report.hits).first(std::min(kMostReported, report.hits.size()))) {
    const Rule& rule = report.rules[hit.rule];
    rows.push_back({Where(hit.place, report), hit.place.tensor, rule.text, DescribeHit(rule, hit.verdict, hit.summary),
                    FileAndLine(hit.place)});
  }
  if (!report.hits.empty()) page.AddTable(rows);
  page.AddRest(report.hit_count());
  for (const std::string& note : report.notes) page.Add("p", note, "muted");
}

void AddChain(const Explanation& found, const CheckReport& report, Page& page) {
  if (found.chain.size() < 2) return;
  page.Add("h2", "Where it came from");
  page.Add("p", Headline(found));
  Page::Rows rows = {{"Step", "Tensor", "Op", "Values", "Source"}};
  for (size_t i = 0; i < found.chain.size(); ++i) {
    const auto& [place, kind, evidence, inferred, is_copy] = found.chain[i];
    if (IsTelling(found.chain, i)) {
      rows.push_back({Where(place, report), place.tensor + (inferred ? " (by order)" : ""),
                      place.op_type.empty() ? std::string(Name(kind)) : place.op_type, evidence, FileAndLine(place)});
    } else if (IsTelling(found.chain, i - 1)) {
      rows.push_back({"", "…", "", "", ""});
    }
  }
  page.AddTable(rows);
}

Status AddPictures(Trace& trace, const ProgressCallback& progress, Page& page) {
  const std::optional<StepRange> span = SpanOf(trace);
  if (!span) return {};
  STEPTAPE_ASSIGN(const Selector outputs, Selector::Parse("outputs"));
  const LayerMap map =
      MapLayers(trace, PlanResolutions(trace, *span, kPictureColumns).back(), {outputs}, kPictureRows, progress);
  if (map.layers.rows.empty() && map.logged.rows.empty()) return {};
  page.Add("h2", trace.rank_count() > 1 ? fmt::format("Rank {} over time", trace.rank()) : "The run over time");
  for (size_t i = 0; i < std::min(kMostCharts, map.logged.rows.size()); ++i)
    page.AddMarkup(ChartSvg(map.logged.rows[i]));
  page.AddMarkup(HeatMapSvg(map.layers, *span));
  page.AddMarkup(kLegend);
  return {};
}

}  // namespace

Result<std::string> ReportPage(const std::string& path, const CheckOptions& options, const CheckReport& report) {
  const std::vector<ListedHit> first = ListHits(report, 1);
  TraceOptions shown = {.rank = options.trace.rank, .attempt = options.trace.attempt};
  if (!first.empty()) shown.rank = first.front().place.rank;
  STEPTAPE_ASSIGN(Trace trace, Trace::Open(path, shown));
  // The pictures are of the attempt with the finding, if a later one has replaced its step.
  if (!first.empty() && trace.AttemptOf(std::max<int64_t>(first.front().place.step, 0)) != first.front().place.attempt)
    trace.Focus(first.front().place.attempt);
  const Attempt& latest = trace.attempts().back();

  Page page;
  page.Add("title", "Steptape: " + path);
  page.Add("p", fmt::format("{}: {}", path, Counted(trace.steps().size(), "step")), "muted");
  page.Add("h3", report.ending.Describe());
  page.Add("h1", Headline(report));
  AddFindings(report, page);
  page.Add("p", DescribeEarlierJobs(report, path), "muted");
  if (report.ranks.size() > 1) {
    STEPTAPE_ASSIGN(const JobState job, SurveyJob(path, options.trace, options.progress));
    page.AddList("The job", JobVerdicts(job));
  }
  if (!report.diagnoses.empty() && options.steps.is_all()) {
    const Result<Explanation> found = Why(path, {.trace = options.trace, .progress = options.progress});
    if (found.ok()) AddChain(*found, report, page);
  }
  STEPTAPE_TRY(AddPictures(trace, options.progress, page));

  std::vector<std::string> marks, omissions;
  for (const Landmark& mark : LandmarksOf(trace))
    marks.push_back(fmt::format("{} {}: {}.", mark.steps.first == mark.steps.last ? "Step" : "Steps",
                                FormatRanges(std::span(&mark.steps, 1)), mark.text));
  for (const NotRecorded& missing : report.not_recorded) omissions.push_back(Describe(missing, report));
  page.AddList("Triggers, restarts and gaps", marks);
  page.AddList("Not recorded, so not checked", omissions);
  if (latest.info && !latest.info->environment.empty()) {
    Page::Rows rows = {{"Name", "Value"}};
    for (const auto& [key, value] : latest.info->environment) {
      if (key != "host") rows.push_back({key, value});
    }
    page.AddMarkup("<details><summary>Environment</summary>");
    page.AddTable(rows);
    page.AddMarkup("</details>");
  }
  return std::move(page).Finish();
}

}  // namespace steptape::viewer
