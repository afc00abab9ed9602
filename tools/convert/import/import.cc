#include "tools/convert/import/import.h"

#include <algorithm>

#include "core/errors.h"
#include "replayer/trace/trace.h"
#include "tools/convert/import/importers.h"
#include "tools/convert/staged_output.h"

namespace steptape::convert {
namespace {

Status RefuseOutputInside(const std::string& source, const std::string& output) {
  std::error_code ignored;
  const Path folder = std::filesystem::canonical(source, ignored);
  const Path inner = std::filesystem::weakly_canonical(std::filesystem::absolute(output), ignored);
  if (folder.empty() || std::mismatch(folder.begin(), folder.end(), inner.begin(), inner.end()).first != folder.end())
    return {};
  return Invalid("'{}' lies inside the source '{}', which is never changed. Write the trace elsewhere", output, source);
}

// The recorder judges a pattern by one step of one rank, but here the whole trace is at hand.
Status NoteIdlePatterns(const std::vector<std::string>& patterns, const Path& trace, ImportReport& report) {
  for (const std::string& pattern : patterns) {
    if (pattern == "*") continue;
    STEPTAPE_ASSIGN(const Selector selector, Selector::Parse(pattern));
    std::vector<std::string> names;
    const auto has_it = [&](uint32_t rank) {
      Result<Trace> opened = Trace::Open(trace, {.rank = rank});
      if (!opened.ok()) return false;
      if (opened->Has(selector)) return true;
      if (names.empty()) names = opened->Names();
      return false;
    };
    if (std::ranges::none_of(report.ranks, has_it))
      report.notes.push_back(fmt::format("--keep '{}' matches nothing.{}", pattern, SuggestPattern(pattern, names)));
  }
  return {};
}

}  // namespace

Result<ImportReport> Import(const ImportOptions& options) {
  for (const std::string& source : options.sources) STEPTAPE_TRY(RefuseOutputInside(source, options.output));
  STEPTAPE_ASSIGN(StagedOutput output, StagedOutput::Directory(options.output));
  ImportJob job(options, output.path());
  STEPTAPE_ASSIGN(Survey survey, SurveySources(options.sources, job));
  if (!survey.dump.empty()) {
    for (const TensorFile& file : survey.files)
      job.Complain(file.path, "it is no part of the dump. Import it on its own");
    STEPTAPE_TRY(ImportDump(std::move(survey.dump), job));
  } else {
    STEPTAPE_TRY(ImportFiles(survey.files, job));
  }
  ImportReport report = std::move(job).Finish();
  if (report.tensors + report.overflows == 0) report.steps.clear();
  if (report.steps.empty()) return report;
  STEPTAPE_TRY(NoteIdlePatterns(options.keep, output.path(), report));
  STEPTAPE_TRY(output.Publish());
  return report;
}

}  // namespace steptape::convert
