#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "replayer/analysis/ending.h"
#include "replayer/trace/trace.h"

namespace steptape {

struct WhyOptions {
  // Without a tensor it starts from the first finding, of any rank unless `trace` names one.
  std::optional<std::string> tensor = {};
  // By default the first step in which the tensor is not finite.
  std::optional<int64_t> step = {};
  std::optional<uint32_t> call = {};
  TraceOptions trace = {};
  std::function<void(uint64_t steps_done, uint64_t steps)> progress = {};
};

// One value on the way from a bad value to its birth.
struct Link {
  Place place;
  Kind kind = Kind::kOutput;
  std::string evidence = {};  // Like "3 NaN among 64".
  bool inferred = false;      // No recorded edge leads here from the link before, only the order of the step.
  bool is_copy = false;
};

// A layer whose output left its usual range in a spike, or before it.
struct MovedLayer {
  std::string name;
  int64_t step;
  double factor;  // Its root mean square then, over the usual one.
};

// A position in a row of the batch.
struct BlamedToken {
  int64_t sample;
  int64_t position;
  std::optional<int64_t> label = {};  // What the model should have predicted there,
  std::optional<double> loss = {};    // and its loss for that. A NaN has neither.
};

struct Explanation {
  enum class Outside { kNo, kInput, kInitial, kNotRecorded };

  std::string symptom = {};           // As a finding names it. Empty, like the chain, if nothing is wrong.
  std::vector<Link> chain = {};       // The bad value first, and its origin last.
  std::optional<Place> forward = {};  // The op whose backward the origin is part of.
  Outside outside = Outside::kNo;     // Where the cause lies, if it is no op of the trace.
  std::string message = {};           // Sentences about the origin, or on why there is none.
  bool received = false;              // The origin came from other ranks, and has not been followed there.
  bool several_ranks = false;
  bool incomplete = false;  // It found nothing, but could not look at everything.
  JobEnding ending = {};
  bool several_attempts = false;
  std::vector<MovedLayer> layers = {};  // For a spike, in the order in which they moved.
  std::vector<int64_t> samples = {};    // The rows of the batch that are to blame, worst first. These need values.
  std::vector<BlamedToken> tokens = {};
};
// "input", "initial" or "not_recorded", and "" for kNo.
std::string_view Name(Explanation::Outside outside);

// Whether its symptom is a value that can be followed back. Any other finding is its own origin.
bool FollowsAValue(const Explanation& found);

// Follows a value that is not finite, or has leapt in size, back to where that began. Only `samples` and
// `tokens` need more than summaries.
Result<Explanation> Why(const std::string& path, const WhyOptions& options);

}  // namespace steptape
