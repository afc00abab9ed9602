// Trains a small classifier in float16 on two streams, and records it. It learns until a float16 overflow ruins it.
#include <cmath>
#include <cstdio>
#include <future>
#include <numbers>
#include <random>

#include "network.h"
#include "steptape/recorder.h"

namespace {

constexpr int kWorkers = 2;
constexpr int kBatch = 32;  // For each worker.
constexpr int kHidden = 32;
constexpr int kClasses = 3;
constexpr int kMostSteps = 400;
constexpr int kStepsAfterRuin = 3;
constexpr float kLearningRate = 0.5F;

// From -1 to 1. The standard distributions differ between libraries; the engine does not.
float Uniform(std::mt19937& random) { return static_cast<float>(random() >> 8) * 0x1p-23F - 1; }

// Points on three spiral arms, labelled by arm.
std::pair<Matrix, Matrix> MakeBatch(const std::string& worker, std::mt19937& random) {
  std::vector<std::array<float, 2>> points;
  for (int i = 0; i < kBatch; ++i) {
    const float radius = 1.1F + 0.9F * Uniform(random);
    const float angle = 2 * std::numbers::pi_v<float> * static_cast<float>(i % kClasses) / kClasses + 1.2F * radius +
                        0.4F * Uniform(random);
    points.push_back({radius * std::cos(angle), radius * std::sin(angle)});
  }
  return {MakeMatrix(worker + "/points", kBatch, 2, [&](int64_t row, int64_t column) { return points[row][column]; }),
          MakeMatrix(worker + "/labels", kBatch, kClasses,
                     [](int64_t row, int64_t column) { return row % kClasses == column; })};
}

std::vector<Matrix> InitialParameters(std::mt19937& random) {
  const Formula noise = [&](int64_t, int64_t) { return 0.3F * Uniform(random); };
  const Formula zero = [](int64_t, int64_t) { return 0; };
  return {MakeMatrix("hidden.weight", 2, kHidden, noise), MakeMatrix("hidden.bias", 1, kHidden, zero),
          MakeMatrix("logits.weight", kHidden, kClasses, noise), MakeMatrix("logits.bias", 1, kClasses, zero)};
}

// Returns the loss and the accuracy.
std::pair<float, float> TrainOneStep(steptape::Recorder& recorder, std::vector<Matrix>& parameters,
                                     std::mt19937& random) {
  std::vector<std::future<Pass>> running;
  for (int id = 0; id < kWorkers; ++id) {
    const std::string worker = "worker" + std::to_string(id);
    const std::pair<Matrix, Matrix> batch = MakeBatch(worker, random);
    recorder.Input(batch.first.name, batch.first.view());
    recorder.Input(batch.second.name, batch.second.view());
    running.push_back(std::async(std::launch::async, [&recorder, &parameters, id, worker, batch] {
      Stream stream(recorder, id);
      return ForwardAndBackward(stream, worker, parameters, batch.first, batch.second);
    }));
  }
  const Pass a = running[0].get(), b = running[1].get();

  for (int i = 0; i < kParameterCount; ++i) {
    Matrix& parameter = parameters[i];
    const Matrix gradient = MakeMatrix("", parameter.rows(), parameter.columns(), [&](int64_t row, int64_t column) {
      return (a.gradients[i](row, column) + b.gradients[i](row, column)) / kWorkers;
    });
    parameter = MakeMatrix(parameter.name, parameter.rows(), parameter.columns(), [&](int64_t row, int64_t column) {
      return parameter(row, column) - kLearningRate * gradient(row, column);
    });
    recorder.Gradient(parameter.name, gradient.view());
    recorder.Parameter(parameter.name, parameter.view());
  }
  return {(a.loss + b.loss) / kWorkers, static_cast<float>(a.correct + b.correct) / (kWorkers * kBatch)};
}

void Train(steptape::Recorder& recorder) {
  std::mt19937 random(1);
  std::vector<Matrix> parameters = InitialParameters(random);
  for (const Matrix& parameter : parameters) recorder.Parameter(parameter.name, parameter.view());

  for (int number = 0, ruined = 0; number < kMostSteps && ruined < kStepsAfterRuin; ++number) {
    const steptape::Recorder::Step step = recorder.BeginStep();
    const auto [loss, accuracy] = TrainOneStep(recorder, parameters, random);
    recorder.Log("loss", loss);
    recorder.Log("accuracy", accuracy);
    ruined += std::isnan(loss);
    if (number % 25 == 0 || ruined > 0)
      std::printf("step %3d   loss %6.3f   accuracy %3.0f%%\n", number, loss, 100 * accuracy);
  }
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 2 || argv[1][0] == '-') {
    std::fputs("usage: fp16_trainer TRACE\n", stderr);
    return 2;
  }
  steptape::Result<steptape::Recorder> recorder = steptape::Recorder::Open(argv[1], {.keep = {"*"}});
  if (!recorder.ok()) {
    std::fprintf(stderr, "%s\n", recorder.error().message.c_str());
    return 2;
  }
  Train(*recorder);
  return recorder->Close().ok() ? 0 : 2;
}
