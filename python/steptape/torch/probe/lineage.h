#pragma once

#include <torch/csrc/autograd/function.h>

#include <map>

#include "probe.h"
#include "writers.h"

namespace steptape::probe {

// The name of each parameter of a step.
using Parameters = ska::flat_hash_map<const c10::TensorImpl*, Name*>;

// Finds a module's inputs at level "modules". Code between modules, such as a residual addition, is not recorded, so
// it walks the autograd graph back to the nearest recorded outputs and parameters. Without autograd it sees only a
// module's direct arguments. It keeps no tensor and no node alive.
class Lineage {
 public:
  explicit Lineage(const Parameters& parameters) : parameters_(parameters) {}

  // `first` is the producer of the first tensor, and the others have the slots after it.
  void Note(Producer first, TensorHandles tensors);
  void FindInputs(const ModuleCall& call, Producers& found);
  void ForgetGone(const Names& names);
  void Clear();

 private:
  using Node = torch::autograd::Node;
  using WeakTensor = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  void Walk(Node* start, Producers& found);
  // For a parameter, or a recorded tensor that has no node.
  void AddLeaf(const c10::TensorImpl* tensor, Producers& found) const;

  const Parameters& parameters_;
  std::map<std::pair<uint64_t, uint64_t>, Producer> by_node_;  // By its thread, and its number there.
  // The weak reference keeps another tensor from getting its address.
  std::map<const c10::TensorImpl*, std::pair<WeakTensor, Producer>> by_tensor_;
  std::vector<Node*> reached_;
};

// The parameter whose gradient this node adds up, or null.
const c10::TensorImpl* AccumulatedBy(const torch::autograd::Node* node);

}  // namespace steptape::probe
