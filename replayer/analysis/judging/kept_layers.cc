#include "replayer/analysis/judging/kept_layers.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include "core/errors.h"

namespace steptape {
namespace {

bool IsForwardResult(const Tensor& tensor) {
  return tensor.node().kind == Kind::kOutput && tensor.node().phase == Phase::kForward && tensor.summary() != nullptr &&
         IsFloating(tensor.row().dtype) && tensor.summary()->count > 0;
}

struct LayerCall {
  OwnedTensor owned;
  size_t unseen_before;  // How many tensors of its sort the step made earlier, and did not keep.
};

std::vector<LayerCall> CallsIn(const LoadedSteps& steps, bool of_modules) {
  std::vector<LayerCall> calls;
  for (const std::shared_ptr<const Step>& step : steps) {
    size_t unseen = 0;
    for (const Entry& entry : step->layout->ops()) {
      for (uint32_t slot = 0; entry.node->Has(Effect::kModule) == of_modules && slot < entry.node->outputs; ++slot) {
        const Tensor tensor(*step, entry, slot);
        if (!IsForwardResult(tensor)) continue;
        tensor.has_values() ? calls.push_back({{step, tensor}, unseen}) : void(++unseen);
      }
    }
  }
  return calls;
}

std::vector<LayerCall> CallsIn(const LoadedSteps& steps) {
  std::vector<LayerCall> calls = CallsIn(steps, /*of_modules=*/true);
  return calls.empty() ? CallsIn(steps, /*of_modules=*/false) : calls;
}

// How many shapes of four dimensions the runs share, apart from the size of the batch.
size_t SharedImageShapes(const std::vector<LayerCall>& a, bool a_channels_last, const std::vector<LayerCall>& b) {
  const auto shapes_of = [](const std::vector<LayerCall>& calls, bool channels_last) {
    std::set<std::vector<int64_t>> shapes;
    for (const LayerCall& call : calls) {
      const RowReader reader(call.owned.tensor, channels_last);
      if (reader.shape().size() == 4) shapes.emplace(reader.shape().begin() + 1, reader.shape().end());
    }
    return shapes;
  };
  const auto theirs = shapes_of(b, false);
  return std::ranges::count_if(shapes_of(a, a_channels_last),
                               [&](const auto& shape) { return theirs.contains(shape); });
}

// Rounding adds up unseen in the layers that were not kept, like a random walk. The allowance for that is small beside
// a narrow dtype's epsilon, which has room for it.
double WithUnseenRounding(double epsilon, size_t unseen) {
  constexpr double kMostAllowed = 1e-4;
  return std::max(epsilon, std::min(epsilon * std::sqrt(static_cast<double>(unseen)) / 2, kMostAllowed));
}

Status Take(const LayerCall& call, KeptLayers& kept) {
  RowReader reader(call.owned.tensor, kept.channels_last);
  if (kept.calls.size() >= KeptLayers::kMost && !kept.list.Has(call.owned, reader.width())) {
    kept.is_cut_short = true;
    if (!call.owned.tensor.node().Is(TensorRole::kModelOutput) || kept.calls.size() >= 2 * KeptLayers::kMost) return {};
  }
  const size_t index = kept.list.IndexOf(call.owned, reader.width());
  Layer& layer = kept.list[index];
  if (index == kept.calls.size()) {
    kept.calls.emplace_back();
    layer.epsilon = WithUnseenRounding(layer.epsilon, call.unseen_before);
  }
  kept.calls[index].push_back(call.owned);
  return layer.values.Add(reader);
}

// From all rows and all their numbers, for layers whose calls have the same shapes.
Result<double> MeasureInFull(const KeptLayers& a, const KeptLayers& b, const LayerPair& pair) {
  const auto is_broken = [](const Tensor& tensor) {
    return tensor.summary()->nan + tensor.summary()->positive_inf > 0;
  };
  const std::vector<OwnedTensor>&ours = a.calls[pair.a], &theirs = b.calls[pair.b];
  RowErrors errors;
  for (size_t call = 0; call < std::min(ours.size(), theirs.size()); ++call) {
    // A median would hide one row of NaNs.
    if (is_broken(ours[call].tensor) != is_broken(theirs[call].tensor)) return std::numeric_limits<double>::infinity();
    RowReader x(ours[call].tensor, a.channels_last), y(theirs[call].tensor, b.channels_last);
    STEPTAPE_TRY(MeasureRows(x, y, /*of_later_call=*/call > 0, errors));
  }
  return errors.Worse();
}

}  // namespace

bool KeepsLayers(const Step& step) {
  return std::ranges::any_of(step.layout->ops(), [&](const Entry& entry) {
    for (uint32_t slot = 0; slot < entry.node->outputs; ++slot) {
      if (const Tensor tensor(step, entry, slot); IsForwardResult(tensor) && tensor.has_values()) return true;
    }
    return false;
  });
}

Result<KeptProfile> ProfileKeptLayers(const LoadedSteps& a, const LoadedSteps& b, const ProgressCallback& progress) {
  const std::vector<LayerCall> ours = CallsIn(a), theirs = CallsIn(b);
  KeptProfile kept;
  const size_t as_they_are = SharedImageShapes(ours, false, theirs), turning_a = SharedImageShapes(ours, true, theirs),
               turning_b = SharedImageShapes(theirs, true, ours);
  kept.a.channels_last = turning_a > as_they_are && turning_a >= turning_b;
  kept.b.channels_last = turning_b > std::max(as_they_are, turning_a);

  // Reading the samples counts for one half of the work, and measuring the pairs for the other.
  const uint64_t half = ours.size() + theirs.size();
  for (size_t i = 0; i < half; ++i) {
    if (progress) progress(i, 2 * half);
    STEPTAPE_TRY(i < ours.size() ? Take(ours[i], kept.a) : Take(theirs[i - ours.size()], kept.b));
  }
  const std::vector<Layer>&a_layers = kept.a.list.layers(), &b_layers = kept.b.list.layers();
  std::vector<ProfileRow> rows = MeasureLayers(a_layers, b_layers);
  for (size_t i = 0; i < rows.size(); ++i) {
    if (progress) progress(half + half * i / rows.size(), 2 * half);
    if (!a_layers[rows[i].pair.a].values.IsShapedLike(b_layers[rows[i].pair.b].values)) continue;
    STEPTAPE_ASSIGN(rows[i].error, MeasureInFull(kept.a, kept.b, rows[i].pair));
  }
  kept.profile = JudgeLayers(a_layers, b_layers, rows);
  return kept;
}

}  // namespace steptape
