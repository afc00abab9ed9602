#include "tests/support/workload.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>

namespace steptape::testing {
namespace {

float Noise(uint64_t seed, size_t index) {
  uint64_t bits = (seed * 1'000'003 + index + 1) * 0x9E3779B97F4A7C15;
  bits = (bits ^ bits >> 31) * 0xBF58476D1CE4E5B9;
  return static_cast<float>(bits >> 40) / (1 << 24);
}

int CheckTensor(const Step& step, const char* name, const std::vector<float>& expected) {
  const auto require = [&](bool right, const char* what) {
    if (!right) throw std::runtime_error(fmt::format("{} in step {} has the wrong {}", name, step.number, what));
  };
  const Tensor tensor = Must(FindTensor(step, name));
  const Result<Bytes> values = tensor.ReadValues();
  if (const Summary* summary = tensor.summary()) {
    require(
        summary->count == expected.size() && summary->max == *std::max_element(expected.begin(), expected.end() - 1),
        "summary");
  }
  if (values.ok()) {
    require(values->size() == expected.size() * sizeof(float) &&
                std::memcmp(values->data(), expected.data(), values->size()) == 0,
            "values");
  }
  return (tensor.summary() != nullptr ? 1 : 0) + (values.ok() ? 1 : 0);
}

}  // namespace

std::vector<float> Workload::Weights(int64_t step) const {
  std::vector<float> weights(size);
  for (size_t i = 0; i + 1 < size; ++i) weights[i] = 1 + Noise(0, i) + static_cast<float>(step + 1) * 1e-6F;
  return weights;
}

std::vector<float> Workload::Activations(int64_t step) const {
  std::vector<float> activations(size);
  for (size_t i = 0; i + 1 < size; ++i) activations[i] = static_cast<float>(step) + Noise(step + 1, i);
  if (bad_steps.contains(step)) activations.back() = NAN;
  return activations;
}

void Workload::RecordStep(Recorder& recorder) const {
  const auto step = recorder.BeginStep();
  recorder.BeginOp({.name = "act", .type = "Linear", .source = "train.cc:7"});
  recorder.Op({.name = "act",
               .type = "Linear",
               .inputs = {"w"},
               .outputs = {Floats(Activations(step.number()))},
               .origin = {.source = "train.cc:7"}});
  recorder.Log("loss", static_cast<double>(step.number()) / 4);
  recorder.Parameter("w", Floats(Weights(step.number())));
}

void Workload::RecordSteps(Recorder& recorder, int count) const {
  for (int i = 0; i < count; ++i) RecordStep(recorder);
}

int Workload::Check(Trace& trace, int64_t number) const {
  const auto step = trace.Load(number);
  if (!step.ok()) return 0;
  const std::optional<double> loss = LoggedNumber(**step, "loss");
  if (loss && *loss != static_cast<double>(number) / 4)
    throw std::runtime_error(fmt::format("step {} has the wrong loss", number));
  return CheckTensor(**step, "act", Activations(number)) + CheckTensor(**step, "w", Weights(number)) + (loss ? 1 : 0);
}

int Workload::CheckAll(Trace& trace) const {
  int facts = 0;
  for (const int64_t step : trace.steps()) facts += Check(trace, step);
  return facts;
}

uint64_t DirectorySize(const std::string& path) {
  uint64_t size = 0;
  for (const DirectoryEntry& entry : Must(LocalFileSystem().List(path))) size += entry.size;
  return size;
}

int Trials(int quick, int thorough) { return std::getenv("STEPTAPE_THOROUGH") != nullptr ? thorough : quick; }

}  // namespace steptape::testing
