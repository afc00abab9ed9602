#include <fmt/core.h>

#include <algorithm>

#include "tools/synth/graph.h"

namespace steptape::synth {
namespace {

constexpr int64_t kNodesPerLayer = 9;
// A front end cannot lay out a scope with thousands of children.
constexpr int64_t kLayersPerBlock = 100;
constexpr int64_t kWidestWeight = 16;

class Builder {
 public:
  Builder(const std::string& name, const Network& network)
      : network_(network),
        layers_((network.nodes - 2) / kNodesPerLayer),
        master_(network.dtypes == std::vector{DType::kFloat64} ? DType::kFloat64 : DType::kFloat32),
        width_(network.shape.empty() ? 1 : network.shape.back()),
        graph_{name, {}} {}

  Graph Build() && {
    const std::string& top = graph_.name;
    last_ = top + "/input";
    graph_.nodes.push_back({.name = last_, .kind = Kind::kInput, .scope = top, .outputs = {NextOutput()}});
    for (int64_t layer = 0; layer < layers_; ++layer) AddForward(layer);
    for (int64_t i = 0; i < (network_.nodes - 2) % kNodesPerLayer; ++i)
      Chain(top, fmt::format("identity-{}", i), "Identity", NextOutput());
    Chain(top, "loss", "ReduceMean", {master_});
    for (int64_t layer = layers_ - 1; layer >= 0; --layer) AddBackward(layer);
    return std::move(graph_);
  }

 private:
  std::string ScopeOf(int64_t layer) const {
    return layers_ <= kLayersPerBlock ? fmt::format("{}.layer{}", graph_.name, layer)
                                      : fmt::format("{}.block{}.layer{}", graph_.name, layer / kLayersPerBlock, layer);
  }
  Output NextOutput() { return {network_.dtypes[outputs_made_++ % network_.dtypes.size()], network_.shape}; }
  Output Weight() const { return {master_, {width_, std::min(width_, kWidestWeight)}}; }
  Output Bias() const { return {master_, {width_}}; }

  // An op that reads the one before it.
  GraphNode& Chain(const std::string& scope, std::string_view leaf, const char* type, Output output) {
    std::string name = fmt::format("{}/{}", scope, leaf);
    return graph_.nodes.emplace_back(GraphNode{.name = name,
                                               .type = type,
                                               .scope = scope,
                                               .inputs = {std::exchange(last_, name)},
                                               .outputs = {std::move(output)},
                                               .stream = stream_});
  }

  void AddForward(int64_t layer) {
    const std::string scope = ScopeOf(layer);
    stream_ = static_cast<int32_t>(layer % network_.streams);
    graph_.nodes.push_back(
        {.name = scope + ".weight", .kind = Kind::kParameter, .scope = scope, .outputs = {Weight()}});
    graph_.nodes.push_back({.name = scope + ".bias", .kind = Kind::kParameter, .scope = scope, .outputs = {Bias()}});
    Chain(scope, "matmul", "MatMul", NextOutput()).inputs.push_back(scope + ".weight");
    Chain(scope, "add", "BiasAdd", NextOutput()).inputs.push_back(scope + ".bias");
    Chain(scope, "relu", "ReLU", NextOutput());
  }

  void AddBackward(int64_t layer) {
    const std::string scope = ScopeOf(layer);
    stream_ = static_cast<int32_t>(layer % network_.streams);
    const auto differentiate = [&](GraphNode& op, const char* forward) {
      op.phase = Phase::kBackward;
      op.forward = scope + forward;
    };
    const auto add_gradient = [&](const char* leaf, Output output) -> GraphNode& {
      return graph_.nodes.emplace_back(GraphNode{.name = scope + leaf,
                                                 .kind = Kind::kGradient,
                                                 .scope = scope,
                                                 .inputs = {last_},
                                                 .outputs = {std::move(output)},
                                                 .stream = stream_});
    };
    differentiate(Chain(scope, "relu-grad", "ReluGrad", {master_, network_.shape}), "/relu");
    differentiate(add_gradient(".bias.grad", Bias()), "/add");
    differentiate(add_gradient(".weight.grad", Weight()), "/matmul");
    differentiate(Chain(scope, "matmul-grad", "MatMulGrad", {master_, network_.shape}), "/matmul");
  }

  const Network& network_;
  const int64_t layers_;
  const DType master_;  // Of parameters, the loss and the backward pass.
  const int64_t width_;
  Graph graph_;
  std::string last_;
  size_t outputs_made_ = 0;
  int32_t stream_ = 0;
};

}  // namespace

int64_t Output::elements() const {
  int64_t count = 1;
  for (const int64_t size : shape) count = std::min(count * std::min(size, kMostElements + 1), kMostElements + 1);
  return count;
}

Graph MakeNetwork(const std::string& name, const Network& network) { return Builder(name, network).Build(); }

}  // namespace steptape::synth
