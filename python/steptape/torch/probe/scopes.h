#pragma once

#include <ATen/record_function.h>

#include <vector>

#include "probe.h"
#include "writers.h"

namespace steptape::probe {

// A module, an optimizer, a backward node or an opaque region that is running.
struct Scope {
  ScopeKind kind = ScopeKind::kModule;
  const at::RecordFunction* backward = nullptr;  // For a backward node, the range that runs it.
  bool foreign = false;                          // Whether that node runs code that is not torch's own.
  bool builds_graph = false;                     // Whether that node began with grad mode on.
  const char* text = "";  // These two are the caller's. They become `name` when an op first needs it.
  const char* path = "";
  Name* name = nullptr;
  const char* source = nullptr;  // For a backward node, that of its forward op.
  const char* caller = nullptr;  // For a foreign one, the line that the thread was at as the node began.
  Producer forward;
  OpCounts ops;
};

// The scopes that one thread is in, outermost first.
class Scopes {
 public:
  // Hides the ops that recording itself runs, such as those of the portable summarizer.
  class Hidden {
   public:
    explicit Hidden(Scopes& scopes) : scopes_(scopes) { ++scopes_.opaque_; }
    ~Hidden() { --scopes_.opaque_; }

   private:
    Scopes& scopes_;
  };

  void Enter(ScopeKind kind, const char* name, const char* path);
  Scope& EnterBackwardNode(const at::RecordFunction& range);
  // Leaves the innermost of this kind, unless that lies outside a backward node. Says whether it had any op.
  bool Leave(ScopeKind kind);
  // Says whether it was in this one, and that ran foreign code.
  bool LeaveBackwardNode(const at::RecordFunction& range);
  void LeaveAll() { PopTo(0); }

  // Null outside all.
  Scope* innermost() { return scopes_.empty() ? nullptr : &scopes_.back(); }
  size_t depth() const { return scopes_.size(); }
  bool is_opaque() const { return opaque_ > 0; }
  bool in_module() const {
    return !scopes_.empty() && scopes_.back().kind == ScopeKind::kModule && scopes_.back().backward == nullptr;
  }
  bool in_backward_node() const { return backward_depth_ > 0; }
  bool InBackwardPass() const;
  int32_t Phase() const;

 private:
  void PopTo(size_t size);

  std::vector<Scope> scopes_;
  int opaque_ = 0;
  int backward_depth_ = 0;
};

}  // namespace steptape::probe
