#pragma once

#include <compare>
#include <limits>
#include <optional>
#include <string_view>

#include "replayer/trace/trace.h"

namespace steptape {

// A place in the time of one rank: after some of a step's ops, or at its end. By default it is the start of the run.
struct Moment {
  static constexpr uint32_t kEnded = std::numeric_limits<uint32_t>::max();
  int64_t step = kInitialStep;
  uint32_t ops = kEnded;  // How many have run.

  auto operator<=>(const Moment&) const = default;
};

// Just after an op has run. For a held tensor that is the end of its step.
Moment MomentAfter(int64_t step, const Entry& entry);
// The same by name. Without `call` it takes the first.
Result<Moment> MomentAfter(Trace& trace, int64_t step, std::string_view op, std::optional<uint32_t> call);
// The same for a hit or an origin. It refuses one of another rank, or of another attempt than the trace shows there.
Result<Moment> MomentAfter(Trace& trace, const Place& place);

// "start", "end", "STEP" for its end, or "STEP OP[#CALL]". Fails with kNotRecorded for a step that the trace lacks.
Result<Moment> ParseMoment(Trace& trace, std::string_view text);

struct NameAndCall {
  std::string_view name;
  std::optional<uint32_t> call;
};
// Reads NAME[#CALL], which may be in quotes. A name of `step` is taken whole, whatever it holds.
NameAndCall SplitCall(std::string_view text, const Step* step);

}  // namespace steptape
