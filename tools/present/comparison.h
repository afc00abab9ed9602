#pragma once

#include <optional>
#include <string>

#include "core/step_set.h"
#include "replayer/progress.h"
#include "replayer/trace/rank_survey.h"
#include "replayer/worker/worker.h"
#include "tools/present/json.h"

namespace steptape {

struct CompareOptions {
  std::string path_a;
  std::string path_b;
  TraceOptions a = {};
  TraceOptions b = {};
  // By default all. A step that is named must be there.
  std::optional<StepSet> steps_a = {};
  std::optional<StepSet> steps_b = {};
  // Whether to execute the runs in float64, if both have rerunnable steps.
  bool execute = true;
  WorkerOptions worker = {};       // Its trace is taken to be A.
  ProgressCallback progress = {};  // Of reading kept values.
};

// What `steptape compare --json` prints. Without execution, the verdict is never "equivalent".
Result<Json> CompareRuns(const CompareOptions& options);

}  // namespace steptape
