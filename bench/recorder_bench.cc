// What one op costs the thread that records it, through the public API, with the writer running.
#include <benchmark/benchmark.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <string>
#include <vector>

#include "steptape/recorder.h"

namespace steptape {
namespace {

constexpr int kOpsPerStep = 1000;

// Each op has a name of its own, two inputs, and one output of state.range(0) floats. The ends of steps are timed too.
void RecordOps(benchmark::State& state, Recorder& recorder) {
  constexpr size_t kDistinctOutputs = 4099;  // So that the writer's columns do not repeat from step to step.
  const int64_t size = state.range(0);
  std::mt19937 random(1);
  std::normal_distribution<float> normal;
  std::vector<float> numbers(kDistinctOutputs + size);
  for (float& number : numbers) number = normal(random);
  std::vector<std::string> names;
  for (int i = 0; i <= kOpsPerStep; ++i)
    names.push_back("Default/network/block" + std::to_string(i / 10) + "/MatMul-op" + std::to_string(i));

  size_t offset = 0;
  while (state.KeepRunningBatch(kOpsPerStep)) {
    const Recorder::Step step = recorder.BeginStep();
    for (int i = 0; i < kOpsPerStep; ++i) {
      recorder.Op({.name = names[i + 1],
                   .type = "MatMul",
                   .inputs = {names[i], "fc.weight"},
                   .outputs = {ViewOf(numbers.data() + offset, {size})},
                   .stream = 0,
                   .task = i});
      offset = offset + 1 == kDistinctOutputs ? 0 : offset + 1;
    }
  }
}

void RecordOp(benchmark::State& state) {
  const auto path = std::filesystem::temp_directory_path() / ("steptape-bench-" + std::to_string(getpid()));
  // A short queue, so that a writer that cannot keep up shows in the time.
  Result<Recorder> recorder = Recorder::Open(path, {.if_exists = IfExists::kError, .queue_bytes = 4 << 20});
  if (!recorder.ok()) return state.SkipWithError(recorder.error().message.c_str());
  RecordOps(state, *recorder);
  if (!recorder->Close().ok()) state.SkipWithError("the recorder had a fault");
  const RecorderStats stats = recorder->stats();
  state.counters["bytes_per_op"] =
      static_cast<double>(stats.bytes_written) / static_cast<double>(stats.steps_written * kOpsPerStep);
  std::filesystem::remove_all(path);
}

void DisabledOp(benchmark::State& state) {
  Recorder recorder;
  benchmark::DoNotOptimize(recorder);
  RecordOps(state, recorder);
}

BENCHMARK(RecordOp)->Arg(16)->Arg(256)->UseRealTime()->MeasureProcessCPUTime();
BENCHMARK(DisabledOp)->Arg(16);

}  // namespace
}  // namespace steptape
