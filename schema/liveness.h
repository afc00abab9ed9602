#pragma once

#include <string>

#include "core/file_system.h"
#include "schema/journal.h"

// Whether an attempt's writer is alive. A lock that is held proves that it is. A lock that seems free proves nothing,
// because some file systems keep locks on the node that took them, and some have none. The journal's heartbeat decides
// then.
namespace steptape {

// A writer on another machine counts as dead once its heartbeat has stood still for this long. The clocks of the
// machines must agree to well within it.
inline constexpr int64_t kSilenceOfTheDeadNs = 10'000'000'000;

enum class Liveness {
  kAlive,
  kGone,
  kUnknown,  // There are no locks, and no heartbeat.
};

// `directory` holds the rank's files. For a writer on another machine this waits for a heartbeat that is later than
// `since_ns`, or until the last one is kSilenceOfTheDeadNs old.
Liveness LivenessOf(FileSystem& file_system, const std::string& directory, uint32_t rank, uint32_t attempt,
                    int64_t since_ns);

}  // namespace steptape
