#include "scopes.h"

#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>

namespace steptape::probe {

void Scopes::Enter(ScopeKind kind, const char* name, const char* path) {
  Scope& scope = scopes_.emplace_back();
  scope.kind = kind;
  opaque_ += kind == ScopeKind::kOpaque ? 1 : 0;
  scope.text = name;
  scope.path = path;
}

Scope& Scopes::EnterBackwardNode(const at::RecordFunction& range) {
  Scope& scope = scopes_.emplace_back();
  ++backward_depth_;
  scope.backward = &range;
  scope.builds_graph = c10::GradMode::is_enabled();
  scope.source = "";
  return scope;
}

bool Scopes::Leave(ScopeKind kind) {
  for (size_t i = scopes_.size(); i-- > 0;) {
    if (scopes_[i].backward != nullptr) break;
    if (scopes_[i].kind != kind) continue;
    const bool had_ops = !scopes_[i].ops.empty();
    PopTo(i);
    return had_ops;
  }
  return false;
}

bool Scopes::LeaveBackwardNode(const at::RecordFunction& range) {
  const auto scope = std::ranges::find(scopes_, &range, &Scope::backward);
  if (scope == scopes_.end()) return false;
  const bool foreign = scope->foreign;
  PopTo(scope - scopes_.begin());
  return foreign;
}

void Scopes::PopTo(size_t size) {
  for (; scopes_.size() > size; scopes_.pop_back()) {
    opaque_ -= scopes_.back().kind == ScopeKind::kOpaque ? 1 : 0;
    backward_depth_ -= scopes_.back().backward != nullptr ? 1 : 0;
  }
}

// DDP and FSDP finish their reductions in callbacks of the backward pass, outside its nodes.
bool Scopes::InBackwardPass() const { return backward_depth_ > 0 || torch::autograd::get_current_graph_task_id() >= 0; }

int32_t Scopes::Phase() const {
  if (scopes_.empty()) return InBackwardPass() ? STEPTAPE_BACKWARD : STEPTAPE_FORWARD;
  const Scope& scope = scopes_.back();
  if (scope.kind == ScopeKind::kOptimizer) return STEPTAPE_OPTIMIZER;
  if (scope.backward == nullptr) return InBackwardPass() ? STEPTAPE_RECOMPUTE : STEPTAPE_FORWARD;
  return c10::GradMode::is_enabled() && !scope.builds_graph ? STEPTAPE_RECOMPUTE : STEPTAPE_BACKWARD;
}

}  // namespace steptape::probe
