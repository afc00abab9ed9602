#pragma once

#include <functional>
#include <string>
#include <vector>

#include "steptape/result.h"

namespace steptape::convert {

struct ImportOptions {
  std::vector<std::string> sources;  // Files and folders. They are only read.
  std::string output;                // A directory that is new or empty.
  std::vector<std::string> keep = {"*"};
  std::string keep_steps = "all";
  std::function<void(uint64_t files_done, uint64_t files)> progress = {};
};

// A file of which some or all was left out.
struct Problem {
  std::string file;
  std::string cause;
};

struct ImportReport {
  std::string format;
  std::vector<uint32_t> ranks = {};
  std::vector<int64_t> steps = {};  // Of any rank, ascending.
  uint64_t tensors = 0;
  uint64_t overflows = 0;
  std::vector<Problem> problems = {};
  std::vector<std::string> notes = {};  // What the sources are like, and their reader should know.
};

// Makes a trace of a dump, or of checkpoints and arrays. If no step comes of it, the report has none, and there is no
// trace.
Result<ImportReport> Import(const ImportOptions& options);

}  // namespace steptape::convert
