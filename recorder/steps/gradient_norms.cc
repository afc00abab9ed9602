#include "recorder/steps/gradient_norms.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_map>

namespace steptape {
namespace {

struct LatestGradient {
  int32_t optimizer;
  const CapturedNode* gradient = nullptr;
};
// In the order of the parameters, so that the sum is the same in every run.
using LatestGradients = std::vector<LatestGradient>;

std::optional<double> NormOf(const LatestGradients& latest, int32_t optimizer, double scale, const TensorTable& table) {
  std::optional<double> squares;
  for (const auto& [own_optimizer, gradient] : latest) {
    if (own_optimizer != optimizer || gradient == nullptr) continue;
    const TensorRow& row = table.rows[gradient->first_row];
    if (row.skipped() || !std::ranges::equal(table.shape(row), table.whole_shape(row))) return std::nullopt;
    const double norm = row.summary.nan > 0 ? Summary::kNothing : row.summary.inf() > 0 ? HUGE_VAL : row.summary.l2();
    const double unscaled = gradient->known->node.Is(TensorRole::kGradient) ? norm / scale : norm;
    squares = squares.value_or(0) + unscaled * unscaled;
  }
  return squares ? std::optional(std::sqrt(*squares)) : std::nullopt;
}

}  // namespace

std::vector<Event> GradientNormsOf(const CapturedStep& step) {
  LatestGradients latest;
  std::unordered_map<std::string_view, size_t, Hasher> places;
  for (const CapturedNode& captured : step.nodes) {
    const Node& node = captured.known->node;
    if (node.meaning.trainable == Flag::kYes && places.try_emplace(node.name, latest.size()).second)
      latest.push_back({node.meaning.optimizer});
  }
  if (latest.empty()) return {};
  const auto scaler = std::ranges::find(step.events, kLossScale, &Event::name);
  const double scale = scaler != step.events.end() ? scaler->value : 1;
  std::vector<Event> norms;
  for (const CapturedNode& captured : step.nodes) {
    const Node& node = captured.known->node;
    // What the loop has changed in place is clipped or unscaled.
    if (node.kind == Kind::kGradient && !node.Has(Effect::kInPlace)) {
      if (const auto place = places.find(node.owner); place != places.end()) latest[place->second].gradient = &captured;
    }
    if (!node.Has(Effect::kUpdate)) continue;
    const int32_t optimizer = node.meaning.optimizer;
    std::string name = std::string(kGradientNorm) + (optimizer > 0 ? std::to_string(optimizer) : "");
    if (std::ranges::count(step.events, name, &Event::name) > 0) continue;
    if (const std::optional<double> norm = NormOf(latest, optimizer, scale, step.tensors))
      norms.push_back({.kind = EventKind::kScalar,
                       .name = std::move(name),
                       .value = std::isnan(*norm) ? Summary::kNothing : *norm});
  }
  return norms;
}

}  // namespace steptape
