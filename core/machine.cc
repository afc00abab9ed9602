#include "core/machine.h"

#include <fmt/core.h>
#include <hwy/targets.h>
#include <sys/utsname.h>

#include <array>
#include <chrono>
#include <cstdlib>
#include <fstream>
#include <thread>

#include "core/text.h"

namespace steptape {
namespace {

// The only variables that are stored. They affect results, and hold no secrets.
constexpr std::array kAllowedVariables = {"ATEN_CPU_CAPABILITY",  "CUBLAS_WORKSPACE_CONFIG",
                                          "CUDA_LAUNCH_BLOCKING", "CUDA_VISIBLE_DEVICES",
                                          "LOCAL_RANK",           "MKL_CBWR",
                                          "MKL_NUM_THREADS",      "NCCL_ALGO",
                                          "NVIDIA_TF32_OVERRIDE", "OMP_NUM_THREADS",
                                          "ONEDNN_MAX_CPU_ISA",   "OPENBLAS_NUM_THREADS",
                                          "PYTHONHASHSEED"};

// Math libraries choose their kernels by it.
std::string ProcessorModel() {
  std::ifstream processors("/proc/cpuinfo");
  for (std::string line; std::getline(processors, line) && !line.empty();) {
    if (line.starts_with("model name")) return std::string(Trim(line.substr(line.find(':') + 1)));
  }
  return "";
}

}  // namespace

std::string_view Variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int64_t NowNs() { return std::chrono::nanoseconds(std::chrono::system_clock::now().time_since_epoch()).count(); }

std::vector<std::pair<std::string, std::string>> DescribeMachine() {
  std::vector<std::pair<std::string, std::string>> facts;
  if (utsname system{}; uname(&system) == 0) {
    facts.emplace_back("host", system.nodename);
    facts.emplace_back("system", fmt::format("{} {} {}", system.sysname, system.release, system.machine));
  }
  const int64_t targets = hwy::SupportedTargets();
  facts.emplace_back("cpu.vectors", hwy::TargetName(targets & -targets));
  if (std::string model = ProcessorModel(); !model.empty()) facts.emplace_back("cpu.model", std::move(model));
  facts.emplace_back("cpu.count", std::to_string(std::thread::hardware_concurrency()));
  for (const char* name : kAllowedVariables) {
    if (!Variable(name).empty()) facts.emplace_back(fmt::format("env.{}", name), Variable(name));
  }
  return facts;
}

}  // namespace steptape
