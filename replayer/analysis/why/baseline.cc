#include "replayer/analysis/why/baseline.h"

#include <algorithm>
#include <cmath>

#include "core/magnitude.h"
#include "replayer/analysis/findings/history.h"

namespace steptape {
namespace {

// 0 for indices, and for a mask, whose size says only how much it masks.
double RootMeanSquare(const Tensor& tensor) {
  const Summary* s = tensor.summary();
  if (s == nullptr || s->count == 0 || !s->all_finite() || !IsFloating(tensor.row().dtype)) return 0;
  return HoldsMask(*s, tensor.row().dtype) ? 0 : s->l2() / std::sqrt(static_cast<double>(s->count));
}

double UpdateSize(const Tensor& parameter) { return parameter.row().change ? parameter.row().change->abs_mean : 0; }

// The calls of a name in a side pass come and go, and would shift the numbers of the others.
auto HistoryKey(const Tensor& tensor) {
  return std::tuple(tensor.node().name, tensor.entry().call_in_graph, tensor.slot());
}

}  // namespace

void Baseline::Add(const Step& step) {
  ++steps_;
  for (const Entry& entry : step.layout->entries()) {
    const Node& node = *entry.node;
    const bool counts = node.kind != Kind::kOutput || node.phase == Phase::kForward;
    for (uint32_t slot = 0; counts && !IsSidePass(*entry.graph) && slot < node.outputs; ++slot) {
      const Tensor tensor(step, entry, slot);
      if (const double size = RootMeanSquare(tensor); size > 0) sizes_[HistoryKey(tensor)].push_back(std::log(size));
      if (const double size = UpdateSize(tensor); size > 0) updates_[HistoryKey(tensor)].push_back(std::log(size));
    }
  }
}

std::optional<Baseline::Move> Baseline::Compare(const Logarithms& history, const Tensor& tensor, double now,
                                                double least_factor) {
  constexpr size_t kValuesForUsual = 5;
  const auto found = history.find(HistoryKey(tensor));
  if (!(now > 0) || found == history.end() || found->second.size() < kFewestSteps) return std::nullopt;
  const std::span<const double> past = found->second;
  const double usual = MedianOf(past.last(std::min(kValuesForUsual, past.size())));
  double largest_jump = 0;
  for (size_t i = 1; i < past.size(); ++i) largest_jump = std::max(largest_jump, std::abs(past[i] - past[i - 1]));
  const double bound = std::max({std::log(least_factor), 6 * NoiseOf(past), 1.5 * largest_jump});
  return Move{now, std::exp(usual), std::abs(std::log(now) - usual) > bound};
}

std::optional<Baseline::Move> Baseline::OfSize(const Tensor& tensor) const {
  // A weight is so steady that a small change of it is news.
  const bool is_weight = tensor.node().kind == Kind::kParameter || tensor.node().Is(TensorRole::kLaterWrite);
  return Compare(sizes_, tensor, RootMeanSquare(tensor), is_weight ? 1.15 : 1.5);
}

std::optional<Baseline::Move> Baseline::OfUpdate(const Tensor& parameter) const {
  std::optional<Move> move = Compare(updates_, parameter, UpdateSize(parameter), 2);
  if (move) move->is_unusual &= move->now > move->usual;
  return move;
}

}  // namespace steptape
