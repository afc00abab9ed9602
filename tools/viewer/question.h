#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "steptape/result.h"

namespace steptape::viewer {

// A trace, and as much within it as a route needs.
struct Address {
  bool other = false;  // It is about the second trace.
  std::optional<uint32_t> rank;
  std::optional<uint32_t> attempt;
  std::optional<int64_t> step;
  std::string steps;
  std::string tensor;
  std::optional<uint32_t> call;
  std::string slice;
  bool recompute = false;
};

// The parameters of a request. Each route reads those that concern it.
struct Question : Address {
  static Result<Question> Parse(const std::multimap<std::string, std::string>& parameters);

  std::vector<std::string> rules;

  std::optional<int64_t> first;
  std::optional<int64_t> last;
  std::string pattern;
  std::string scope;
  std::string statistic;

  uint64_t row = 0;
  uint64_t column = 0;
  bool change = false;

  bool backward = false;
  bool close = false;

  // For the routes that read both traces. Their parameters begin with "a_" and "b_".
  Address a, b;
  std::optional<bool> transposed;
  std::string table;
  bool execute = false;
};

}  // namespace steptape::viewer
