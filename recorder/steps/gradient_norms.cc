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
  const CapturedNode* of_backward = nullptr;  // The latest that a backward pass left,
  uint32_t backward_passes = 0;               // and how many have since the last update.
};
// In the order of the parameters, so that the sum is the same in every run.
using LatestGradients = std::vector<LatestGradient>;

std::optional<double> NormOf(const LatestGradients& latest, int32_t optimizer, double scale, const TensorTable& table) {
  std::optional<double> squares;
  for (const auto& [own_optimizer, last, of_backward, backward_passes] : latest) {
    if (own_optimizer != optimizer || last == nullptr) continue;
    const TensorRow& last_row = table.rows[last->first_row];
    if (last_row.skipped() || !std::ranges::equal(table.shape(last_row), table.whole_shape(last_row)))
      return std::nullopt;
    // A master weight's gradient has been clipped by now. One in float16 may have a scale that no scaler states.
    const DType dtype = backward_passes == 1 ? table.rows[of_backward->first_row].dtype : DType::kUnknown;
    const bool is_total = dtype != DType::kUnknown && (dtype != DType::kFloat16 || scale != 1);
    const CapturedNode* gradient = is_total && last_row.placement == 0 ? of_backward : last;
    const TensorRow& row = table.rows[gradient->first_row];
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
  const auto add_norm = [&](int32_t optimizer) {
    std::string name = std::string(kGradientNorm) + (optimizer > 0 ? std::to_string(optimizer) : "");
    const std::optional<double> norm = NormOf(latest, optimizer, scale, step.tensors);
    if (norm && std::ranges::count(step.events, name, &Event::name) == 0) {
      norms.push_back({.kind = EventKind::kScalar,
                       .name = std::move(name),
                       .value = std::isnan(*norm) ? Summary::kNothing : *norm});
    }
    for (LatestGradient& each : latest) {
      if (each.optimizer == optimizer) each.backward_passes = 0;
    }
  };
  bool has_update = false, has_moved = false;
  for (const CapturedNode& captured : step.nodes) {
    const Node& node = captured.known->node;
    // What the loop has changed in place is clipped or unscaled.
    const bool counts = node.kind == Kind::kGradient && !node.Has(Effect::kInPlace);
    if (const auto place = counts ? places.find(node.owner) : places.end(); place != places.end()) {
      LatestGradient& own = latest[place->second];
      own.gradient = &captured;
      if (node.Is(TensorRole::kGradient)) own = {own.optimizer, &captured, &captured, own.backward_passes + 1};
    }
    if (node.kind == Kind::kParameter) {
      const std::optional<Change>& change = step.tensors.rows[captured.first_row].change;
      has_moved |= change && change->abs_max > 0;
    }
    if (node.Has(Effect::kUpdate)) add_norm(node.meaning.optimizer);
    has_update |= node.Has(Effect::kUpdate);
  }
  if (has_moved && !has_update) add_norm(-1);  // No op shows an update through NumPy, or by assignment.
  return norms;
}

}  // namespace steptape
