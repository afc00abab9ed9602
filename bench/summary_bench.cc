// The summary kernel on one core, beside memcpy and the loop that it replaces. Names end in the size in bytes.
#include <benchmark/benchmark.h>

#include <array>
#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "core/bytes.h"
#include "core/summary/summary.h"

namespace steptape {
namespace {

constexpr int64_t kSmall = 4'000'000;
constexpr int64_t kLarge = 256'000'000;

// Normally distributed numbers, as float32 or as bfloat16.
Bytes Numbers(int64_t size, DType dtype, float mean = 0) {
  std::mt19937 random(1);
  std::normal_distribution<float> normal(mean, 1);
  const size_t width = ElementSize(dtype), fresh = std::min(size, kSmall);
  Bytes bytes(size);
  for (size_t at = 0; at < fresh; at += width) {
    const uint32_t bits = std::bit_cast<uint32_t>(normal(random)) >> (32 - 8 * width);
    std::memcpy(&bytes[at], &bits, width);
  }
  for (size_t at = fresh; at < bytes.size(); at += fresh)
    std::memcpy(&bytes[at], bytes.data(), std::min(fresh, bytes.size() - at));
  return bytes;
}

template <typename Body>
void Measure(benchmark::State& state, const Body& body) {
  while (state.KeepRunning()) {
    body();
    benchmark::ClobberMemory();
  }
  state.SetBytesProcessed(static_cast<int64_t>(state.iterations()) * state.range(0));
}

void Memcpy(benchmark::State& state) {
  const Bytes from = Numbers(state.range(0), DType::kFloat32);
  Bytes to = from;
  benchmark::DoNotOptimize(to.data());
  Measure(state, [&] { std::memcpy(to.data(), from.data(), from.size()); });
}

// The running mean in double, and nothing else.
void RunningMean(benchmark::State& state) {
  const Bytes bytes = Numbers(state.range(0), DType::kFloat32);
  std::vector<float> numbers(bytes.size() / sizeof(float));
  std::memcpy(numbers.data(), bytes.data(), bytes.size());
  Measure(state, [&] {
    double mean = 0, count = 0;
    for (const float number : numbers) mean += (number - mean) / ++count;
    benchmark::DoNotOptimize(mean);
  });
}

void Summary(benchmark::State& state, DType dtype, float mean) {
  const Bytes bytes = Numbers(state.range(0), dtype, mean);
  const auto count = static_cast<int64_t>(bytes.size() / ElementSize(dtype));
  Measure(state, [&] { benchmark::DoNotOptimize(Summarize({bytes.data(), dtype, {count}})); });
}

// Attention scores under a causal mask.
void Masked(benchmark::State& state, float mask) {
  Bytes bytes = Numbers(state.range(0), DType::kFloat32);
  for (size_t i = 0; i < bytes.size() / sizeof(mask); ++i) {
    if (i % 128 > i / 128 % 128) std::memcpy(&bytes[i * sizeof(mask)], &mask, sizeof(mask));
  }
  Measure(state, [&] { benchmark::DoNotOptimize(Summarize({bytes.data(), DType::kFloat32, {state.range(0) / 4}})); });
}

void Transposed(benchmark::State& state) {
  const Bytes bytes = Numbers(state.range(0), DType::kFloat32);
  Measure(state, [&] {
    benchmark::DoNotOptimize(Summarize({bytes.data(), DType::kFloat32, {1000, 1000}, {1, 1000}}));
  });
}

void WithChange(benchmark::State& state) {
  const Bytes bytes = Numbers(state.range(0), DType::kFloat32);
  Bytes shadow = bytes;
  Change change;
  Measure(state, [&] {
    benchmark::DoNotOptimize(
        Summarize({bytes.data(), DType::kFloat32, {state.range(0) / 4}}, {.copy = shadow.data(), .change = &change}));
  });
}

BENCHMARK(Memcpy)->Arg(kSmall)->Arg(kLarge);
BENCHMARK(RunningMean)->Arg(kSmall);
BENCHMARK_CAPTURE(Summary, float32, DType::kFloat32, 0)->Arg(kSmall)->Arg(kLarge);
BENCHMARK_CAPTURE(Summary, bfloat16, DType::kBFloat16, 0)->Arg(kSmall)->Arg(kLarge);
BENCHMARK_CAPTURE(Summary, float32_offset, DType::kFloat32, 1000)->Arg(kSmall);
BENCHMARK_CAPTURE(Masked, inf, -std::numeric_limits<float>::infinity())->Arg(kSmall);
BENCHMARK_CAPTURE(Masked, lowest, std::numeric_limits<float>::lowest())->Arg(kSmall);
BENCHMARK(Transposed)->Arg(kSmall);
BENCHMARK(WithChange)->Arg(kSmall);

}  // namespace
}  // namespace steptape
