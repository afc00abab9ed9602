#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <vector>

#include "replayer/analysis/measuring/row_sample.h"

namespace steptape {

// A tensor of a model, over all the calls of that model. So a cache, padding or micro-batches leave it the same layer.
struct Layer {
  Place place;  // Of its first call.
  bool is_module = false;
  bool is_result = false;  // The model returned it.
  double epsilon = 0;      // Of the coarsest float dtype that its step had used by then, kept or not.
  RowSample values;
  std::optional<RowSample> exact = {};  // From an execution in float64.
};

// The layers of one run, in the order of their first calls. A module that one call of the model uses twice makes two.
class LayerList {
 public:
  // The index of the layer that the tensor is a call of. A new one has no rows yet.
  size_t IndexOf(const OwnedTensor& call, size_t width);
  bool Has(const OwnedTensor& call, size_t width) { return indices_.contains(KeyFor(call, width)); }

  Layer& operator[](size_t index) { return layers_[index]; }
  const std::vector<Layer>& layers() const { return layers_; }

 private:
  using Key = std::tuple<std::string, uint32_t, uint32_t, size_t>;  // Name, slot, turn and width.
  Key KeyFor(const OwnedTensor& call, size_t width);
  void Survey(const std::shared_ptr<const Step>& step);

  std::vector<Layer> layers_;
  std::map<Key, size_t> indices_;
  // For each entry of the step that was last seen.
  std::shared_ptr<const Step> step_;
  std::vector<uint32_t> turns_;
  std::vector<double> epsilons_;
};

}  // namespace steptape
