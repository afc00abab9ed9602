#pragma once

#include <string>
#include <vector>

#include "steptape/dtype.h"
#include "steptape/kinds.h"
#include "steptape/result.h"

namespace steptape::synth {

inline constexpr int64_t kMostNodes = 100'000;
inline constexpr int64_t kMostElements = int64_t{1} << 26;  // Of one tensor.

struct Output {
  DType dtype = DType::kFloat32;
  std::vector<int64_t> shape = {};

  // Above kMostElements it is only said to be more.
  int64_t elements() const;
};

// An op or a parameter to make values up for.
struct GraphNode {
  std::string name;
  Kind kind = Kind::kOutput;
  std::string type = {};
  std::string scope = {};
  Phase phase = Phase::kForward;
  std::vector<std::string> inputs = {};
  std::vector<Output> outputs = {};
  std::string forward = {};
  int32_t stream = 0;
};

struct Graph {
  std::string name;
  std::vector<GraphNode> nodes;  // Its ops are in execution order.
};

struct Network {
  static constexpr int64_t kFewestNodes = 11;
  int64_t nodes = 29;
  std::vector<int64_t> shape = {4, 8};
  std::vector<DType> dtypes = {DType::kFloat32};  // The forward ops take turns.
  int32_t streams = 1;
};
// Dense layers with their backward pass, of exactly so many nodes.
Graph MakeNetwork(const std::string& name, const Network& network);

// The graph of a MindSpore file, under the names that MindSpore uses.
Result<Graph> ReadGraph(const std::string& name, const std::string& path);

}  // namespace steptape::synth
