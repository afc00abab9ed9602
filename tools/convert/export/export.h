#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "replayer/trace/rank_survey.h"

namespace steptape::convert {

struct ExportOptions {
  std::string format;
  std::string output;
  // Without a rank: all of them, or for a checkpoint's format the lowest, with each split tensor joined.
  TraceOptions trace = {};
  std::optional<std::string> steps = {};  // By default all, or for a checkpoint's format the last.
  std::vector<std::string> tensors = {};  // Patterns. Each format has its default.
  std::vector<std::string> rules = {};    // For a timeline's markers. By default those are the findings of a check.
  std::function<void(uint64_t steps_done, uint64_t steps)> progress = {};
};

struct ExportReport {
  uint64_t count = 0;
  std::string_view unit;  // Such as "tensor".
  std::vector<uint32_t> ranks = {};
  std::vector<std::string> not_recorded = {};  // What was asked for, and the output lacks.
};

// Fails with kNotRecorded, and writes nothing, if the trace has none of what is asked for.
Result<ExportReport> Export(const std::string& trace, const ExportOptions& options);

}  // namespace steptape::convert
