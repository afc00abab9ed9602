#pragma once

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "replayer/timeline/timeline.h"

// What can be seen from where a timeline stands. Nothing here shows a value before it was computed.
namespace steptape {

// NAME or NAME:SLOT, or with an empty name the op that has just run. Without `call` it is the latest that has run.
struct Subject {
  std::string_view name = {};
  std::optional<uint32_t> call = {};
};

// Its value now. Inside a step, that of a parameter is the one that the step began with.
Result<OwnedTensor> CurrentValue(Trace& trace, const Timeline& timeline, const Subject& subject);
// Its value one step before that. An op has one even if it has not run yet.
Result<OwnedTensor> PreviousValue(Trace& trace, const Timeline& timeline, const Subject& subject);

// An entry of the timeline's step, which need not have run.
Result<const Entry*> EntryOf(Trace& trace, const Timeline& timeline, const Subject& subject);

// An op next to another in the graph.
struct Neighbour {
  std::string name;
  const Entry* entry = nullptr;      // In the timeline's step. Null if that lacks it.
  std::optional<OwnedTensor> value;  // Empty if it has none, or none yet.
};
// What an op read, with the values that it saw.
Result<std::vector<Neighbour>> InputsOf(Trace& trace, const Timeline& timeline, const Subject& subject);
// The ops of this step that read a tensor. For a name without a slot, those that read any of its op's outputs.
Result<std::vector<Neighbour>> UsersOf(Trace& trace, const Timeline& timeline, const Subject& subject);

}  // namespace steptape
