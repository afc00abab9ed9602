#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "steptape/api.h"
#include "steptape/dtype.h"
#include "steptape/kinds.h"
#include "steptape/result.h"

namespace steptape {

struct ReplayedTensor {
  std::string name;
  DType dtype = DType::kUnknown;
  std::vector<int64_t> shape;
  std::vector<uint8_t> bytes;  // In row-major order.
};

// Something that the run logged. A scalar is float64, and has the shape [1].
struct ReplayedSummary {
  int64_t step = kInitialStep;
  LoggedAs kind = LoggedAs::kScalar;
  ReplayedTensor value;  // Its name has no tag. TagOf gives that.
};

struct ReplayedCheckpoint {
  int64_t step = kInitialStep;
  std::string path;
  // By name. Each has the shape of the step's parameter of that name, if there is one of its size.
  std::vector<ReplayedTensor> tensors;
};

struct EventReplayOptions {
  // Either may be left out. An error that one returns ends the replay.
  std::function<Status(ReplayedSummary)> on_summary = {};
  std::function<Status(ReplayedCheckpoint)> on_checkpoint = {};
  std::string steps = "all";
  // By default the lowest, with each split or partial tensor joined.
  std::optional<uint32_t> rank = {};
  std::optional<uint32_t> attempt = {};
};

struct EventReplayReport {
  uint64_t summaries = 0;
  uint64_t checkpoints = 0;
  // A sentence for each event that was passed over, because the trace has lost it or its values.
  std::vector<std::string> not_recorded;
};

// Calls back for each summary and checkpoint of a trace, in the order in which they were recorded.
STEPTAPE_API Result<EventReplayReport> ReplayEvents(const std::string& path, const EventReplayOptions& options);

}  // namespace steptape
