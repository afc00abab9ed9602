#include "core/launcher.h"

#include <unistd.h>

#include <array>
#include <limits>

#include "core/machine.h"
#include "core/posix/process.h"
#include "core/text.h"

namespace steptape {
namespace {

struct RankVariables {
  const char* rank;
  const char* world_size;
};
// torchrun, Open MPI, MindSpore, srun, and the MPIs that use PMI, such as MPICH and Intel's.
constexpr std::array<RankVariables, 5> kRankVariables = {{{"RANK", "WORLD_SIZE"},
                                                          {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
                                                          {"RANK_ID", "RANK_SIZE"},
                                                          {"PMI_RANK", "PMI_SIZE"},
                                                          {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"}}};

int64_t NumberIn(const char* variable) { return ParseInteger(Variable(variable)).value_or(-1); }

std::string_view TorchrunId() {
  const std::string_view id = Variable("TORCHELASTIC_RUN_ID");
  return id == "none" ? "" : id;
}

// Each component of a heterogeneous job has an id of its own. That of the first stands for all.
std::string_view SlurmId() {
  for (const char* name : {"SLURM_HET_JOB_ID", "SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID"}) {
    if (!Variable(name).empty()) return Variable(name);
  }
  return "";
}

// In an interactive allocation a person starts one job after another.
bool IsInteractiveAllocation() {
  return !Variable("SLURM_PTY_PORT").empty() || Variable("SLURM_JOB_NAME") == "interactive";
}

// One torchrun has one folder of logs, whatever its run id, and however often it restarts its workers.
std::string_view TorchrunLogFolder() {
  const std::string_view file = Variable("TORCHELASTIC_ERROR_FILE");
  const size_t attempt = file.rfind("/attempt_");
  return attempt == std::string_view::npos ? "" : file.substr(0, attempt);
}

// The name of the launch, and whether all its ranks on this machine have it.
std::pair<std::string, bool> NameLaunch(const std::string& run_id) {
  if (const std::string_view command = Variable("STEPTAPE_JOB"); !command.empty())
    return {"command " + std::string(command), true};
  if (!run_id.empty()) return {"run " + run_id, false};
  if (!TorchrunLogFolder().empty()) return {"torchrun " + std::string(TorchrunLogFolder()), true};
  if (!TorchrunId().empty()) return {"run " + std::string(TorchrunId()), false};
  if (!SlurmId().empty() && !IsInteractiveAllocation()) return {"slurm " + std::string(SlurmId()), false};
  static const int64_t loaded_ns = NowNs();  // For a system without /proc.
  return {"process " + std::to_string(getpid()) + " " + std::to_string(loaded_ns) + ProcessIdentity(getpid()), false};
}

}  // namespace

LauncherRank RankFromLauncher() {
  for (const RankVariables& variables : kRankVariables) {
    const int64_t rank = NumberIn(variables.rank), world_size = NumberIn(variables.world_size);
    if (rank >= 0 && rank < world_size && world_size <= std::numeric_limits<int32_t>::max())
      return {static_cast<uint32_t>(rank), static_cast<uint32_t>(world_size)};
  }
  return {};
}

uint32_t LocalWorldSize() {
  for (const char* name : {"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"}) {
    if (const int64_t size = NumberIn(name); size > 0 && size <= std::numeric_limits<int32_t>::max()) return size;
  }
  return 0;
}

std::string RunIdFromLauncher() { return std::string(TorchrunId().empty() ? SlurmId() : TorchrunId()); }

Starter FindStarter(const std::string& run_id) {
  const auto [name, shared] = NameLaunch(run_id);
  return {.name = name,
          .shared = shared,
          .restarted = NumberIn("TORCHELASTIC_RESTART_COUNT") > 0 || NumberIn("SLURM_RESTART_COUNT") > 0,
          .run_id_from_scheduler = run_id.empty() && TorchrunId().empty() && !SlurmId().empty()};
}

}  // namespace steptape
