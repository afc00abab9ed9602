#include "lineage.h"

#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <span>

namespace steptape::probe {
namespace {

constexpr size_t kMostNodesVisited = 256;

c10::TensorImpl* ImplOf(const GivenTensor& given) { return static_cast<c10::TensorImpl*>(given.tensor); }

// It takes no reference to the tensor, for which torch may need the GIL.
torch::autograd::Node* NodeThatMade(const c10::TensorImpl& tensor) {
  const auto* meta = static_cast<const torch::autograd::AutogradMeta*>(tensor.autograd_meta());
  return meta == nullptr ? nullptr : meta->grad_fn_.get();
}

void AddOnce(const Producer& producer, Producers& found) {
  if (std::ranges::find(found, producer) == found.end()) found.push_back(producer);
}

}  // namespace

const c10::TensorImpl* AccumulatedBy(const torch::autograd::Node* node) {
  const auto* accumulate = dynamic_cast<const torch::autograd::AccumulateGrad*>(node);
  return accumulate == nullptr ? nullptr : accumulate->variable.unsafeGetTensorImpl();
}

void Lineage::Note(Producer first, TensorHandles tensors) {
  for (const GivenTensor& given : std::span(tensors.data, tensors.size)) {
    c10::TensorImpl* tensor = ImplOf(given);
    if (const Node* node = NodeThatMade(*tensor)) {
      by_node_[{node->thread_id(), node->sequence_nr()}] = first;
    } else {
      auto borrowed = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim(tensor);
      WeakTensor weak(borrowed);
      std::ignore = borrowed.release();
      by_tensor_.insert_or_assign(tensor, std::pair(std::move(weak), first));
    }
    ++first.slot;
  }
}

void Lineage::AddLeaf(const c10::TensorImpl* tensor, Producers& found) const {
  if (const auto parameter = parameters_.find(tensor); parameter != parameters_.end()) {
    AddOnce({.name = parameter->second}, found);
  } else if (const auto known = by_tensor_.find(tensor); known != by_tensor_.end()) {
    AddOnce(known->second.second, found);
  }
}

void Lineage::Walk(Node* start, Producers& found) {
  reached_.assign(1, start);
  for (size_t i = 0; i < std::min(reached_.size(), kMostNodesVisited); ++i) {
    const Node& node = *reached_[i];
    if (const auto known = by_node_.find({node.thread_id(), node.sequence_nr()}); known != by_node_.end()) {
      AddOnce(known->second, found);
      continue;
    }
    if (node.next_edges().empty()) AddLeaf(AccumulatedBy(&node), found);
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      Node* parent = edge.function.get();
      if (parent != nullptr && reached_.size() < kMostNodesVisited &&
          std::ranges::find(reached_, parent) == reached_.end())
        reached_.push_back(parent);
    }
  }
}

void Lineage::FindInputs(const ModuleCall& call, Producers& found) {
  std::span results(call.results.data, call.results.size), arguments(call.arguments.data, call.arguments.size);
  // There is nothing to find inside a plain layer, so the walk starts before it.
  if (call.is_plain_layer && !arguments.empty()) results = std::exchange(arguments, {}).first(1);
  for (const GivenTensor& argument : arguments) AddLeaf(ImplOf(argument), found);
  for (const GivenTensor& result : results) {
    Node* node = NodeThatMade(*ImplOf(result));
    node != nullptr ? Walk(node, found) : AddLeaf(ImplOf(result), found);
  }
  for (const GivenTensor& parameter : std::span(call.parameters.data, call.parameters.size)) {
    if (parameters_.count(ImplOf(parameter)) > 0) AddLeaf(ImplOf(parameter), found);
  }
}

void Lineage::ForgetGone(const Names& names) {
  std::erase_if(by_node_, [&](const auto& known) { return known.second.IsGone(names); });
  std::erase_if(by_tensor_, [&](const auto& known) { return known.second.second.IsGone(names); });
}

void Lineage::Clear() {
  by_node_.clear();
  by_tensor_.clear();
}

}  // namespace steptape::probe
