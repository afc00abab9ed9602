#include "tools/convert/import/import.h"

#include <algorithm>

#include "core/errors.h"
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
  if (!report.steps.empty()) STEPTAPE_TRY(output.Publish());
  return report;
}

}  // namespace steptape::convert
