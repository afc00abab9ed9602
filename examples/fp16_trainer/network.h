// A classifier with one hidden layer, computed in float16.
#pragma once

#include <string>
#include <vector>

#include "device.h"

enum Parameter { kHiddenWeight, kHiddenBias, kOutputWeight, kOutputBias, kParameterCount };

struct Pass {
  float loss = 0;
  int correct = 0;
  std::vector<Matrix> gradients;  // One for each Parameter.
};

// Runs the forward and the backward pass over `points`, whose `labels` are one-hot. Op names start with `worker`.
Pass ForwardAndBackward(Stream& stream, const std::string& worker, const std::vector<Matrix>& parameters,
                        const Matrix& points, const Matrix& labels);
