#pragma once

#include "autograd_observer.h"
#include "graph_observer.h"
#include "module_observer.h"
#include "op_observer.h"
#include "rank_observer.h"
#include "write_observer.h"

namespace steptape::probe {

// Hands each call that one thread makes to the observer whose business it is.
class Observer {
 public:
  static Observer& OfThisThread();
  Observer() = default;
  ~Observer();

  // Torch calls these around every op and range, at any depth.
  void Begin(const at::RecordFunction& call);
  void End(const at::RecordFunction& call);

  // See Probe.
  void Join(std::shared_ptr<Tape> tape, const char* graph);
  void ReportFault(const char* cause);

  // Whatever a running op calls is part of it: other ops, and also modules and backward passes.
  bool is_in_op() const { return running_ != nullptr; }
  bool is_rerunnable() const { return thread_.IsFollowing(); }
  Scopes& scopes() { return thread_.scopes; }
  AutogradObserver& autograd() { return autograd_; }
  GraphObserver& graphs() { return graphs_; }
  ModuleObserver& modules() { return modules_; }

 private:
  void EndOpOrRange(const at::RecordFunction& call);
  // Says whether it has dealt with the call.
  bool BeginAmongRanks(const at::RecordFunction& call, const OpTraits& traits);

  ThreadState thread_;
  TraitsCache traits_;
  OpObserver ops_{thread_};
  AutogradObserver autograd_{thread_};
  RankObserver ranks_{thread_};
  ModuleObserver modules_{thread_};
  GraphObserver graphs_{thread_};
  WriteObserver writes_{thread_};

  const at::RecordFunction* running_ = nullptr;
  bool is_ordinary_ = false;  // Whether that op is the OpObserver's.
  // The outermost of torch's composite ops that is running, and a number for this call of it.
  const at::RecordFunction* composite_ = nullptr;
  uint64_t composite_number_ = 0;
};

}  // namespace steptape::probe
