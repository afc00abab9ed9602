#pragma once

#include <set>

#include "tests/support/scratch.h"

// A run whose every number follows from the step's, so that whatever is read back can be told right from wrong.
namespace steptape::testing {

struct Workload {
  size_t size = 64;                  // Of each tensor. From 64 on the parameter is stored as differences.
  std::set<int64_t> bad_steps = {};  // In these "act" has a NaN.

  std::vector<float> Weights(int64_t step) const;
  std::vector<float> Activations(int64_t step) const;
  void RecordStep(Recorder& recorder) const;
  void RecordSteps(Recorder& recorder, int count) const;

  // A step holds two summaries, two tensors' values, and a scalar.
  static constexpr int kFactsPerStep = 5;
  // How many of those can be read. Throws if one is wrong.
  int Check(Trace& trace, int64_t number) const;
  int CheckAll(Trace& trace) const;
};

// The sum of the sizes of the files.
uint64_t DirectorySize(const std::string& path);

// `quick`, or under STEPTAPE_THOROUGH `thorough`.
int Trials(int quick, int thorough);

}  // namespace steptape::testing
