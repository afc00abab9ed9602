#pragma once

#include <cstdint>
#include <string>

// What the variables of torchrun, MPI, MindSpore, Slurm and `steptape record` say about this process.
namespace steptape {

struct LauncherRank {
  uint32_t rank = 0;
  uint32_t world_size = 1;
};
LauncherRank RankFromLauncher();
// How many ranks run on this machine, or 0 if that is not known.
uint32_t LocalWorldSize();

// "" if there is none.
std::string RunIdFromLauncher();

// The command, launcher or process that started this one.
struct Starter {
  std::string name;
  bool shared = false;     // All ranks that it has started on this machine have this name.
  bool restarted = false;  // The launcher or scheduler says that this is a restart.
  bool run_id_from_scheduler = false;
};
// `run_id` is the user's, or "".
Starter FindStarter(const std::string& run_id);

}  // namespace steptape
