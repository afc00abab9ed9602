#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "steptape/result.h"

namespace steptape::viewer {

// The parameters of a request. Each route reads those that concern it.
struct Question {
  static Result<Question> Parse(const std::multimap<std::string, std::string>& parameters);

  bool other = false;  // It is about the second trace.
  std::optional<uint32_t> rank;
  std::optional<uint32_t> attempt;
  std::optional<int64_t> step;
  std::string tensor;
  std::optional<uint32_t> call;
  std::vector<std::string> rules;

  std::optional<int64_t> first;
  std::optional<int64_t> last;
  std::string pattern;
  std::string scope;
  std::string statistic;

  std::string slice;
  uint64_t row = 0;
  uint64_t column = 0;
  bool change = false;
  bool recompute = false;

  bool backward = false;
  bool close = false;
};

}  // namespace steptape::viewer
